// Quantizes tokens to FP8 with a scale for each sequence and head, in two grid-stride kernels. The first writes the
// scales, and launch latency limits it. The second quantizes, and memory bandwidth limits it.
#include "writer.cuh"

STRUCT(PerHeadParams);

DEVICE float scale_for(float amax) { return fmax((amax < MAX_AMAX ? amax : MAX_AMAX) / FP8_MAX, MIN_SCALE); }

// A thread for each token and KV head. All tokens of a sequence write the same scales.
KERNEL(find_scales, 1) {
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * p.kv_heads; at += grid_size(THREADS)) {
        Token token = p.places.find(at / p.kv_heads, p.stores, p.writer.layout);
        if (!token.is_live) {
            continue;
        }
        const float* amax = p.amax + mul_wide(token.sequence, p.query_heads + 2 * p.kv_heads);
        u32 head = at % p.kv_heads;
        float query_amax = 0;
        for (u32 query = 0; query < p.query_heads; ++query) {
            query_amax = fmax(query_amax, amax[query]);
        }
        p.query_scales[mul_wide(token.sequence, p.kv_heads) + head] = scale_for(query_amax);
        for (u32 kv = 0; kv < 2 && p.stores && !token.has_scales; ++kv) {
            *p.writer.head_scale(kv, token.sequence, head) =
                scale_for(HEADROOM * amax[p.query_heads + kv * p.kv_heads + head]);
        }
    }
}

// A thread for every vector of 8 elements.
KERNEL(encode_heads, 1) {
    u32 qkv_heads = p.query_heads + 2 * p.kv_heads;
    u32 vectors_per_head = p.head_dim / 8;
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * qkv_heads * vectors_per_head;
         at += grid_size(THREADS)) {
        u64 row = div_u64(at, vectors_per_head);
        u64 index = div_u64(row, qkv_heads);
        u32 qkv_head = (u32)(row - index * qkv_heads);
        u32 element = 8 * (u32)(at - row * vectors_per_head);
        Token token = p.places.find(index, p.stores, p.writer.layout);
        if (qkv_head >= p.query_heads && (!p.stores || !token.is_live || token.has_scales)) {
            continue;
        }
        Floats<8> values = load_floats<8>(p.qkv + 8 * at * size_of(p.dtype), p.dtype, false, token.is_live ? 8 : 0);
        if (qkv_head < p.query_heads) {
            float scale = token.is_live ? p.query_scales[mul_wide(token.sequence, p.kv_heads)] : 1;
            store_fp8(p.query_codes + (index * p.query_heads + qkv_head) * p.head_dim + element, values, scale, 0);
            continue;
        }
        u32 kv = qkv_head - p.query_heads >= p.kv_heads;
        u32 head = qkv_head - p.query_heads - kv * p.kv_heads;
        store_fp8(p.writer.row(kv, token, head) + element, values, *p.writer.head_scale(kv, token.sequence, head), 0);
    }
}
