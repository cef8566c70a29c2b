// Pruning during training and after it. A thread takes an id, an index or a row; sorts and scans between these kernels
// do the ordering, so that there are no floating-point atomics. Memory is the limit.
#include "checks.cuh"
#include "runs.cuh"

constexpr u32 THREADS = 256;

#define EACH(at, count) for (u64 at = grid_thread(THREADS); at < (count); at += grid_size(THREADS))

struct Init {
    u64* addresses;
    u64 ids;
    u64 rows;
};

UNTYPED_KERNEL(init_addresses, THREADS, 1, Init) { EACH(id, p.ids) p.addresses[id] = id < p.rows ? id : 0; }

// One feature's indices become rows or, without `addresses`, keys: places among all ids, where `ids` means none.
struct Remap {
    Checks checks;
    Ints indices;
    Ints offsets;
    Ints addresses;
    void* results;
    u64 table;
    u64 first;
    u64 count;
    u64 ids;
    u32 wide;
};

UNTYPED_KERNEL(remap_feature, THREADS, 1, Remap) {
    Span own = p.checks.span(p.offsets, p.table, p.ids);
    EACH(i, p.count) {
        i64 index = p.indices[p.first + i];
        bool fine = p.checks.is_index(p.indices, p.first + i, index, own.size());
        store_key(p.results, p.wide, i,
                  !p.addresses ? (fine ? own.begin + index : p.ids)
                  : fine       ? p.addresses[own.begin + index]
                               : 0);
    }
}

struct Runs {
    SortedKeys keys;
    float* utilities;
};

UNTYPED_KERNEL(count_runs, THREADS, 1, Runs) {
    EACH(at, p.keys.count) {
        if (p.keys.starts_run(at)) {
            p.utilities[p.keys[at]] += (float)p.keys.run_length(at);
        }
    }
}

// A mark has 1 for an id that loses its row, and 2^32 for one that wants a row. `ranks` are their running sums.
struct Reassign {
    i64* addresses;
    float* utilities;
    u32* unsorted;
    u32* sorted;
    u64* marks;
    u64* ranks;
    i64* moved;
    u64 ids;
    u64 first;
    u64 stride;
    u64 samples;
    u64 rank;
    u64 moves;
    float decay;
};

UNTYPED_KERNEL(sample_utilities, THREADS, 1, Reassign) {
    EACH(id, p.ids) {
        float utility = p.utilities[id] *= p.decay;
        if (id % p.stride == p.first && id / p.stride < p.samples) {
            p.unsorted[id / p.stride] = utility > 0 ? as_bits(utility) : 0;
        }
    }
}

UNTYPED_KERNEL(mark_rows, THREADS, 1, Reassign) {
    EACH(id, p.ids) {
        bool above = p.utilities[id] > as_float(p.sorted[p.rank]);
        p.marks[id] = above != (p.addresses[id] == 0) ? 0 : above ? 1ull << 32 : 1;
    }
}

UNTYPED_KERNEL(free_rows, THREADS, 1, Reassign) {
    EACH(id, p.ids) {
        if (p.marks[id] == 1 && (u32)p.ranks[id] < p.moves) {
            p.moved[(u32)p.ranks[id]] = p.addresses[id];
            p.addresses[id] = 0;
        }
    }
}

UNTYPED_KERNEL(give_rows, THREADS, 1, Reassign) {
    EACH(id, p.ids) if (p.marks[id] > 1 && p.ranks[id] >> 32 < p.moves) p.addresses[id] = p.moved[p.ranks[id] >> 32];
}

// `ranks` are the running sums of the marks, with the total last.
struct Kept {
    const float* indicators;
    u64* marks;
    u64* ranks;
    void* places;
    u64* picks;
    u64 rows;
    u64 least;
    float threshold;
    u32 by_magnitude;
    u32 wide;
};

UNTYPED_KERNEL(mark_kept, THREADS, 1, Kept) {
    EACH(row, p.rows)
    p.marks[row] = (p.by_magnitude && p.indicators[row] < 0 ? -p.indicators[row] : p.indicators[row]) > p.threshold;
}

UNTYPED_KERNEL(number_kept, THREADS, 1, Kept) {
    EACH(row, p.rows) {
        // Once every later row is needed to reach the least number, those end the result.
        bool needed = p.ranks[row] + (p.rows - row) <= p.least && p.ranks[p.rows] < p.least;
        u64 place = needed ? p.least - (p.rows - row) : p.marks[row] ? p.ranks[row] : ~0ull;
        store_key(p.places, p.wide, row, place);
        if (place != ~0ull) {
            p.picks[place] = row;
        }
    }
}
