// Rotates and stores new tokens. Launch latency limits it in decoding, and memory bandwidth in a long prefill.
//
// A group of lanes takes some heads of one token, a vector of 8 elements to a lane, so that those heads share their
// sines and cosines. A frequency is a 64-bit fraction of a turn, whose product with the position wraps round exactly.
// So `float` is enough for the rest, at any position.
#include "writer.cuh"

STRUCT(Operand);
STRUCT(AppendParams);

struct PairRotation {
    float cos;
    float sin;
    // log2 of a query's xPos decay.
    float exponent;
};

// By a Taylor series around the nearest quarter turn.
DEVICE PairRotation pair_rotation(const AppendParams& p, u32 pair, u64 position) {
    u32 phase = (u32)(p.frequencies[pair] * position >> 32);
    u32 quarter = (phase + (1 << 29)) >> 30;
    float x = (float)(i32)(phase - (quarter << 30)) * (6.283185307f * 0x1p-32f);
    float square = x * x;
    float sin = 1;
    float cos = 1;
#pragma unroll
    for (u32 n = 8; n > 0; n -= 2) {
        sin = fma(sin * square, -1.0f / (n * (n + 1)), 1);
        cos = fma(cos * square, -1.0f / (n * (n - 1)), 1);
    }
    float sign = quarter & 2 ? -1 : 1;
    float exponent = p.decays[pair] * (float)((double)position - p.offset);
    return quarter & 1 ? PairRotation{-sign * x * sin, sign * cos, exponent}
                       : PairRotation{sign * cos, sign * x * sin, exponent};
}

DEVICE void rotate(const PairRotation (&rotations)[4], bool is_key, Floats<8>& values) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        float x = values[2 * i];
        float y = values[2 * i + 1];
        float decay = exp2(is_key ? -rotations[i].exponent : rotations[i].exponent);
        values[2 * i] = fma(x, rotations[i].cos, -y * rotations[i].sin) * decay;
        values[2 * i + 1] = fma(y, rotations[i].cos, x * rotations[i].sin) * decay;
    }
}

DEVICE void rms_normalize(const Group& group, u32 head_dim, Floats<8>& values) {
    float squares = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        squares = fma(values[i], values[i], squares);
    }
    float mean = group.sum(squares) / head_dim;
    float factor = mean == 0 ? 1 : 1 / fast_sqrt(mean);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        values[i] *= factor;
    }
}

// An atomic maximum of floats. Most calls find the one at `at` large enough, and only read it.
DEVICE void update_amax(const Group& group, const Floats<8>& values, u32* at) {
    float amax = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        amax = fmax(amax, fmax(values[i], -values[i]));
    }
    // Adding zero turns -0 into +0.
    amax = segmented_max(group, group.lanes, group.lanes, amax) + 0.0f;
    if (group.rank() > 0) {
        return;
    }
    u32 seen = *(volatile u32*)at;
    while (!(as_float(seen) >= amax)) {
        u32 found = atomic_compare_exchange(at, seen, as_bits(amax));
        seen = found == seen ? as_bits(amax) : found;
    }
}

KERNEL(append_tokens, 1) {
    const DeviceLayout& layout = p.writer.layout;
    Group group = Group::apart(p.group_lanes);
    u32 column = 8 * group.rank();
    u32 groups_per_token = (p.heads + p.heads_per_group - 1) / p.heads_per_group;
    u32 element_bytes = size_of(p.dtype);
    i32 count = (i32)layout.head_dim - (i32)column;
    for (u64 item = div_u64(grid_thread(THREADS), p.group_lanes); item < p.places.positions.len * groups_per_token;
         item += block_count() * (THREADS / p.group_lanes)) {
        u64 index = div_u64(item, groups_per_token);
        Token token = p.places.find(index, p.heads > p.query_heads, layout);
        PairRotation rotations[4] = {};
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (p.rotates) {
                rotations[i] = pair_rotation(p, column / 2 + i, token.position);
            }
        }

        // A token's heads are numbered through its queries, keys and values.
        u32 first = (u32)(item - index * groups_per_token) * p.heads_per_group;
        for (u32 qkv_head = first; qkv_head < min(first + p.heads_per_group, p.heads); ++qkv_head) {
            u32 qkv = (qkv_head >= p.query_heads) + (qkv_head >= p.query_heads + layout.kv_heads);
            u32 head = qkv == Q ? qkv_head : qkv_head - p.query_heads - (qkv - K) * layout.kv_heads;
            const Operand& operand = p.qkv[qkv];
            u64 element = index * operand.token_stride + head * operand.head_stride + column;
            Floats<8> values = load_floats<8>(operand.from + element * element_bytes, p.dtype, false, count);
            if (token.is_live && qkv <= K && p.rotates && count > 0) {
                rotate(rotations, qkv == K, values);
            }
            if (token.is_live && qkv <= K && p.normalizes) {
                rms_normalize(group, layout.head_dim, values);
            }
            u64 row = index * (qkv == Q ? p.query_heads : layout.kv_heads) + head;
            if (operand.to) {
                u8* to = operand.to + (row * layout.head_dim + column) * element_bytes;
                store_vector<8>(to, p.dtype, true, count, values);
            }
            if (!token.is_live) {
                continue;
            }
            bool is_stored = qkv > Q && (token.has_scales || layout.format != FormatKind::Fp8PerHead);
            if (is_stored) {
                p.writer.write(group, qkv - K, token, head, values);
            } else if (p.amax) {
                u32* amax = p.amax + mul_wide(token.sequence, p.query_heads + 2 * layout.kv_heads) + qkv_head;
                update_amax(group, values, amax);
            }
        }
    }
}
