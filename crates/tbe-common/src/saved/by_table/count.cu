// The layout of the tiles, whose limit is latency, and a pass's counting as a launch of its own.
#include "count.cuh"

// Checks the offsets. The last block then writes the header, and cuts each feature's lookups into tiles.
KERNEL(lay_out_tiles, 1) {
    SHARED u32 scan_storage[WARPS];
    SHARED u32 is_last;
    check_offsets<THREADS>(p.batch);
    if (!arrives_last(is_last, p.arrived_blocks, block_count())) {
        return;
    }
    BoundsFlags flags = peek_flags(p.batch);
    if (thread_id() == 0) {
        p.header_init.write();
    }
    sync_block();
    BatchParams batch = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    for (u32 bag = thread_id(); flags.out_of_bounds && p.fatal && bag <= batch.bags; bag += THREADS) {
        if (p.batch.given_offset(bag) != batch.offset(bag)) {
            p.saved.header->refused = 1;
        }
    }
    u32 earlier_tiles = 0;
    for (u32 first = 0; first < batch.feature_count; first += THREADS) {
        u32 place = first + thread_id();
        bool exists = place < batch.feature_count;
        u32 lookups = exists ? lookups_of(batch, p.features[place].feature).size() : 0;
        u32 tiles = (lookups + TILE - 1) / TILE;
        BlockScan<u32> scan = sum_block<THREADS>(tiles, scan_storage);
        u32 first_tile = earlier_tiles + scan.exclusive;
        if (exists) {
            p.first_tiles[place] = first_tile;
            p.starts[place] = 0;
        }
        for (u32 tile = first_tile; tile < first_tile + tiles; ++tile) {
            p.places[tile] = place;
            p.arrivals[tile] = {};
        }
        earlier_tiles += scan.total;
    }
    if (thread_id() == 0) {
        p.first_tiles[batch.feature_count] = earlier_tiles;
        p.starts[batch.feature_count] = 0;
        *p.arrived_tiles = 0;
        p.tasks[0] = 0;
        p.tasks[1] = 0;
        *p.is_repaired = flags.unsorted;
        lower_flags(p.batch);
    }
}

KERNEL(count_digits, 4) {
    SHARED CountStorage shared;
    count_part(p, {p.pass, block_id()}, shared);
}
