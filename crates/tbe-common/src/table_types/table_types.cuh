// How the rows of a training table hold their values: `mod.rs` has the layouts. This adds the two types of a byte to
// `vectors.cuh`, and folds away where the type is a constant among the others.
#pragma once
#include "random.cuh"
#include "vectors.cuh"

using DType::F8E4M3;
using DType::U8;

DEVICE bool is_byte(u32 type) { return type > BF16; }
DEVICE u32 element_size(u32 type) { return is_byte(type) ? 1 : size_of(type); }
DEVICE u32 parameter_bytes(u32 type) { return type == U8 ? PARAMETER_BYTES : 0; }

// The bytes of some rows, which have this many values in all.
template <class Count> DEVICE Count bytes_of_rows(u32 type, Count rows, Count values) {
    return values * element_size(type) + rows * parameter_bytes(type);
}

// As `load_vector`, for 4, 8 or 16 bytes.
template <u32 N> DEVICE Raw<N> load_bytes(const u8* from, bool aligned, i32 count) {
    Raw<N> raw = {};
    if (!aligned && (count < (i32)N || (u64)from % N)) {
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            if ((i32)i < count) {
                raw.words[i / 4] |= (u32)from[i] << i % 4 * 8;
            }
        }
    } else if (count > 0 && N == 4) {
        raw.words[0] = *(const u32*)from;
    } else if (count > 0 && N == 8) {
        TwoWords two = *(const TwoWords*)from;
        raw.words[0] = two.a;
        raw.words[1] = two.b;
    } else if (count > 0) {
        FourWords four = *(const FourWords*)from;
        raw.words[0] = four.a;
        raw.words[1] = four.b;
        raw.words[2] = four.c;
        raw.words[3] = four.d;
    }
    return raw;
}

// Stores the first `count` bytes of a word, or all four.
DEVICE void store_bytes(u8* to, bool aligned, i32 count, u32 word) {
    if (aligned ? count > 0 : count >= 4 && (u64)to % 4 == 0) {
        *(u32*)to = word;
        return;
    }
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        if (!aligned && (i32)i < count) {
            to[i] = (u8)(word >> 8 * i);
        }
    }
}

// As `load_vector`, for the elements of a row. Only bytes come 16 at a time.
template <u32 N> DEVICE Raw<N> load_elements(const u8* from, u32 type, bool aligned, i32 count) {
    if constexpr (N == 16) {
        return load_bytes<N>(from, aligned, count);
    } else {
        return is_byte(type) ? load_bytes<N>(from, aligned, count) : load_vector<N>(from, type, aligned, count);
    }
}

// Byte `i` of a word, as E4M3. Two neighbours share their conversion to F16.
DEVICE float from_e4m3(u32 codes, u32 i) {
    u32 pair;
#ifdef FP8_CONVERSIONS
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(codes >> i / 2 * 16)));
    return from_f16((u16)(pair >> i % 2 * 16));
#else
    // Shifted right by one, a magnitude is the F16 of 1/256 its value. Only that of NaN carries into the next bit.
    pair = i % 2 ? codes : codes << 8;
    u32 magnitudes = pair >> 1 & 0x3F803F80;
    pair = (pair & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    return from_f16((u16)(pair >> i / 2 * 16)) * 256;
#endif
}

// The bits of a float's mantissa that E4M3 lacks. Rounding noise has as many.
constexpr u32 DROPPED_BITS = 20;

// Two values rounded to nearest, the first in the low byte. What is too large saturates.
DEVICE u32 to_e4m3_pair(float low, float high) {
#ifdef FP8_CONVERSIONS
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto code_of = [](float value) {
        u32 magnitude = min(as_bits(value) & 0x7FFFFFFF, as_bits(448.0f));
        u32 binade = max(magnitude & 0x7F800000, as_bits(0x1p-6f));
        // Adding a number whose ULP is the step leaves the count of steps in the low bits.
        u32 magic = binade + (DROPPED_BITS << 23);
        u32 steps = as_bits(as_float(magnitude) + as_float(magic)) - magic;
        u32 code = ((binade - as_bits(0x1p-6f)) >> DROPPED_BITS) + steps;
        return value != value ? 0x7F : code | (as_bits(value) >> 24 & 0x80);
    };
    return code_of(low) | code_of(high) << 8;
#endif
}

