// The update of a batch's rows, in two kernels. `walk.cuh` and `join.cuh` describe them.
#include "join.cuh"
#include "walk.cuh"

// As many blocks as the registers for the gradient, its sum, the row and its state allow.
constexpr u32 REGISTERS = 4 * MAX_RUNS * (3 + element_states(RULE)) + (ALIGNED == 1 && PLAIN ? 32 : 64);
constexpr u32 BLOCKS_PER_SM = 65536 / THREADS / REGISTERS;

UNTYPED_KERNEL(tbe_update, THREADS, BLOCKS_PER_SM, Update) {
    SHARED Tile tile;
    walk_tile(p, tile);
}

UNTYPED_KERNEL(tbe_join, JOIN_THREADS, 1, Update) {
    SHARED Join join;
    join_tiles(p, join);
}
