// The update of a batch's rows, in two kernels. `walk.cuh` and `join.cuh` describe them.
#include "join.cuh"
#include "walk.cuh"

// As many blocks as the registers of the widest rows allow without spilling.
constexpr u32 REGISTER_RUNS = MAX_RUNS * (1 + element_states(RULE));
constexpr u32 RESIDENT = !ALIGNED || !PLAIN || REGISTER_RUNS > 8 ? 2 : REGISTER_RUNS > 2 ? 4 : 6;

KERNEL(tbe_update, THREADS, RESIDENT, Update) {
    SHARED Tile tile;
    walk_tile(p, tile);
}

KERNEL(tbe_join, JOIN_THREADS, 1, Update) {
    SHARED u32 spans[TEAMS];
    join_tiles(p, spans);
}
