// Running sums of rows of integers in one launch, for up to two independent scans.
//
// A row is cut into at most 512 chunks, and a block takes one. It publishes its chunk's total, adds up the totals of
// all chunks before it, and writes its sums: no block waits for more than one step of another. Chunks are handed out
// in order of arrival, so a block waits only for running ones. A chunk of one tile, as in rows of up to a million
// terms, is read once; latency is the limit there. Without a board, a block adds up the earlier terms itself.
#include "checks.cuh"
#include "scan.cuh"

constexpr u32 THREADS = 256;
constexpr u32 ITEMS = 8;
constexpr u32 TILE = THREADS * ITEMS;
constexpr u32 EXCLUSIVE = 0;
constexpr u32 COMPLETE = 2;

struct Job {
    Ints values;
    Ints picks;
    void* picked;
    void* sums;
    u64 len;
    u64 chunks;
    u64 row_chunks;
    u64 chunk_len;
    i64 limit;  // negative unless the terms are lengths
    u32 form;
    u32 wide_sums;
};

struct Scan {
    Checks checks;
    Job jobs[2];
    u64* board;  // a ticket, a gap, and for each chunk the halves of its total, each under the tag
    u32 tag;
};

// This thread's terms of the tile at `first` in the row that starts at `row`. Those from `end` on are zero.
DEVICE void load_terms(const Scan& p, const Job& job, u64 row, u64 first, u64 end, i64 (&terms)[ITEMS]) {
    const Ints& list = job.picks ? job.picks : job.values;
    first += thread_id();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        terms[i] = first + i * THREADS < end ? list[row + first + i * THREADS] : 0;
    }
    if (job.picks) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            u64 at = first + i * THREADS;
            terms[i] = at < end && p.checks.is_index(list, at, terms[i], job.values.len) ? job.values[terms[i]] : 0;
        }
        // The scan of all the lengths reports the bad ones.
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            terms[i] = clamp<i64>(terms[i], 0, job.limit);
        }
    } else if (job.limit >= 0) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            terms[i] = p.checks.within(list, first + i * THREADS, terms[i], 0, job.limit);
        }
    }
}

// This thread's share of the terms in [first, end).
DEVICE u64 share_of(const Scan& p, const Job& job, u64 row, u64 first, u64 end) {
    u64 sum = 0;
    for (; first < end; first += TILE) {
        i64 terms[ITEMS];
        load_terms(p, job, row, first, end, terms);
#pragma unroll
        for (u32 i = 0; i < ITEMS; ++i) {
            sum += terms[i];
        }
    }
    return sum;
}

DEVICE u64 await_total(const u64* words, u32 tag) {
    for (;;) {
        u64 low = load_relaxed(words);
        u64 high = load_relaxed(words + 1);
        if (low >> 32 == tag && high >> 32 == tag) {
            return high << 32 | (u32)low;
        }
    }
}

// A gap after each thread's run keeps the runs in different banks.
DEVICE u32 staged_at(u32 place) { return place + place / ITEMS; }

UNTYPED_KERNEL(running_sums, THREADS, 4, Scan) {
    SHARED u64 staged[TILE + THREADS];
    SHARED u64 of_warp[THREADS / WARP];
    SHARED u32 ticket;

    u64 chunk = block_id();
    if (p.board) {
        if (thread_id() == 0) {
            ticket = atomic_add((u32*)p.board, 1);
            if (ticket + 1 == block_count()) {
                store_relaxed(p.board, 0);
            }
        }
        sync_block();
        chunk = ticket;
    }
    for (; chunk < p.jobs[0].chunks + p.jobs[1].chunks; chunk += block_count()) {
        bool second = chunk >= p.jobs[0].chunks;
        const Job& job = p.jobs[second];
        u64 own = chunk - (second ? p.jobs[0].chunks : 0);
        u64 row_number = job.row_chunks == 1 ? own : (u32)own / (u32)job.row_chunks;
        u64 earlier = own - row_number * job.row_chunks;
        u64 row = row_number * job.len;
        u64 begin = earlier * job.chunk_len;
        u64 end = min(begin + job.chunk_len, job.len);

        i64 terms[ITEMS];
        load_terms(p, job, row, begin, end, terms);
        u64 before = 0;
        if (p.board && earlier + 1 < job.row_chunks) {
            u64 total = share_of(p, job, row, begin + TILE, end);
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                total += terms[i];
            }
            total = sum_block<THREADS>(total, of_warp).all;
            if (thread_id() < 2) {
                store_relaxed(p.board + 2 + 2 * chunk + thread_id(),
                              (u64)p.tag << 32 | (u32)(total >> 32 * thread_id()));
            }
        }
        if (earlier > 0) {
            if (!p.board) {
                before = share_of(p, job, row, 0, begin);
            } else {
                for (u64 i = thread_id(); i < earlier; i += THREADS) {
                    before += await_total(p.board + 2 + 2 * (chunk - earlier + i), p.tag);
                }
            }
            before = sum_block<THREADS>(before, of_warp).all;
        }

        u64 sums = job.form == COMPLETE ? row + row_number + 1 : row;
        if (job.form == COMPLETE && earlier == 0 && thread_id() == 0) {
            store_key(job.sums, job.wide_sums, sums - 1, 0);
        }
        for (u64 tile = begin; tile < end; tile += TILE) {
            if (tile > begin) {
                load_terms(p, job, row, tile, end, terms);
            }
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                staged[staged_at(i * THREADS + thread_id())] = terms[i];
            }
            sync_block();
            u64* run = staged + staged_at(thread_id() * ITEMS);
            u64 running[ITEMS];
            u64 sum = 0;
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                running[i] = sum += run[i];
            }
            Scanned<u64> runs = sum_block<THREADS>(sum, of_warp);
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                run[i] = before + runs.before + running[i];
            }
            before += runs.all;
            sync_block();
#pragma unroll
            for (u32 i = 0; i < ITEMS; ++i) {
                u64 at = tile + i * THREADS + thread_id();
                if (at >= end) {
                    break;
                }
                store_key(job.sums, job.wide_sums, sums + at,
                          staged[staged_at(i * THREADS + thread_id())] - (job.form == EXCLUSIVE ? terms[i] : 0));
                if (job.picks) {
                    store_key(job.picked, job.values.wide, at, terms[i]);
                }
            }
        }
        if (job.limit >= 0 && !job.picks && end == job.len && before > (u64)job.limit && thread_id() == 0) {
            p.checks.report(SUM_AT_MOST, job.values.name, 0, (i64)before, job.limit);
        }
    }
}
