// What the roles of `product_hopper.cu` share: the forms, the stages in shared memory, and the order of the tiles.
#pragma once
#include "product.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

struct Launch {
    TensorMap x;
    TensorMap w;
    TensorMap out;
    TensorMap scales;
    TensorMap zeros;
    Job job;
    u32 shared_bytes;
    u32 maps_out;
    u32 streams_w;
};

// The type of `x`, and the numbers of `Feed`.
constexpr u32 X_TYPE = FORM % 16;
constexpr u32 FEED = FORM / 16;
constexpr u32 DIRECT = 0;
constexpr u32 ACROSS = 1;
constexpr u32 BOTH_ACROSS = 2;
constexpr u32 PROMOTED = 3;
constexpr u32 WIDENED = 4;
constexpr u32 PACKED = 5;
constexpr u32 SHUFFLED = 6;
constexpr bool UNPACKS = FEED >= WIDENED;
constexpr bool HAS_RUNS = FEED >= PACKED;
constexpr bool W_ACROSS = FEED == ACROSS || FEED == BOTH_ACROSS;
constexpr bool SHARES = CLUSTER > 1 && !SPLIT;
constexpr WgmmaTypes WGMMA_TYPES = X_TYPE == F16    ? WgmmaTypes::F16
                                   : X_TYPE == BF16 ? WgmmaTypes::BF16
                                   : X_TYPE == E4M3 ? WgmmaTypes::E4M3
                                   : X_TYPE == E5M2 ? WgmmaTypes::E4M3_BY_E5M2
                                                    : WgmmaTypes::S8;
constexpr u32 OUT_TYPE = X_TYPE == F16 ? F16 : BF16;

// A slab is the places in 128 bytes of `x`. A piece is the rows of `x`, or of the result, in one copy.
constexpr u32 FEATURES = 128;
constexpr u32 SLAB = X_TYPE <= BF16 ? 64 : 128;
constexpr u32 PIECE = TOKENS < 64 ? TOKENS : 64;
constexpr u32 SLABS = !UNPACKS || TOKENS > 64 ? 1 : TOKENS > 16 || !HAS_RUNS ? 128 / SLAB : 256 / SLAB;
constexpr u32 STEP = SLABS * SLAB;
constexpr u32 W_ROW = HAS_RUNS ? STEP / 2 : UNPACKS ? STEP : 128;
constexpr u32 W_BYTES = FEATURES * W_ROW;
constexpr u32 X_SLAB = TOKENS * 128;
constexpr u32 SCALES_AT = W_BYTES + SLABS * X_SLAB;
constexpr u32 STAGE = SCALES_AT + (FEED == PROMOTED || HAS_RUNS ? SLABS * 1024 : 0);

// Shared memory has four pieces of the result, the stages, each warpgroup's copy of the rows' scales, and the barriers.
constexpr u32 STAGES_AT = 4 * PIECE * 128;
constexpr u32 MOST_STAGES = 12;
constexpr u32 TAIL = 2 * 4 * TOKENS + 16 * MOST_STAGES;

// A role's place in the ring of stages.
struct Ring : Pipeline {
    DEVICE Ring(const Launch& p)
        : Pipeline(min((p.shared_bytes - STAGES_AT - TAIL) / STAGE, MOST_STAGES),
                   shared_address(shared_memory()) + p.shared_bytes - 16 * MOST_STAGES) {}

    DEVICE u8* data() const { return shared_memory() + STAGES_AT + stage * STAGE; }
    DEVICE u32 address() const { return shared_address(data()); }
};

DEVICE u32 rank_in_cluster() { return block_id() % CLUSTER; }

// Clusters take tiles in turn. Within a group those run down bands of rows, so that the tiles in flight make a square.
struct Tiles {
    static constexpr u32 BAND = 2048 / TOKENS;
    static constexpr u32 WIDE = FEATURES * (SHARES ? CLUSTER : 1);
    Part part;
    u32 next = block_id() / CLUSTER;
    u32 down = 0;
    // The current tile, and this block's steps along the sum.
    u32 row;
    u32 rows;
    u32 feature;
    u32 first_step;
    u32 end_step;

    DEVICE bool advance(const Job& job) {
        u32 across = ((u32)job.product.w.lines + WIDE - 1) / WIDE;
        while (next >= down * across) {
            next -= down * across;
            if (!part.advance(job)) {
                return false;
            }
            down = ((u32)part.rows + TOKENS - 1) / TOKENS;
        }
        u32 band = next / (BAND * across) * BAND;
        u32 within = next - band * across;
        u32 height = min(BAND, down - band);
        // Narrow tiles wait for their loads, so a group's rows are shared out evenly.
        u32 each = (((u32)part.rows + down - 1) / down + PIECE - 1) / PIECE * PIECE;
        u32 before = (band + within % height) * each;
        row = (u32)part.row + before;
        rows = min(each, (u32)part.rows - before);
        feature = within / height * WIDE + (SHARES ? rank_in_cluster() * FEATURES : 0);
        u32 steps = ((u32)part.places + STEP - 1) / STEP;
        first_step = SPLIT ? steps * rank_in_cluster() / CLUSTER : 0;
        end_step = SPLIT ? steps * (rank_in_cluster() + 1) / CLUSTER : steps;
        next += block_count() / CLUSTER;
        return true;
    }
};
