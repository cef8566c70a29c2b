// What the producers and consumers of `gemm_hopper.cu` share: the layout of shared memory, and the order of the tiles.
#pragma once
#include "problem.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

STRUCT(HopperGemmParams);

constexpr bool GROUPED_K = MAINLOOP == Mainloop::GroupedK;
constexpr bool PROMOTED = MAINLOOP == Mainloop::Promoted;
constexpr bool PROMOTED_INT4 = MAINLOOP == Mainloop::PromotedInt4;
constexpr bool W_IS_INT4 = PROMOTED_INT4 || MAINLOOP == Mainloop::PackedInt4 || MAINLOOP == Mainloop::ShuffledInt4;
constexpr bool HAS_TABLES = X_TYPE == E4M3 && MAINLOOP == Mainloop::ShuffledInt4;
constexpr bool UPCASTS_W = MAINLOOP == Mainloop::UpcastFp8 || W_IS_INT4;
constexpr bool W_N_MAJOR = MAINLOOP == Mainloop::TransposedW || GROUPED_K;
constexpr bool MULTICAST = CLUSTER_SIZE > 1 && !SPLIT_K;
constexpr u32 MULTICAST_BLOCKS = MULTICAST ? CLUSTER_SIZE : 1;
constexpr u32 OUT_TYPE = X_TYPE == F16 ? F16 : BF16;
constexpr WgmmaTypes WGMMA_TYPES = X_TYPE == F16    ? WgmmaTypes::F16
                                   : X_TYPE == BF16 ? WgmmaTypes::BF16
                                   : X_TYPE == E4M3 ? WgmmaTypes::E4M3
                                   : X_TYPE == E5M2 ? WgmmaTypes::E4M3_BY_E5M2
                                                    : WgmmaTypes::S8;

// The first two warpgroups of a block. Each multiplies 64 rows of `w`.
constexpr u32 CONSUMER_THREADS = 2 * WARPGROUP;
constexpr u32 CONSUMER_WARPS = CONSUMER_THREADS / 32;

// A stage:  | w | x, a K-tile after the other | scales of `w`, then its zero points or the scales of `x` | sums of x |
constexpr u32 STAGE_K = K_TILES_PER_STAGE * TILE_K;
constexpr u32 W_ROW_BYTES = W_IS_INT4 ? STAGE_K / 2 : UPCASTS_W ? STAGE_K : 128;
constexpr u32 W_BYTES = TILE_N * W_ROW_BYTES;
constexpr u32 X_TILE_BYTES = TILE_M * 128;
constexpr u32 SCALES_OFFSET = W_BYTES + K_TILES_PER_STAGE * X_TILE_BYTES;
constexpr u32 ZEROS_OFFSET = SCALES_OFFSET + GROUPS_PER_STAGE * 512;
// Only `short_int4.cuh` has these sums: a float for each row of each of its slices of a stage.
constexpr u32 SLICES = 2;
constexpr u32 X_SUMS_OFFSET = ZEROS_OFFSET + GROUPS_PER_STAGE * 512;
constexpr u32 X_SUMS_BYTES = SHORT_INT4 ? 4 * SLICES * TILE_M : 0;
// The block scales of `w`: one for each row, or else one for the tile and room for the other lanes.
constexpr u32 W_SCALES = UNSWAPPED ? 32 : TILE_N;
constexpr u32 SCALE_BYTES = PROMOTED ? 4 * (W_SCALES + TILE_M) : W_IS_INT4 ? GROUPS_PER_STAGE * 1024 : 0;
constexpr u32 STAGE_BYTES = SCALES_OFFSET + (SCALE_BYTES + X_SUMS_BYTES + 1023) / 1024 * 1024;

// Shared memory:  | boxes of output per consumer | stages | ... | the epilogue's inputs per consumer | barriers |
constexpr u32 BOX_BYTES = BOX_M * 128;
// Beside block scales, a second box would cost the tallest tile a stage.
constexpr u32 OUT_BOXES = UNSWAPPED && TILE_M == 256 ? 1 : 2;
constexpr u32 STAGES_OFFSET = 2 * OUT_BOXES * BOX_BYTES;
// A block of `short_int4.cuh` cannot make up for a late start, which it gets if the others have many loads in flight.
constexpr u32 MAX_STAGES = SHORT_INT4 ? 4 : 12;
constexpr u32 BARRIER_BYTES = MAX_STAGES * (Pipeline::BARRIER_BYTES_PER_STAGE + (SHORT_INT4 ? 8 : 0));
constexpr u32 EPILOGUE_FLOATS = TILE_M + (UNSWAPPED ? 2 * TILE_N : 0);
constexpr u32 TAIL_BYTES = 2 * 4 * EPILOGUE_FLOATS + BARRIER_BYTES;

// A tile's height is a multiple of this.
constexpr u32 ROW_STEP = (UNSWAPPED || PROMOTED_INT4) && TILE_M > BOX_M ? 2 * BOX_M : BOX_M;

// The pipeline has as many stages as the launch's shared memory has room for.
struct Stages : Pipeline {
    // The address of the first stage.
    u32 first;

