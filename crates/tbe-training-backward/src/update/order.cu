// The keys that `order.rs` sorts an update's tiles by: where the gradient of each one's middle lookup is.
#include "saved.cuh"

constexpr u32 THREADS = 256;

struct Order {
    Saved saved;
    u32* keys;
    u32* numbers;
    u32 tile;
    u32 tiles;
    u32 shift;
    u32 largest;
};

UNTYPED_KERNEL(tbe_tile_keys, THREADS, 1, Order) {
    for (u64 number = grid_thread(THREADS); number < p.tiles; number += grid_size(THREADS)) {
        u32 at = min((u32)number * p.tile + p.tile / 2, p.saved.lookups - 1);
        p.keys[number] = min(p.saved.picks[at] >> p.shift, p.largest);
        p.numbers[number] = (u32)number;
    }
}
