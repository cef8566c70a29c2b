// Rotates and stores new tokens. A launch limits decoding, and memory a long prefill.
//
// A group of lanes takes some heads of one token, eight elements to a lane, so that those heads share their sines.
// An angle is a 64-bit fraction of a turn, whose product with the position wraps round exactly. So `float` is
// enough for the rest, at any position.
#include "store.cuh"

constexpr u32 THREADS = 128;

// The queries, the keys or the values.
struct Part {
    const u8* from;
    u8* to;
    u64 strides[2];
};

struct Append {
    Store store;
    Places places;
    Part parts[3];
    u32* largest;
    u64 turns[MAX_WIDTH / 2];
    float decays[MAX_WIDTH / 2];
    double offset;
    u32 query_heads;
    u32 heads;
    u32 share;
    u32 lanes;
    u32 type;
    u32 rotates;
    u32 normalizes;
};

struct Turn {
    float cosine;
    float sine;
    float exponent;
};

// By Taylor's series around the nearest quarter turn.
DEVICE Turn find_turn(const Append& p, u32 pair, u64 position) {
    u32 phase = (u32)(p.turns[pair] * position >> 32);
    u32 quarter = (phase + (1 << 29)) >> 30;
    float x = (float)(i32)(phase - (quarter << 30)) * (6.283185307f * 0x1p-32f);
    float square = x * x;
    float sine = 1;
    float cosine = 1;
#pragma unroll
    for (u32 n = 8; n > 0; n -= 2) {
        sine = fma(sine * square, -1.0f / (n * (n + 1)), 1);
        cosine = fma(cosine * square, -1.0f / (n * (n - 1)), 1);
    }
    float sign = quarter & 2 ? -1 : 1;
    float exponent = p.decays[pair] * (float)((double)position - p.offset);
    return quarter & 1 ? Turn{-sign * x * sine, sign * cosine, exponent}
                       : Turn{sign * cosine, sign * x * sine, exponent};
}

DEVICE void rotate(const Turn (&turns)[4], bool is_key, Floats<8>& values) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        float x = values[2 * i];
        float y = values[2 * i + 1];
        float decay = exp2(is_key ? -turns[i].exponent : turns[i].exponent);
        values[2 * i] = fma(x, turns[i].cosine, -y * turns[i].sine) * decay;
        values[2 * i + 1] = fma(y, turns[i].cosine, x * turns[i].sine) * decay;
    }
}

DEVICE void normalize(const Group& group, u32 width, Floats<8>& values) {
    float squares = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        squares = fma(values[i], values[i], squares);
    }
    float mean = group.sum(squares) / width;
    float factor = mean == 0 ? 1 : 1 / fast_sqrt(mean);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        values[i] *= factor;
    }
}

// Most calls find the float at `at` large enough, and only read it.
DEVICE void raise_to_largest(const Group& group, const Floats<8>& values, u32* at) {
    float most = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        most = fmax(most, fmax(values[i], -values[i]));
    }
    most = largest_of_run(group, group.lanes, group.lanes, most) + 0.0f;
    if (group.rank() > 0) {
        return;
    }
    for (u32 seen = *(volatile u32*)at; !(as_float(seen) >= most);) {
        u32 found = atomic_compare_exchange(at, seen, as_bits(most));
        seen = found == seen ? as_bits(most) : found;
    }
}

UNTYPED_KERNEL(append_tokens, THREADS, 1, Append) {
    const Layout& layout = p.store.layout;
    Group group = Group::apart(p.lanes);
    u32 column = 8 * group.rank();
    u32 shares = (p.heads + p.share - 1) / p.share;
    u32 size = size_of(p.type);
    i32 count = (i32)layout.width - (i32)column;
    for (u64 item = div_u64(grid_thread(THREADS), p.lanes); item < p.places.positions.len * shares;
         item += block_count() * (THREADS / p.lanes)) {
        u64 token = div_u64(item, shares);
        Place place = p.places.find(token, p.heads > p.query_heads, layout);
        Turn turns[4] = {};
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (p.rotates) {
                turns[i] = find_turn(p, column / 2 + i, place.position);
            }
        }

        u32 first = (u32)(item - token * shares) * p.share;
        for (u32 among_all = first; among_all < min(first + p.share, p.heads); ++among_all) {
            u32 part = (among_all >= p.query_heads) + (among_all >= p.query_heads + layout.heads);
            u32 head = part == 0 ? among_all : among_all - p.query_heads - (part - 1) * layout.heads;
            const Part& own = p.parts[part];
            Floats<8> values = load_floats<8>(
                own.from + (token * own.strides[0] + head * own.strides[1] + column) * size, p.type, false, count);
            if (place.is_live && part < 2 && p.rotates && count > 0) {
                rotate(turns, part == 1, values);
            }
            if (place.is_live && part < 2 && p.normalizes) {
                normalize(group, layout.width, values);
            }
            u64 row = token * (part == 0 ? p.query_heads : layout.heads) + head;
            if (own.to) {
                store_vector<8>(own.to + (row * layout.width + column) * size, p.type, true, count, values);
            }
            if (!place.is_live) {
                continue;
            }
            bool is_stored = part > 0 && (place.has_scales || layout.format != CACHE_FP8_PER_HEAD);
            if (is_stored) {
                p.store.write(group, part - 1, place, head, values);
            } else if (p.largest) {
                raise_to_largest(group, values,
                                 p.largest + mul_wide(place.sequence, p.query_heads + 2 * layout.heads) + among_all);
            }
        }
    }
}
