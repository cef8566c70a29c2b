// Gathers or adds up rows with Hopper's copy engine. No element passes through a register, and L2 does the sums.
//
// Each lane moves one piece of one row into shared memory and out again, and many small blocks overlap each other's
// waits. Pieces are taken a column at a time, so that a row which is named again is still in L2. Memory limits it.
#include "hopper.cuh"
#include "paired.cuh"

struct Bulk {
    Rows rows;
    u32 piece, lanes, adds;
};

KERNEL(move_rows, 32, 1, Bulk) {
    const Rows& rows = p.rows;
    u32 lane = thread_id(), buffer = shared_address(shared_memory()) + lane * p.piece;
    Barrier loaded = {shared_address(shared_memory()) + p.lanes * p.piece};
    if (lane == 0) loaded.set_up(32);
    sync_among(ALL_LANES);
    admit_next_kernel();
    await_earlier_kernels();
    u32 down = (u32)((rows.indices.len + p.lanes - 1) / p.lanes);
    u64 at = (u64)(block_id() % down) * p.lanes + lane, column = (u64)(block_id() / down) * p.piece, pitch = rows.width * size_of(rows.type);
    i64 row = lane < p.lanes && at < rows.count() ? rows.row(at) : -1;
    u32 bytes = (u32)lesser<u64>(p.piece, pitch - column);
    loaded.arrive_expecting(row < 0 ? 0 : bytes);
    if (row >= 0) load_bulk(buffer, p.adds ? rows.chosen + rows.source(at) * pitch + column : rows.table + row * pitch + column, bytes, loaded);
    loaded.await(0);
    if (row >= 0 && p.adds) add_bulk(rows.table + row * pitch + column, buffer, bytes, rows.type);
    if (row >= 0 && !p.adds) store_bulk(rows.chosen + at * pitch + column, buffer, bytes);
    if (row < 0 && !p.adds && lane < p.lanes && at < rows.indices.len)
        for (u32 i = 0; i < bytes; i += 16) *(FourWords*)(rows.chosen + at * pitch + column + i) = {};
    end_stores();
    await_stores<0>();
}
