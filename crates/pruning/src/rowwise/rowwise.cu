// Pruning after training. In grid-stride loops a thread takes a row, and a prefix sum between the two kernels numbers
// the rows that are kept. Memory bandwidth is the limit.
#include "prelude.cuh"

STRUCT(Kept);

KERNEL(mark_kept, 1) {
    for (u64 row = grid_thread(THREADS); row < p.rows; row += grid_size(THREADS)) {
        float indicator = p.indicators[row];
        p.marks[row] = (p.by_magnitude && indicator < 0 ? -indicator : indicator) > p.threshold;
    }
}

KERNEL(number_kept, 1) {
    constexpr u64 PRUNED = ~0ull;
    for (u64 row = grid_thread(THREADS); row < p.rows; row += grid_size(THREADS)) {
        u64 index = p.marks[row] ? p.ranks[row] : PRUNED;
        // Once every later row is needed to reach the minimum, those end the result.
        if (p.ranks[row] + (p.rows - row) <= p.min_rows && p.ranks[p.rows] < p.min_rows) {
            index = p.min_rows - (p.rows - row);
        }
        store_key(p.remapping, p.wide, row, index);
        if (index != PRUNED) {
            p.kept_rows[index] = row;
        }
    }
}
