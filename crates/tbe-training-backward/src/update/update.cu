// The update of a batch's rows: a segmented reduction of the gradients over the sorted lookups, with the optimizer as
// its epilogue. In the first kernel a block takes a tile of lookups, and memory bandwidth is the limit. The second
// finishes the rows that cross tiles, and latency is the limit. `reduce.cuh` and `fixup.cuh` describe them.
//
//   sorted keys   3 3 5 7 7 | 7 7 7 7 7 | 7 7 8 9 9        | ends a tile
//                 --- - tail    head      head - ---
//
// Rows 3, 5, 8 and 9 are updated by the first kernel, and row 7 by the second, from a tail and two heads.
#include "fixup.cuh"
#include "reduce.cuh"

constexpr u32 LEAN_REGISTERS = LOADS_ROWS_LATE || TABLE_TYPE != F32 ? 16 : 24;
constexpr u32 OTHER_REGISTERS = IS_LEAN ? LEAN_REGISTERS : ALIGNED == 1 && PLAIN ? 32 : 64;
// The occupancy that the registers for the gradient, its sum, the row and its state allow.
constexpr u32 REGISTERS = 4 * MAX_VECTORS * (3 + element_states(OPTIMIZER)) + OTHER_REGISTERS;
constexpr u32 BLOCKS_PER_SM = 65536 / THREADS / REGISTERS;

KERNEL(tbe_update, BLOCKS_PER_SM) {
    SHARED Tile tile;
    reduce_tile(p, tile);
}

KERNEL(tbe_fixup, FIXUP_BLOCKS_PER_SM) {
    SHARED FixupStorage shared;
    fix_up_tiles(p, shared);
}