// Uniform below 2^DROPPED_BITS.
DEVICE u32 byte_noise(u32 key, u32 column) {
    u32 bits = key + column * 0x9E3779B9u;
    return (bits ^ bits >> 15) * 0x85EBCA6Bu >> (32 - DROPPED_BITS);
}

// One of the value's two neighbours in E4M3, with the value as its expectation.
DEVICE float round_to_e4m3(float value, u32 noise) {
    // After this scaling a float is subnormal just where E4M3 is, so its bits count steps throughout.
    u32 bits = (as_bits(value * 0x1p-120f) + noise) >> DROPPED_BITS << DROPPED_BITS;
    return value != value ? value : as_float(bits) * 0x1p120f;
}

// The parameters of a row of U8.
struct Affine {
    float scale;
    float bias;

    // `at` is where the row's codes end. Other types have none, and neither has a row that does not exist.
    DEVICE static Affine load(const u8* at, u32 type, bool aligned, bool exists) {
        if (type != U8) {
            return {};
        }
        i32 count = exists ? 4 : 0;
        return {as_float(load_bytes<4>(at, aligned, count).words[0]),
                as_float(load_bytes<4>(at + 4, aligned, count).words[0])};
    }

    // The whole group calls this, once each lane has read the row's old parameters.
    DEVICE void store(u8* at, bool aligned, bool exists, Group group) const {
        group.sync();
        if (exists && group.rank() == 0) {
            store_bytes(at, aligned, 4, as_bits(scale));
            store_bytes(at + 4, aligned, 4, as_bits(bias));
        }
    }
};

// The least and the greatest of a lane's values that are not NaN.
struct ValueRange {
    float low;
    float high;

    DEVICE static ValueRange empty() { return {as_float(0x7F800000), as_float(0xFF800000)}; }

    // Takes in the first `count` values.
    DEVICE void add(const Floats<4>& values, i32 count) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if ((i32)i < count) {
                low = -fmax(-low, -values[i]);
                high = fmax(high, values[i]);
            }
        }
    }

    // The parameters for the values of all lanes. The whole group calls this.
    DEVICE Affine join(Group group) {
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2) {
            if (distance >= group.lanes) {
                break;
            }
            low = -fmax(-low, -as_float(shfl_xor(group.among, as_bits(low), distance)));
            high = fmax(high, as_float(shfl_xor(group.among, as_bits(high), distance)));
        }
        return {(high - low) / 255, low};
    }
};

// The value of element `i`.
template <u32 N> DEVICE float value_of(const Raw<N>& raw, u32 type, Affine affine, u32 i) {
    if (N == 16 || type == F8E4M3) {
        return from_e4m3(raw.words[i / 4], i % 4);
    }
    if (type == U8) {
        // A code in the last bits of 2^23 spares a conversion, which is slow.
        float code = as_float(0x4B000000 | (raw.words[i / 4] >> i % 4 * 8 & 255)) - 0x1p23f;
        return fma(code, affine.scale, affine.bias);
    }
    return raw.get(type, i);
}

// As `load_floats`. Beyond `count`, the values are those of a zero code.
DEVICE Floats<4> load_values(const u8* from, u32 type, Affine affine, bool aligned, i32 count) {
    Raw<4> raw = load_elements<4>(from, type, aligned, count);
    Floats<4> values;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        values[i] = value_of(raw, type, affine, i);
    }
    return values;
}

