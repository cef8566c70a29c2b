// Quantizes tokens with a scale for each sequence and head. Memory limits the second kernel, and the first is tiny.
#include "store.cuh"

constexpr u32 THREADS = 256;
constexpr float HEADROOM = 64, REACH = 12000;

struct PerHead {
    Store store;
    Places places;
    const u8* from;
    const float* largest;
    u8* codes;
    float* scales;
    u32 query_heads, heads, width, type, stores;
};

DEVICE float scale_for(float largest) { return maximum((largest < REACH ? largest : REACH) / FP8_MAX, MIN_SCALE); }

// A thread for each token and head of keys. All tokens of a sequence write the same scales.
KERNEL(find_scales, THREADS, 1, PerHead) {
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * p.heads; at += grid_size(THREADS)) {
        Place place = p.places.find(at / p.heads, p.stores, p.store.layout);
        if (!place.is_live) continue;
        const float* largest = p.largest + wide_product(place.sequence, p.query_heads + 2 * p.heads);
        u32 head = at % p.heads;
        float most = 0;
        for (u32 query = 0; query < p.query_heads; ++query) most = maximum(most, largest[query]);
        p.scales[wide_product(place.sequence, p.heads) + head] = scale_for(most);
        for (u32 part = 0; part < 2 && p.stores && !place.has_scales; ++part)
            *p.store.head_scale(part, place.sequence, head) = scale_for(HEADROOM * largest[p.query_heads + part * p.heads + head]);
    }
}

// A thread for every eight elements.
KERNEL(encode_heads, THREADS, 1, PerHead) {
    u32 columns = p.query_heads + 2 * p.heads, lanes = p.width / 8;
    for (u64 at = grid_thread(THREADS); at < p.places.positions.len * columns * lanes; at += grid_size(THREADS)) {
        u64 row = divided(at, lanes), token = divided(row, columns);
        u32 column = (u32)(row - token * columns), element = 8 * (u32)(at - row * lanes);
        Place place = p.places.find(token, p.stores, p.store.layout);
        if (column >= p.query_heads && (!p.stores || !place.is_live || place.has_scales)) continue;
        Floats<8> values = load_floats<8>(p.from + 8 * at * size_of(p.type), p.type, false, place.is_live ? 8 : 0);
        if (column < p.query_heads) {
            float scale = place.is_live ? p.scales[wide_product(place.sequence, p.heads)] : 1;
            store_fp8(p.codes + (token * p.query_heads + column) * p.width + element, values, scale, 0);
            continue;
        }
        u32 part = column - p.query_heads >= p.heads, head = column - p.query_heads - part * p.heads;
        store_fp8(p.store.row(part, place, head) + element, values, *p.store.head_scale(part, place.sequence, head), 0);
    }
}
