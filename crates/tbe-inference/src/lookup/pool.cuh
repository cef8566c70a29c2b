// Pooled lookups.
//
// A lane takes one fragment of each row in its group's share of a run of bags: 16 values, or 16 bytes of wider ones, in
// one load. Features of all dims share one launch: see `partition.cuh` in fbgemm-tbe-common.
// Memory bandwidth is the limit, or issue rate where hot rows stay in cache: a code costs a mask and an FMA.
//
// The header, a scale and a bias, pushes a row's codes one word off the alignment of vector loads. Each lane therefore
// loads one extra word: the header, except in the first lane, whose fragment starts with it and which loads the word
// after the last fragment instead:
//
//   words    header 0 1 2 | 3 4 5 6 | 7
//   lane     0              1         0
#pragma once
#include "lookup.cuh"

DEVICE u32 fragment_words(u32 type) { return min(bits_of(type) / 2, 4u); }

// A table that is badly described has no columns, and still one fragment.
DEVICE u32 fragment_count(u32 type, u32 dim) {
    return max((dim * bits_of(type) / 8 + 4 * fragment_words(type) - 1) / (4 * fragment_words(type)), 1u);
}

constexpr u32 MAX_SUMS = ROW_TYPE == F32 ? 4 : ROW_TYPE <= BF16 ? 8 : 16;

// A lane's sums of one fragment, for `accumulate_bags`.
template <u32 IN_FLIGHT, class Addresser> struct FragmentAccumulator {
    static constexpr u32 SUMS = MAX_SUMS;

    const InferenceParams& p;
    Addresser address;
    Addresser extra_address;
    u32 row_type;
    u32 row_bytes;
    i32 bytes_left;        // of the row, from the fragment on
    i32 extra_bytes_left;  // from the extra word on
    i32 first_column;      // of the fragment's first word of values
    i32 next_column;       // of its second
    i32 dim;
    bool has_header;  // in its fragment
    u8* output;
    u64 output_stride;
    u32 words[IN_FLIGHT][4];
    u32 extra_words[IN_FLIGHT];
    float weights[IN_FLIGHT];
    float bias_sum;
    Floats<16> sum;

    DEVICE u32 type() const { return chosen(ROW_TYPE, row_type); }

    DEVICE void load(u32 stage, u64 byte_offset, u32 position, bool exists) {
        if (!exists && chosen(ADDRESSED, p.rows.addresses != nullptr)) {
            return;
        }
        p.load_words(address(byte_offset, position), fragment_words(type()), bytes_left, words[stage]);
        if (is_scaled(type())) {
            extra_words[stage] = p.load_word(extra_address(byte_offset, position), extra_bytes_left);
        }
        if (p.weighted() && exists) {
            weights[stage] = p.batch.weights[position];
        }
    }

    DEVICE void clear(u32 stage) {
        extra_words[stage] = 0;
        words[stage][3] = 0;
        words[stage][2] = 0;
        words[stage][1] = 0;
        words[stage][0] = 0;
        weights[stage] = 0;
    }

    template <u32 TYPE> DEVICE void add_as(u32 stage) {
        if (!is_scaled(TYPE)) {
#pragma unroll
            for (u32 c = 0; c < 128 / bits_of(TYPE); ++c) {
                float value = float_at(p, TYPE, words[stage], c);
                sum[c] = p.weighted() ? fma(value, weights[stage], sum[c]) : sum[c] + value;
            }
            return;
        }
        u32 header = has_header ? words[stage][0] : extra_words[stage];
        u32 codes[4] = {has_header ? extra_words[stage] : words[stage][0], words[stage][1], words[stage][2],
                        words[stage][3]};
        float scale = from_f16((u16)header) * (p.weighted() ? weights[stage] * PRESCALE : PRESCALE);
        float bias = from_f16((u16)(header >> 16));
        bias_sum = p.weighted() ? fma(bias, weights[stage], bias_sum) : bias_sum + bias;
#pragma unroll
        for (u32 c = 0; c < 16; ++c) {
            sum[c] = fma(code_at(min(bits_of(TYPE), 8u), codes, c), scale, sum[c]);
        }
    }

    DEVICE void add(u32 stage) {
        if (type() == Int8) {
            add_as<Int8>(stage);
        } else if (type() == Int4) {
            add_as<Int4>(stage);
        } else if (type() == Int2) {
            add_as<Int2>(stage);
        } else if (type() == F16) {
            add_as<F16>(stage);
        } else if (type() == BF16) {
            add_as<BF16>(stage);
        } else if (type() == FP8) {
            add_as<FP8>(stage);
        } else {
            add_as<F32>(stage);
        }
    }

    // Stores N sums from `sum[first]`. They are all in the fragment's first word, or all after it, or those are
    // adjacent.
    template <u32 N> DEVICE void store_sums(u32 first) const {
        u32 per_word = 32 / bits_of(type());
        i32 column = first < per_word ? first_column + (i32)first : next_column + (i32)(first - per_word);
        Floats<N> values;
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            values[i] = sum[first + i];
        }
        u8* to = output + column * (i32)size_of(p.output_type());
        store_vector(to, p.output_type(), p.output_aligned(), dim - column, values);
    }

    DEVICE u32 sum_count() const { return min(128 / bits_of(type()), 16u); }

    DEVICE void settle() {
        if (is_scaled(type())) {
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                sum[c] = fma(sum[c], postscale(bits_of(type()), c), bias_sum);
            }
        }
    }

    // A first word of Int8 has four columns, which would leave all stores off the sectors' alignment. So each lane
    // takes the next one's, if the row's lanes are in one warp. Returns whether they are.
    DEVICE bool store_rotated() const {
        u32 fragment = (u32)next_column / 16;
        u32 fragments = ((u32)dim + 15) / 16;
        u32 first_lane = lane_id() - fragment;
        if (fragment >= fragments || fragments > MAX_LANES || first_lane > WARP - fragments) {
            return false;
        }
        Lanes among = ALL_LANES >> (WARP - fragments) << first_lane;
        u32 source = fragment + 1 < fragments ? lane_id() + 1 : first_lane;
        Floats<8> last;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            last[i] = sum[12 + i];
            last[4 + i] = as_float(shfl_sync(among, as_bits(sum[i]), source));
        }
        store_sums<8>(4);
        i32 column = next_column + 8;
        u8* to = output + column * size_of(p.output_type());
        store_vector(to, p.output_type(), p.output_aligned(), dim - column, last);
        return true;
    }

    DEVICE void store() const {
        if (type() == Int8 && p.output_type() != F32 && store_rotated()) {
            return;
        }
        if (type() == F32 || type() == Int8) {
            store_sums<4>(0);
        } else {
            store_sums<8>(0);
        }
        if (type() == Int8) {
            store_sums<8>(4);
            store_sums<4>(12);
        } else if (type() >= FP8) {
            store_sums<8>(8);
        }
    }

    DEVICE void next() {
        sum = {};
        bias_sum = 0;
        output += output_stride;
    }
};

