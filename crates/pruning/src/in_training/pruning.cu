// Pruning during training. In grid-stride loops, a thread takes an id or an index. Sorts and prefix sums between these
// kernels do the ordering, so that there are no floating-point atomics. Memory bandwidth is the limit.
#include "segments/checks.cuh"
#include "segments/runs.cuh"

STRUCT(InitAddresses);

KERNEL(init_addresses, 1) {
    for (u64 id = grid_thread(THREADS); id < p.ids; id += grid_size(THREADS)) {
        p.addresses[id] = id < p.rows ? id : 0;
    }
}

STRUCT(Remap);

// One feature's indices become rows or, without `addresses`, linear indices among all ids, where `ids` means none.
KERNEL(remap_feature, 1) {
    Span table = p.checks.span(p.offsets, p.table, p.ids);
    for (u64 i = grid_thread(THREADS); i < p.count; i += grid_size(THREADS)) {
        i64 index = p.indices[p.first + i];
        bool is_valid = p.checks.is_index(p.indices, p.first + i, index, table.size());
        u64 result = is_valid ? table.begin + index : p.ids;
        if (p.addresses) {
            result = is_valid ? p.addresses[result] : 0;
        }
        store_key(p.results, p.wide, i, result);
    }
}

STRUCT(Runs);

KERNEL(count_runs, 1) {
    for (u64 at = grid_thread(THREADS); at < p.keys.count; at += grid_size(THREADS)) {
        if (p.keys.starts_run(at)) {
            p.utilities[p.keys[at]] += (float)p.keys.run_length(at);
        }
    }
}

// An id's mark. The prefix sum of the marks ranks both kinds of id at once, in the two halves of a word.
constexpr u64 LOSES_ROW = 1;
constexpr u64 WANTS_ROW = 1ull << 32;

STRUCT(Sampling);

STRUCT(Reassign);

// Decays the utilities, and gathers the sample.
KERNEL(sample_utilities, 1) {
    const Sampling& sampling = p.sampling;
    for (u64 id = grid_thread(THREADS); id < p.ids; id += grid_size(THREADS)) {
        float utility = p.utilities[id] * p.decay;
        p.utilities[id] = utility;
        if (id % sampling.stride == sampling.first && id / sampling.stride < sampling.count) {
            p.unsorted[id / sampling.stride] = utility > 0 ? as_bits(utility) : 0;
        }
    }
}

KERNEL(mark_rows, 1) {
    for (u64 id = grid_thread(THREADS); id < p.ids; id += grid_size(THREADS)) {
        bool is_above = p.utilities[id] > as_float(p.sorted[p.sampling.rank]);
        bool has_row = p.addresses[id] != 0;
        u64 mark = 0;
        if (is_above != has_row) {
            mark = has_row ? LOSES_ROW : WANTS_ROW;
        }
        p.marks[id] = mark;
    }
}

KERNEL(free_rows, 1) {
    for (u64 id = grid_thread(THREADS); id < p.ids; id += grid_size(THREADS)) {
        if (p.marks[id] == LOSES_ROW && (u32)p.ranks[id] < p.moves) {
            p.moved[(u32)p.ranks[id]] = p.addresses[id];
            p.addresses[id] = 0;
        }
    }
}

KERNEL(give_rows, 1) {
    for (u64 id = grid_thread(THREADS); id < p.ids; id += grid_size(THREADS)) {
        if (p.marks[id] == WANTS_ROW && p.ranks[id] >> 32 < p.moves) {
            p.addresses[id] = p.moved[p.ranks[id] >> 32];
        }
    }
}
