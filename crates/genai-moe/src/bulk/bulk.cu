// Gathers or scatter-adds rows with Hopper's TMA. No element passes through a register, and L2 does the additions.
//
// Each lane moves one chunk of one row into shared memory and out again, and many small blocks hide each other's
// latency. Chunks are taken a column at a time, so that a row whose index repeats is still in L2. Memory bandwidth
// limits it.
#include "indexed.cuh"
#include "tma.cuh"

STRUCT(BulkParams);

KERNEL(move_rows, 1) {
    const DeviceIndexedRows& rows = p.rows;
    u32 lane = thread_id();
    u32 buffer = shared_address(shared_memory()) + lane * p.chunk_bytes;
    Mbarrier loaded = {shared_address(shared_memory()) + p.active_lanes * p.chunk_bytes};
    if (lane == 0) {
        loaded.init(THREADS);
    }
    sync_warp(ALL_LANES);
    launch_dependents();
    grid_dependency_wait();
    u32 blocks_per_column = (u32)((rows.indices.len + p.active_lanes - 1) / p.active_lanes);
    u64 at = (u64)(block_id() % blocks_per_column) * p.active_lanes + lane;
    u64 offset = (u64)(block_id() / blocks_per_column) * p.chunk_bytes;
    u64 pitch = rows.width * size_of(rows.dtype);
    i64 row = lane < p.active_lanes && at < rows.count() ? rows.row(at) : -1;
    u32 bytes = (u32)min<u64>(p.chunk_bytes, pitch - offset);
    loaded.arrive_expect_tx(row < 0 ? 0 : bytes);
    if (row >= 0) {
        tma_load_1d(buffer,
                    p.adds ? rows.gathered + rows.source(at) * pitch + offset : rows.table + row * pitch + offset,
                    bytes, loaded);
    }
    loaded.wait(0);
    if (row >= 0 && p.adds) {
        tma_reduce_add_1d(rows.table + row * pitch + offset, buffer, bytes, rows.dtype);
    }
    if (row >= 0 && !p.adds) {
        tma_store_1d(rows.gathered + at * pitch + offset, buffer, bytes);
    }
    // A bad index gathers zeros.
    if (row < 0 && !p.adds && lane < p.active_lanes && at < rows.indices.len) {
        for (u32 i = 0; i < bytes; i += 16) {
            *(FourWords*)(rows.gathered + at * pitch + offset + i) = {};
        }
    }
    tma_store_commit_group();
    tma_store_wait_group<0>();
}