template <u32 IN_FLIGHT>
DEVICE void pool_share(const InferenceParams& p, const BatchParams& batch, const Share& share,
                       PoolStorage<MAX_SUMS>& storage, BoundsFlags& flags) {
    FeatureRows rows = p.feature_rows[share.feature];
    TableLayout table = batch.features[share.feature].table;
    u32 type = chosen(ROW_TYPE, rows.row_type);
    u32 dim = (u32)table.dim;
    u32 fragment = share.vector;
    u32 fragments = fragment_count(type, dim);
    u32 per_word = 32 / bits_of(type);
    u32 words = fragment_words(type);
    i32 used_bytes = header_bytes(type) + dim * bits_of(type) / 8;
    i32 fragment_start = 4 * words * fragment;
    i32 fragments_end = 4 * words * fragments;
    bool has_header = is_scaled(type) && fragment == 0;
    i32 next_column = (words * fragment + !is_scaled(type)) * per_word;
    i32 extra_start = has_header && fragments_end < used_bytes ? fragments_end : 0;
    auto address = p.rows.row_addresser<ADDRESSED>(rows.start, fragment_start);
    auto extra_address = p.rows.row_addresser<ADDRESSED>(rows.start, extra_start);
    u32 stride = batch.output_stride(dim);
    u64 element = share.output + mul_wide(share.sample, stride);

    FragmentAccumulator<IN_FLIGHT, decltype(address)> accumulator = {p, address, extra_address};
    accumulator.row_type = type;
    accumulator.row_bytes = rows.row_bytes;
    accumulator.bytes_left = used_bytes - fragment_start;
    accumulator.extra_bytes_left = used_bytes - extra_start;
    accumulator.first_column = (has_header ? words * fragments * per_word : next_column) - per_word;
    accumulator.next_column = next_column;
    accumulator.dim = (i32)dim;
    accumulator.has_header = has_header;
    accumulator.output = p.output + element * size_of(p.output_type());
    accumulator.output_stride = (u64)stride * size_of(p.output_type());
    bool wide_indices = chosen(WIDE_INDICES, batch.wide_indices);
    if constexpr (EVEN) {
        accumulate_whole_bags<IN_FLIGHT>(batch, wide_indices, table.rows, share, flags, accumulator);
    } else {
        accumulate_bags<IN_FLIGHT>(batch, wide_indices, table.rows, share, storage, flags, accumulator);
    }
}

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void pool(const InferenceParams& p, const BatchParams& batch, PoolStorage<MAX_SUMS>& storage,
                 BoundsFlags& flags) {
    auto shape_of = [&](u32 feature) {
        u32 type = chosen(ROW_TYPE, p.feature_rows[feature].row_type);
        return RowShape{fragment_count(type, (u32)batch.features[feature].table.dim), 1};
    };
    auto visit = [&](const Share& share) { pool_share<IN_FLIGHT>(p, batch, share, storage, flags); };
    if constexpr (EVEN) {
        for_each_even_share<THREADS>(batch, p.partition, flags, visit);
    } else {
        for_each_share<THREADS>(batch, p.partition, storage, flags, shape_of, visit);
    }
}
