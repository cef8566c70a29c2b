// Quantizes blocks of a matrix. Memory bandwidth limits it.
//
// From 1 to 256 lanes take a chunk of a row. Each keeps its part in registers between finding the amax and writing the
// codes, so a chunk of up to 32 KB is read once, and the rest of a longer one again from L2. Blocks of several chunks
// take two launches, with their amax in memory between them.
#include "random.cuh"
#include "rule.cuh"
#include "source.cuh"
#include "stacked.cuh"

// The vectors of eight that a lane holds in a round.
constexpr u32 FITTING_VECTORS = INPUT_TYPE == AT_RUN_TIME ? 1 : PROLOGUE == Prologue::None && INPUT_TYPE != F32 ? 8 : 4;
constexpr u32 VECTORS = MAX_VECTORS < FITTING_VECTORS ? MAX_VECTORS : FITTING_VECTORS;

constexpr bool HAS_GATE = PROLOGUE == Prologue::SiluMul || PROLOGUE == Prologue::RmsNorm;

STRUCT(QuantizePlan);
STRUCT(QuantizeParams);

DEVICE u64 scale_index(const QuantizeParams& p, u64 block_row, u64 block_column) {
    const QuantizePlan& plan = p.plan;
    if (plan.scale_layout == ScaleLayout::Swizzled) {
        return micro_index(block_row, block_column, plan.blocks_per_row);
    }
    if (plan.scale_layout != ScaleLayout::ByGroup) {
        return block_row * plan.scale_row_stride + block_column * plan.scale_column_stride;
    }
    // The rows after the last group count as one more.
    u64 first = 0;
    u64 rest = p.input.rows.count;
    u64 size = rest;
    for (u64 group = 0; group < p.sizes.len; ++group) {
        size = p.input.checks.length(p.sizes, group, rest);
        if (block_row < first + size) {
            break;
        }
        first += size;
        rest -= size;
        size = rest;
    }
    return first * plan.blocks_per_row + block_column * size + block_row - first;
}

// Infinity if there is none.
DEVICE float read_upper_bound(const QuantizePlan& plan) {
    if (!plan.upper_bound) {
        return as_float(0x7F800000);
    }
    if (plan.bound_type <= BF16) {
        return load_float(plan.upper_bound, plan.bound_type, 0);
    }
    if (plan.bound_type == DType::F64) {
        return (float)*(const double*)plan.upper_bound;
    }
    return (float)load_index(plan.upper_bound, plan.bound_type == DType::I64, 0);
}

// The maximum over a chunk's lanes. The whole block calls this.
DEVICE float max_over_lanes(u32 lanes, float value, float (&warp_maxima)[THREADS / 32]) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        if (distance < lanes) {
            value = fmax(value, as_float(shfl_xor(ALL_LANES, as_bits(value), distance)));
        }
    }
    if (lanes <= 32) {
        return value;
    }
    if (thread_id() % 32 == 0) {
        warp_maxima[thread_id() / 32] = value;
    }
    sync_block();
#pragma unroll
    for (u32 i = 1; i < THREADS / 32; ++i) {
        if (i < lanes / 32) {
            value = fmax(value, warp_maxima[thread_id() / 32 ^ i]);
        }
    }
    sync_block();
    return value;
}

// Stores the first `count` of eight values, from element `at` of the chunk on, which begins at element `start`.
template <bool KNOWN_FINITE>
DEVICE void store_codes(const QuantizePlan& plan, const Scaler& scaler, u64 start, u32 at, i32 count,
                        Floats<8> values) {
    u32 type = chosen(CODE_TYPE, plan.code_type);
    u32 stored = chosen(STORED_TYPE, plan.stored_type);
    u32 words[2] = {};
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        if (type > BF16) {
            values[i] = scaler.apply(values[i], KNOWN_FINITE);
        }
        if (type > BF16 && stored <= BF16) {
            values[i] = from_code(type, to_code(type, values[i])) * (scaler.factor == 0 ? 0 : 1 / scaler.factor);
        }
        if (chosen(STOCHASTIC, plan.seed != nullptr)) {
            values[i] = round_stochastically(type, values[i], mix_bits(*plan.seed, start + at + i));
        }
    }
    if (stored <= BF16) {
        return store_vector(plan.codes + (start + at) * size_of(stored), stored, ALIGNED, count, values);
    }
    u32 bits = stored >= E2M1 ? 4 : 8;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        u32 pair = to_code_pair(type, values[2 * i], values[2 * i + 1]);
        if (bits == 4) {
            words[0] |= ((pair | pair >> 4) & 255) << 8 * i;
        } else {
            words[i / 2] |= pair << i % 2 * 16;
        }
    }
    u8* bytes = plan.codes + start / (8 / bits) + at / (8 / bits);
    if (!ALIGNED && (count < 8 || (u64)bytes % bits)) {
#pragma unroll
        for (i32 i = 0; i < 8; ++i) {
            if (i < min(count, 8) / (i32)(8 / bits)) {
                bytes[i] = (u8)(words[i / 4] >> i % 4 * 8);
            }
        }
    } else if (count > 0 && bits == 4) {
        *(u32*)bytes = words[0];
    } else if (count > 0) {
        *(TwoWords*)bytes = {words[0], words[1]};
    }
}

