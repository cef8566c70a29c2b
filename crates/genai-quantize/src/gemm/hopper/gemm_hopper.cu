// The GEMM on Hopper. Persistent, warp-specialised blocks take output tiles of up to `TILE_M` by 128.
//
// Two threads have TMA fill a pipeline of stages, and two consumer warpgroups multiply 64 rows of `w` each. The
// operands are swapped, so that `w` is wgmma's A: only A can come from registers, as upcast integers must, and B can be
// as narrow as M is small. A large M is bound by the tensor cores and by power, so the blocks of a cluster multicast
// their loads of `x`. A small M is bound by reading `w`; if the tiles are too few, a cluster splits K. Only
// `unswapped.cuh` divides a tile among the consumers in another way.
#include "epilogue.cuh"
#include "mainloop.cuh"
#include "producer.cuh"
#include "promoted_int4.cuh"
#include "short_int4.cuh"
#include "unswapped.cuh"

constexpr bool MOVES_REGISTERS = BLOCKS_PER_SM == 1 && !SHORT_INT4;

// One tile of up to `ROWS` rows, with the narrowest wgmma that covers it.
template <u32 ROWS>
DEVICE void multiply_tile(const HopperGemmParams& p, const TileScheduler& tile, EpilogueInputs inputs, Stages& stages,
                          u32& boxes_stored) {
    if constexpr (ROWS > ROW_STEP) {
        if (tile.m <= ROWS - ROW_STEP) {
            return multiply_tile<ROWS - ROW_STEP>(p, tile, inputs, stages, boxes_stored);
        }
    }
    u32 consumer = warpgroup_id();
    u32 acc[ROWS / 2] = {};
    if constexpr (PROMOTED_INT4) {
        mainloop_promoted_int4(tile, acc, stages);
    } else if constexpr (SHORT_INT4) {
        mainloop_short_int4(p.gemm.problem.w, tile, acc, stages);
    } else if constexpr (HAS_TABLES && TILE_M >= 128) {
        mainloop_tables(acc, stages, tile.end_step - tile.first_step);
    } else if constexpr (UPCASTS_W) {
        mainloop_upcast({p.gemm.problem.w, tile.first_step}, acc, stages, tile.end_step - tile.first_step);
    } else if constexpr (UNSWAPPED) {
        mainloop_unswapped(p, tile, acc, stages);
    } else if constexpr (PROMOTED) {
        mainloop_promoted(p, acc, stages, tile.end_step - tile.first_step);
    } else {
        mainloop_direct(acc, stages, tile.end_step - tile.first_step, (u32)tile.group.k);
    }
    if constexpr (SPLIT_K && CLUSTER_SIZE == 2) {
        exchange_halves_of_k(acc);
    } else if constexpr (SPLIT_K) {
        reduce_split_k(acc);
    }
    if constexpr (UNSWAPPED) {
        epilogue_unswapped(p, tile, inputs, acc, consumer, boxes_stored);
    } else {
        epilogue(p, tile, inputs, acc, consumer, boxes_stored);
    }
}

KERNEL(gemm_hopper, BLOCKS_PER_SM) {
    Stages stages(p);
    if (thread_id() < stages.stages) {
        // The threads that load `w` and `x` arrive, and so does each lane that copies block scales.
        stages.init_stage(thread_id(), has_block_scales(p) ? 34 : 2, CONSUMER_WARPS * MULTICAST_BLOCKS);
        if (SHORT_INT4) {
            stages.prepared(thread_id()).init(SLICES);
        }
        if (UNSWAPPED) {
            *(float*)(shared_memory() + STAGES_OFFSET + thread_id() * STAGE_BYTES + SCALES_OFFSET) = 1;
        }
    }
    if (thread_id() == CONSUMER_THREADS) {
        prefetch_tensor_map(p.w);
        prefetch_tensor_map(p.x);
        if (p.has_out_map) {
            prefetch_tensor_map(p.out);
        }
    }
    if (CLUSTER_SIZE > 1) {
        sync_cluster();
    } else {
        sync_block();
    }
    launch_dependents();
    if (thread_id() == CONSUMER_THREADS) {
        prefetch_weights(p);
    }
    sync_warp(ALL_LANES);
    if (warpgroup_id() == CONSUMER_THREADS / WARPGROUP) {
        if (MOVES_REGISTERS) {
            setmaxnreg_dec<56>();
        }
        u32 warp = shuffle(thread_id() / 32, 0);
        if (warp == CONSUMER_WARPS && elect_one()) {
            load_w(p, stages);
        }
        if (warp == CONSUMER_WARPS + 1 && elect_one()) {
            load_x(p, stages);
        }
        if (warp == CONSUMER_WARPS + 2 && has_block_scales(p)) {
            load_block_scales(p, stages);
        }
        if (SHORT_INT4 && warp >= CONSUMER_WARPS + 2) {
            prepare_slices(p, stages, warp % SLICES);
        }
    } else {
        if (MOVES_REGISTERS) {
            setmaxnreg_inc<224>();
        }
        TileScheduler tile;
        u32 boxes_stored = 0;
        while (tile.advance(p.gemm)) {
            grid_dependency_wait();
            multiply_tile<TILE_M>(p, tile, {p.gemm.problem, tile}, stages, boxes_stored);
            // Unless the compiler sees the warp converge, it keeps the main loop's state out of the uniform registers.
            sync_warp(ALL_LANES);
        }
        clear_unused_rows(p.gemm, tile.group, block_id() * CONSUMER_THREADS + thread_id(), grid_size(CONSUMER_THREADS));
        if (thread_id() % WARPGROUP == 0) {
            tma_store_wait_group<0>();
        }
        // The other blocks may still use this one's shared memory.
        if (MULTICAST || CLUSTER_SIZE > 2) {
            sync_cluster();
        }
    }
}