// How the values of a row are rounded: to nearest, or at random by noise that depends on a key and the column.
struct Rounding {
    bool is_stochastic;
    u32 key;
};

// The codes of a row of U8 with these parameters, from `column` on.
DEVICE u32 to_int8(const Floats<4>& values, Affine affine, Rounding rounding, u32 column) {
    float inverse = affine.scale >= 0x1p-126f ? 1 / affine.scale : 0;
    u32 codes = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        float steps = (values[i] - affine.bias) * inverse;
        if (rounding.is_stochastic) {
            float from_one = as_float(0x3F800004 | byte_noise(rounding.key, column + i) << (23 - DROPPED_BITS));
            steps += from_one - 1.5f;
        }
        // The sum has the nearest integer in its last bits.
        codes |= (as_bits(min(fmax(steps, 0.0f), 255.0f) + 0x1p23f) & 255) << 8 * i;
    }
    return codes;
}

// As `store_vector`, for the values of a row from `column` on. `affine` has the new parameters of a row of U8.
DEVICE void store_values(u8* row, u32 column, u32 type, Affine affine, Rounding rounding, bool aligned, i32 count,
                         Floats<4> values) {
    if (type != F32 && type != U8 && rounding.is_stochastic) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            values[i] = type == F8E4M3 ? round_to_e4m3(values[i], byte_noise(rounding.key, column + i))
                                       : round_stochastically(values[i], type, rounding.key, column + i);
        }
    }
    u8* to = row + column * element_size(type);
    if (type == F8E4M3) {
        store_bytes(to, aligned, count, to_e4m3_pair(values[0], values[1]) | to_e4m3_pair(values[2], values[3]) << 16);
    } else if (type == U8) {
        store_bytes(to, aligned, count, to_int8(values, affine, rounding, column));
    } else {
        store_vector(to, type, aligned, count, values);
    }
}

// Takes the new values of a row: first to find their range, if the row is of U8, and then to store them.
struct RowWriter {
    u8* row;
    u32 type;
    Rounding rounding;
    bool finds_range;
    ValueRange range;
    Affine affine;

    // The columns from `column` up to `end`, or four of them.
    DEVICE void put(u32 column, u32 end, const Floats<4>& values) {
        if (finds_range) {
            range.add(values, (i32)(end - column));
        } else {
            store_values(row, column, type, affine, rounding, false, (i32)(end - column), values);
        }
    }
};

// A row that a group of lanes works on in memory, at any alignment.
struct WholeRow {
    u8* data;
    u32 type;
    u32 dim;
    Affine affine;

    DEVICE static WholeRow at(u8* data, u32 type, u32 dim) {
        return {data, type, dim, Affine::load(data + dim, type, false, true)};
    }

    // The columns from `column` up to `end`, or four of them.
    DEVICE Floats<4> load(u32 column, u32 end) const {
        return load_values(data + column * element_size(type), type, affine, false, (i32)(end - column));
    }

    // `produce(writer)` puts this lane's vectors, each after its last read of them. It must give all of a row of U8,
    // and is called twice for one. The whole group calls this.
    template <class Produce> DEVICE void rewrite(Group group, Rounding rounding, Produce produce) const {
        RowWriter writer = {data, type, rounding, true, ValueRange::empty(), {}};
        if (type == U8) {
            produce(writer);
            writer.affine = writer.range.join(group);
        }
        writer.finds_range = false;
        produce(writer);
        if (type == U8) {
            writer.affine.store(data + dim, false, true, group);
        }
    }

    // Gives all of the row the nearest values to those of `vector_at(column)`. The whole group calls this.
    template <class VectorAt> DEVICE void fill(Group group, VectorAt vector_at) const {
        rewrite(group, {}, [&](RowWriter& writer) {
            for (u32 column = 4 * group.rank(); column < dim; column += 4 * group.lanes) {
                writer.put(column, dim, vector_at(column));
            }
        });
    }
};
