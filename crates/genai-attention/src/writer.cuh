// Writing a cache's rows in its format, eight elements to a lane. `writer.rs` is the CPU's side.
#pragma once
#include "genai-quantize/formats.cuh"
#include "places.cuh"

// A tensor of bytes can start anywhere.
DEVICE void store_word(u8* to, u32 word) {
    if ((u64)to % 4 == 0) {
        *(u32*)to = word;
    } else {
        for (u32 i = 0; i < 4; ++i) {
            to[i] = (u8)(word >> 8 * i);
        }
    }
}

// Writes the E4M3 codes of `(value - shift) / scale`.
DEVICE void store_fp8(u8* to, const Floats<8>& values, float scale, float shift) {
    float inverse = 1 / scale;
    float term = -shift * inverse;
    auto pair = [&](u32 i) {
        return to_code_pair(E4M3, fma(values[i], inverse, term), fma(values[i + 1], inverse, term));
    };
    store_word(to, pair(0) | pair(2) << 16);
    store_word(to + 4, pair(4) | pair(6) << 16);
}

DEVICE void store_int4(u8* to, const Floats<8>& values, float scale, float shift) {
    double inverse = 15 / ((double)scale * 15 + 1e-8);
    u32 word = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        // Adding and subtracting 2^23 rounds to the nearest integer.
        float code = (float)((values[i] - shift) * inverse) + 0x1p23f - 0x1p23f;
        word |= (code > 0 ? (u32)min(code, 15.0f) : 0) << 4 * i;
    }
    store_word(to, word);
}

// The maximum of `value` over each segment of `lanes` lanes, which need not be a power of two. The whole group calls
// this. Lanes from `used` on take no part.
DEVICE float segmented_max(const Group& group, u32 lanes, u32 used, float value) {
    u32 own = group.rank() % lanes;
    for (u32 distance = 1; distance < lanes; distance *= 2) {
        u32 other = own + distance < lanes ? lane_id() + distance : lane_id() + distance - lanes;
        value = fmax(value, as_float(shfl_sync(group.among, as_bits(value), group.rank() < used ? other : lane_id())));
    }
    return value;
}

struct DeviceWriter {
    FIELDS(DeviceWriter);

    // `kv` is 0 for the keys, and 1 for the values.
    DEVICE float* head_scale(u32 kv, u32 sequence, u32 head) const {
        return (float*)scales[kv] + mul_wide(sequence, layout.kv_heads) + head;
    }
    DEVICE u8* row(u32 kv, const Token& token, u32 head) const {
        return rows[kv] + (token.slot * layout.kv_heads + head) * layout.row_bytes;
    }

    // The whole group calls this. Its lanes hold the row in their order, and those past its end write nothing.
    DEVICE void write(const Group& group, u32 kv, const Token& token, u32 head, const Floats<8>& values) const {
        u32 lane = group.rank();
        u32 used = layout.head_dim / 8;
        u8* start = row(kv, token, head);
        if (layout.groups == 0) {
            if (lane >= used) {
                return;
            }
            if (layout.format == FormatKind::BF16) {
                store_vector<8>(start + 16 * lane, BF16, false, 8, values);
            } else {
                store_fp8(start + 8 * lane, values, *head_scale(kv, token.sequence, head), 0);
            }
            return;
        }
        // `low` is negated until the lanes have reduced it, so that it too is a maximum.
        float high = values[0];
        float low = -values[0];
#pragma unroll
        for (u32 i = 1; i < 8; ++i) {
            high = fmax(high, values[i]);
            low = fmax(low, -values[i]);
        }
        u32 header_lanes = used / layout.groups;
        high = segmented_max(group, header_lanes, used, high);
        low = -segmented_max(group, header_lanes, used, low);
        if (lane >= used) {
            return;
        }

        bool is_fp8 = layout.format == FormatKind::Fp8;
        float scale = is_fp8 ? fmax((high - low) / 2 / FP8_MAX, MIN_SCALE) : (high - low) / 15;
        float shift = is_fp8 ? fma(FP8_MAX, scale, low) : low;
        u8* headers = layout.separate_scales
                          ? scales[kv] + (token.slot * layout.kv_heads + head) * layout.groups * HEADER_BYTES
                          : start;
        u8* codes = start + (layout.separate_scales ? 0 : layout.groups * HEADER_BYTES);
        if (lane % header_lanes == 0) {
            store_word(headers + lane / header_lanes * HEADER_BYTES, to_f16_pair(scale, shift));
        }
        if (is_fp8) {
            store_fp8(codes + 8 * lane, values, scale, shift);
        } else {
            store_int4(codes + 4 * lane, values, scale, shift);
        }
    }
};