// Quantizes the chunk `item`, if there is one. The whole block calls this.
DEVICE void quantize_chunk(const QuantizeParams& p, u64 item, u32 log2_lanes, float (&warp_maxima)[THREADS / 32]) {
    const QuantizePlan& plan = p.plan;
    const InputRows& rows = p.input.rows;
    u32 rule = chosen(RULE, plan.rule);
    u32 pass = ONE_SHOT ? Pass::Single : plan.pass;
    u32 first = (thread_id() & (p.lanes_per_chunk - 1)) * 8;
    u32 stride = 8 * p.lanes_per_chunk;
    u64 row = !ONE_SHOT                  ? div_u64(item, plan.chunks_per_row)
              : plan.chunks_per_row == 1 ? item
                                         : (u32)item / (u32)plan.chunks_per_row;
    u32 chunk_in_row = (u32)(item - row * plan.chunks_per_row);
    u32 column = chunk_in_row * (u32)plan.chunk_length;
    u32 length = row < rows.count ? min((u32)plan.chunk_length, (u32)rows.width - column) : 0;
    u32 rounds = ONE_SHOT ? 1 : (length + VECTORS * stride - 1) / (8 * VECTORS) >> log2_lanes;
    Chunk chunk(p.input, row, column, length);
    if (chunk.prologue == Prologue::RmsNorm) {
        chunk.normalize(p.lanes_per_chunk, (u32)plan.block_columns, rows.epsilon);
    }

    // The first round is read last, and stays in the registers.
    LaneVectors<VECTORS> vectors;
    float low = as_float(0x7F800000);
    float high = -low;
    bool finds_range = rule != ScaleRule::Given && pass != Pass::UseAmax;
    for (u32 round = finds_range ? rounds : min(rounds, 1u); round-- > 0;) {
        u32 at = first + round * VECTORS * stride;
        vectors.load(chunk, at, stride);
        if (rule != ScaleRule::Int4Zeros) {
            high = fmax(high, vectors.find_amax(chunk));
        }
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            Floats<8> vector = vectors.get(chunk, v);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                if (rule == ScaleRule::Int4Zeros && at + v * stride + i < length) {
                    high = fmax(high, vector[i]);
                    low = -fmax(-low, -vector[i]);
                }
            }
        }
    }
    if (finds_range) {
        high = max_over_lanes(p.lanes_per_chunk, high, warp_maxima);
    }
    low = rule == ScaleRule::Int4Zeros ? -max_over_lanes(p.lanes_per_chunk, -low, warp_maxima) : 0;
    if (length == 0) {
        return;
    }

    u64 block_row = ONE_SHOT ? row : div_u64(row, plan.block_rows);
    u64 block_column = ONE_SHOT ? chunk_in_row : div_u64(column, plan.block_columns);
    u32* amax = plan.amax + block_row * plan.blocks_per_row + block_column;
    if (pass == Pass::FindAmax) {
        if (first == 0 && high > as_float(*(volatile u32*)amax)) {
            atomic_max(amax, as_bits(high));
        }
        return;
    }
    if (pass == Pass::UseAmax) {
        high = as_float(*amax);
    }
    float given = plan.given ? *plan.given : 1;
    u64 scale_row = block_row;
    if (rule == ScaleRule::Nvfp4 && p.stack.groups) {
        u64 group = p.stack.group_of(p.input.checks, row);
        given = p.stack.global_scale(plan.given, group);
        scale_row = plan.scale_layout == ScaleLayout::Swizzled ? p.stack.scale_row(p.input.checks, group, row) : row;
    }
    Scaler scaler(rule, chosen(CODE_TYPE, plan.code_type), low, high, read_upper_bound(plan), given, plan.factor,
                  plan.carry);
    for (u32 round = 0; round < rounds && plan.codes; ++round) {
        u32 at = first + round * VECTORS * stride;
        u64 start = row * rows.width + column;
        if (round > 0) {
            vectors.load(chunk, at, stride);
        }
        if (ONE_SHOT && scaler.stays_finite) {
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                store_codes<true>(plan, scaler, start, at + v * stride, (i32)(length - at - v * stride),
                                  vectors.get(chunk, v));
            }
        } else {
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                store_codes<false>(plan, scaler, start, at + v * stride, (i32)(length - at - v * stride),
                                   vectors.get(chunk, v));
            }
        }
    }
    if (first == 0 && plan.scales &&
        (ONE_SHOT || (row == block_row * plan.block_rows && column == block_column * plan.block_columns))) {
        u64 at = scale_index(p, scale_row, block_column);
        if (plan.scale_type <= BF16) {
            store_float(plan.scales, plan.scale_type, at, scaler.scale);
        } else {
            plan.scales[at] = (u8)(plan.scale_type == E8M0 ? as_bits(scaler.scale) >> 23 : to_code(E4M3, scaler.scale));
        }
        if (rule == ScaleRule::Int4Zeros) {
            plan.zeros[at] = scaler.zero;
        }
    }
}

KERNEL(quantize_chunks, HAS_GATE ? 2 : PROLOGUE == Prologue::None && ONE_SHOT ? 4 : 3) {
    SHARED float warp_maxima[THREADS / 32];
    u32 log2_lanes = popc(p.lanes_per_chunk - 1);
    u32 chunks_per_block = THREADS >> log2_lanes;
    if (ONE_SHOT) {
        quantize_chunk(p, block_id() * chunks_per_block + (thread_id() >> log2_lanes), log2_lanes, warp_maxima);
    }
    for (u64 start = (u64)block_id() * chunks_per_block;
         !ONE_SHOT && start < p.input.rows.count * p.plan.chunks_per_row;
         start += (u64)block_count() * chunks_per_block) {
        quantize_chunk(p, start + (thread_id() >> log2_lanes), log2_lanes, warp_maxima);
    }
}
