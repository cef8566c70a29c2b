// Numbers the distinct rows of the sorted lookups. Each block takes an equal share, counts its rows in one launch,
// and numbers them in the next. Both only stream the keys.
#include "saved.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;

struct Distinct {
    Saved saved;
    u32* counts;  // per block
    u64* rows;
    u8* values;
    u64* addresses;
    u32 row_bytes;
    u32 share;

    DEVICE u32 first() const { return min(block_id() * share, saved.lookups); }
    DEVICE u32 end() const { return min(first() + share, saved.lookups); }
    DEVICE bool starts(u32 at) const {
        return at < end() && saved.key(at) != saved.no_row && saved.key(at - 1) != saved.key(at);
    }
};

UNTYPED_KERNEL(count_rows, THREADS, 1, Distinct) {
    SHARED u32 of_warp[THREADS / WARP];
    u32 count = 0;
    for (u32 at = p.first() + thread_id(); at < p.end(); at += THREADS) {
        count += p.starts(at);
    }
    count = sum_block<THREADS>(count, of_warp).all;
    if (thread_id() == 0) {
        p.counts[block_id()] = count;
    }
}

UNTYPED_KERNEL(number_rows, THREADS, 1, Distinct) {
    SHARED u32 of_warp[THREADS / WARP];
    u32 seen = sum_block<THREADS>(thread_id() < block_id() ? p.counts[thread_id()] : 0, of_warp).all;
    for (u32 first = p.first(); first < p.end(); first += THREADS) {
        u32 at = first + thread_id();
        u32 starts = p.starts(at);
        Scanned<u32> scanned = sum_block<THREADS>(starts, of_warp);
        u32 number = max(seen + scanned.before + starts, 1u) - 1;
        if (starts) {
            p.rows[number] = p.saved.key(at);
        }
        if (at < p.end()) {
            p.addresses[at] = (u64)(p.values + (u64)number * p.row_bytes);
        }
        seen += scanned.all;
    }
}