    // The whole warp calls this. Without the shuffle, the compiler works the address out again in each step, slowly.
    DEVICE Stages(const HopperGemmParams& p) : Stages(p, shuffle(shared_address(shared_memory()), 0)) {}

    DEVICE Stages(const HopperGemmParams& p, u32 shared)
        : Pipeline(min((p.shared_bytes - STAGES_OFFSET - TAIL_BYTES) / STAGE_BYTES, MAX_STAGES),
                   shared + p.shared_bytes - BARRIER_BYTES),
          first(shared + STAGES_OFFSET) {}

    DEVICE u32 address() const { return first + stage * STAGE_BYTES; }
    DEVICE u8* data() const { return (u8*)__cvta_shared_to_generic(address()); }

    // In `short_int4.cuh` a full stage is prepared first, and the consumers wait for that.
    DEVICE Mbarrier prepared(u32 index) const { return {barriers + MAX_STAGES * BARRIER_BYTES_PER_STAGE + 8 * index}; }
    DEVICE void wait_until_prepared() const { prepared(stage).wait(parity); }
};

DEVICE u32 rank_in_cluster() { return block_id() % CLUSTER_SIZE; }

// Whether this block stores a consumer's box number `box` of output. Blocks that split K take them in turn.
DEVICE bool stores_box(u32 box) { return !SPLIT_K || box == rank_in_cluster(); }

// Among the threads of one consumer warpgroup.
DEVICE void sync_consumer(u32 consumer) { sync_named(1 + consumer, WARPGROUP); }

DEVICE bool has_block_scales(const HopperGemmParams& p) { return PROMOTED && p.gemm.problem.x.has_block_scales(); }

// Clusters take tiles in turn. Within a group those go down bands of 2048 rows, so that the tiles in flight make a
// square, whose operands stay in L2.
//
// Finding the first tile takes a microsecond, so each thread waits for the stream's previous kernel only after that.
struct TileScheduler {
    static constexpr u32 BAND_TILES = 2048 / TILE_M;
    static constexpr u32 CLUSTER_N = TILE_N * MULTICAST_BLOCKS;
    GroupCursor group;
    u32 next = block_id() / CLUSTER_SIZE;
    u32 m_tiles = 0;
    // The current tile, and this block's steps along K, which fill a stage each.
    u32 first_m;
    u32 m;
    u32 first_n;
    u32 first_step;
    u32 end_step;

    DEVICE u32 boxes() const { return TILE_M == BOX_M ? 1 : (m + BOX_M - 1) / BOX_M; }
    DEVICE u32 first_k_of(u32 step) const { return (GROUPED_K ? (u32)group.first_k : 0) + step * STAGE_K; }
    // Without the further steps of `promoted_int4.cuh`.
    DEVICE u32 k_steps() const { return ((u32)group.k + STAGE_K - 1) / STAGE_K; }

    DEVICE bool advance(const GemmParams& gemm) {
        // That kernel may still write the sizes of groups.
        if (gemm.problem.grouping != Grouping::Batched) {
            grid_dependency_wait();
        }
        u32 n_tiles = ((u32)gemm.problem.w.rows + CLUSTER_N - 1) / CLUSTER_N;
        while (next >= m_tiles * n_tiles) {
            next -= m_tiles * n_tiles;
            if (!group.advance(gemm)) {
                return false;
            }
            m_tiles = ((u32)group.m + TILE_M - 1) / TILE_M;
        }
        u32 band_start = next / (BAND_TILES * n_tiles) * BAND_TILES;
        u32 in_band = next - band_start * n_tiles;
        u32 band_height = min(BAND_TILES, m_tiles - band_start);
        // Short tiles wait for their loads, so a group's rows are shared out evenly.
        u32 rows_per_tile = (((u32)group.m + m_tiles - 1) / m_tiles + ROW_STEP - 1) / ROW_STEP * ROW_STEP;
        u32 rows_before = (band_start + in_band % band_height) * rows_per_tile;
        first_m = (u32)group.first_m + rows_before;
        m = min(rows_per_tile, (u32)group.m - rows_before);
        first_n = in_band / band_height * CLUSTER_N + (MULTICAST ? rank_in_cluster() * TILE_N : 0);
        u32 steps = k_steps() + (PROMOTED_INT4 ? (k_steps() + SUMS_PER_STEP - 1) / SUMS_PER_STEP : 0);
        first_step = SPLIT_K ? steps * rank_in_cluster() / CLUSTER_SIZE : 0;
        end_step = SPLIT_K ? steps * (rank_in_cluster() + 1) / CLUSTER_SIZE : steps;
        next += block_count() / CLUSTER_SIZE;
        return true;
    }
};

// If `UNSWAPPED`, a stage has a slot for each block of rows of `x` that reaches into the tile.
DEVICE u32 x_scale_slot(const Operand& x, const TileScheduler& tile, u32 row) {
    return (tile.first_m + row) / (u32)x.block_rows - tile.first_m / (u32)x.block_rows;
}
