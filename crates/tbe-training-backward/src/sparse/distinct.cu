// Lists the distinct rows of the sorted lookups, and gives each lookup the address of its row's gradient. A thread
// takes a lookup, and memory bandwidth is the limit.
#include "segments/runs.cuh"

STRUCT(DistinctParams);

KERNEL(number_rows, 1) {
    for (u64 at = grid_thread(THREADS); at < p.keys.count; at += grid_size(THREADS)) {
        u32 runs = p.ranks[at + 1];
        if (runs != p.ranks[at]) {
            p.rows[runs - 1] = p.keys[at];
        }
        // Nothing follows the address of a lookup without a row.
        p.addresses[at] = (u64)(p.values + (u64)(max(runs, 1u) - 1) * p.row_bytes);
    }
}
