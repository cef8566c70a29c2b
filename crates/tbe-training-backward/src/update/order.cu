// The keys that `order.rs` sorts an update's tiles by: where the gradient of each one's middle lookup is. A thread
// takes a tile, and the launch is all that it costs.
#include "tbe-common/saved.cuh"

STRUCT(TileKeysParams);

KERNEL(tbe_tile_keys, 1) {
    for (u64 tile = grid_thread(THREADS); tile < p.tiles; tile += grid_size(THREADS)) {
        u32 middle = min((u32)tile * p.tile_size + p.tile_size / 2, p.saved.lookups - 1);
        p.keys[tile] = min(p.saved.positions[middle] >> p.shift, p.max_key);
        p.tile_ids[tile] = (u32)tile;
    }
}
