// Gathers or adds up rows with Hopper's copy engine. No element passes through a register, and L2 does the sums.
//
// Each lane moves one piece of one row into shared memory and out again, and many small blocks overlap each other's
// waits. Pieces are taken a column at a time, so that a row which is named again is still in L2. Memory limits it.
#include "paired.cuh"
#include "tma.cuh"

struct Bulk {
    Rows rows;
    u32 piece;
    u32 lanes;
    u32 adds;
};

UNTYPED_KERNEL(move_rows, 32, 1, Bulk) {
    const Rows& rows = p.rows;
    u32 lane = thread_id();
    u32 buffer = shared_address(shared_memory()) + lane * p.piece;
    Mbarrier loaded = {shared_address(shared_memory()) + p.lanes * p.piece};
    if (lane == 0) {
        loaded.init(32);
    }
    sync_warp(ALL_LANES);
    launch_dependents();
    grid_dependency_wait();
    u32 down = (u32)((rows.indices.len + p.lanes - 1) / p.lanes);
    u64 at = (u64)(block_id() % down) * p.lanes + lane;
    u64 column = (u64)(block_id() / down) * p.piece;
    u64 pitch = rows.width * size_of(rows.type);
    i64 row = lane < p.lanes && at < rows.count() ? rows.row(at) : -1;
    u32 bytes = (u32)min<u64>(p.piece, pitch - column);
    loaded.arrive_expect_tx(row < 0 ? 0 : bytes);
    if (row >= 0) {
        tma_load_1d(buffer, p.adds ? rows.chosen + rows.source(at) * pitch + column : rows.table + row * pitch + column,
                    bytes, loaded);
    }
    loaded.wait(0);
    if (row >= 0 && p.adds) {
        tma_reduce_add_1d(rows.table + row * pitch + column, buffer, bytes, rows.type);
    }
    if (row >= 0 && !p.adds) {
        tma_store_1d(rows.chosen + at * pitch + column, buffer, bytes);
    }
    if (row < 0 && !p.adds && lane < p.lanes && at < rows.indices.len) {
        for (u32 i = 0; i < bytes; i += 16) {
            *(FourWords*)(rows.chosen + at * pitch + column + i) = {};
        }
    }
    tma_store_commit_group();
    tma_store_wait_group<0>();
}
