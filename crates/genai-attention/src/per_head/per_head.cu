// Quantizes tokens with a scale for each sequence and head. Memory limits the second kernel, and the first is tiny.
#include "store.cuh"

constexpr u32 THREADS = 256;
constexpr float HEADROOM = 64;
constexpr float REACH = 12000;

struct PerHead {
    Store store;
    Places places;
    const u8* from;
    const float* largest;
    u8* codes;
    float* scales;
    u32 query_heads;
    u32 heads;
    u32 width;
    u32 type;
    u32 stores;
};

DEVICE float scale_for(float largest) { return fmax((largest < REACH ? largest : REACH) / FP8_MAX, MIN_SCALE); }

// A thread for each token and head of keys. All tokens of a sequence write the same scales.
UNTYPED_KERNEL(find_scales, THREADS, 1, PerHead) {
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * p.heads; at += grid_size(THREADS)) {
        Place place = p.places.find(at / p.heads, p.stores, p.store.layout);
        if (!place.is_live) {
            continue;
        }
        const float* largest = p.largest + mul_wide(place.sequence, p.query_heads + 2 * p.heads);
        u32 head = at % p.heads;
        float most = 0;
        for (u32 query = 0; query < p.query_heads; ++query) {
            most = fmax(most, largest[query]);
        }
        p.scales[mul_wide(place.sequence, p.heads) + head] = scale_for(most);
        for (u32 part = 0; part < 2 && p.stores && !place.has_scales; ++part) {
            *p.store.head_scale(part, place.sequence, head) =
                scale_for(HEADROOM * largest[p.query_heads + part * p.heads + head]);
        }
    }
}

// A thread for every eight elements.
UNTYPED_KERNEL(encode_heads, THREADS, 1, PerHead) {
    u32 columns = p.query_heads + 2 * p.heads;
    u32 lanes = p.width / 8;
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * columns * lanes; at += grid_size(THREADS)) {
        u64 row = div_u64(at, lanes);
        u64 token = div_u64(row, columns);
        u32 column = (u32)(row - token * columns);
        u32 element = 8 * (u32)(at - row * lanes);
        Place place = p.places.find(token, p.stores, p.store.layout);
        if (column >= p.query_heads && (!p.stores || !place.is_live || place.has_scales)) {
            continue;
        }
        Floats<8> values = load_floats<8>(p.from + 8 * at * size_of(p.type), p.type, false, place.is_live ? 8 : 0);
        if (column < p.query_heads) {
            float scale = place.is_live ? p.scales[mul_wide(place.sequence, p.heads)] : 1;
            store_fp8(p.codes + (token * p.query_heads + column) * p.width + element, values, scale, 0);
            continue;
        }
        u32 part = column - p.query_heads >= p.heads;
        u32 head = column - p.query_heads - part * p.heads;
        store_fp8(p.store.row(part, place, head) + element, values, *p.store.head_scale(part, place.sequence, head), 0);
    }
}
