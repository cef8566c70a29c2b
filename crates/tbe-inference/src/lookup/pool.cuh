// Pooled lookups.
//
// A lane takes one fragment of each row of a few consecutive bags: 16 values, or 16 bytes of wider ones, in one load.
// A row takes exactly as many lanes as it has fragments, wherever warps end. Where bags are long and uneven, a warp
// would wait for the longest of its many narrow groups, so up to four groups then share their bags.
// Memory bandwidth is the limit, or issue rate where hot rows stay in cache: a code costs a mask and an FMA.
//
// The header, a scale and a bias, pushes a row's codes one word off the alignment of vector loads. Each lane therefore
// loads one extra word: the header, except in the first lane, whose fragment starts with it and which loads the word
// after the last fragment instead:
//
//   words    header 0 1 2 | 3 4 5 6 | 7
//   lane     0              1         0
//
// Features of all dims share one launch, with a slot for each fragment: see `partition.rs` in fbgemm-tbe-common.
#pragma once
#include "lookup.cuh"

DEVICE u32 fragment_words(u32 type) { return min(bits_of(type) / 2, 4u); }

// A lane's sums of one fragment, for `accumulate_bags`.
template <u32 IN_FLIGHT, class Addresser> struct FragmentAccumulator {
    const InferenceParams& p;
    Addresser address;
    Addresser extra_address;
    BagSharing sharing;
    u32 lanes;
    u32 row_type;
    u32 row_bytes;
    i32 bytes_left;        // of the row, from the fragment on
    i32 extra_bytes_left;  // from the extra word on
    i32 first_column;      // of the fragment's first word of values
    i32 next_column;       // of its second
    i32 dim;               // zero for a lane that stores nothing
    bool has_header;       // in its fragment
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
    template <u32 N> DEVICE void store(u32 first) const {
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

    DEVICE void finish(u32 length) {
        if (is_scaled(type())) {
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                sum[c] = fma(sum[c], postscale(bits_of(type()), c), bias_sum);
            }
        }
        // A butterfly reduction over the groups that share the bag.
#pragma unroll 1
        for (u32 distance = lanes * sharing.groups / 2; sharing.groups > 1 && distance >= lanes; distance /= 2) {
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                if (c * bits_of(type()) < 128) {
                    sum[c] += as_float(shfl_xor(Group::apart(lanes * sharing.groups).among, as_bits(sum[c]), distance));
                }
            }
        }
        if (p.batch.pooling == Pooling::Mean) {
            float scale = fast_div(1.0f, (float)max(length, 1u));
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                sum[c] *= scale;
            }
        }
        if (type() == F32 || type() == Int8) {
            store<4>(0);
        } else {
            store<8>(0);
        }
        if (type() == Int8) {
            store<8>(4);
            store<4>(12);
        } else if (type() >= FP8) {
            store<8>(8);
        }
        sum = {};
        bias_sum = 0;
        output += output_stride;
    }
};

// How many groups of this many lanes share the bags of a segment.
DEVICE u32 sharing_groups(const BatchParams& batch, const Segment& segment, u32 lookups, u32 lanes) {
    u32 first_length = segment.bags ? batch.offset(segment.first_bag + 1) - batch.offset(segment.first_bag) : 0;
    if (lanes & (lanes - 1) || lanes > 16 || (u64)first_length * segment.bags == lookups) {
        return 1;
    }
    return min(lookups / 16 >= segment.bags ? 4u : lookups / 8 >= segment.bags ? 2u : 1u, 32 / lanes);
}

template <u32 THREADS, u32 IN_FLIGHT>
DEVICE void pool(const InferenceParams& p, const BatchParams& batch, BoundsFlags& flags) {
    u32 warps_per_slot = batch.ranks * p.partition.stripes;
    for (u32 warp = (u32)grid_thread(THREADS) / WARP; warp < p.partition.slots * warps_per_slot;
         warp += (u32)grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / warps_per_slot];
        FeatureRows rows = p.feature_rows[feature];
        TableLayout table = batch.features[feature].table;

        // A feature's threads are ordered by rank, bags and fragment.
        u32 local_warp = warp - rows.first_slot * warps_per_slot;
        u32 rank = 0;
        if (batch.ranks > 1) {
            rank = local_warp / (p.partition.stripes * rows.lanes);
            local_warp %= p.partition.stripes * rows.lanes;
        }
        u32 thread = local_warp * WARP + lane_id();
        u32 group = thread / rows.lanes;
        u32 fragment = thread - group * rows.lanes;
        Segment segment = batch.segment(feature * batch.ranks + rank);
        u32 lookups = batch.lookups_of(segment);
        u32 bags = p.partition.bags_per_group(segment, lookups);
        BagSharing sharing = {SHARING && p.sharing ? sharing_groups(batch, segment, lookups, rows.lanes) : 1};
        sharing.rank = group & (sharing.groups - 1);
        if ((u64)(group - sharing.rank) * bags >= segment.bags) {
            continue;
        }
        u32 sample = (group - sharing.rank) * bags;
        u32 bag = segment.first_bag + sample;
        u32 end_bag = bag + min(bags * sharing.groups, segment.bags - sample);

        u32 type = chosen(ROW_TYPE, rows.row_type);
        u32 dim = (u32)table.dim;
        u32 per_word = 32 / bits_of(type);
        u32 words = fragment_words(type);
        i32 used_bytes = header_bytes(type) + dim * bits_of(type) / 8;
        i32 fragment_start = 4 * words * fragment;
        i32 fragments_end = 4 * words * rows.lanes;
        bool has_header = is_scaled(type) && fragment == 0;
        i32 next_column = (words * fragment + !is_scaled(type)) * per_word;
        i32 first_column = (has_header ? words * rows.lanes * per_word : next_column) - per_word;
        u64 output_stride = (u64)batch.output_stride(dim) * size_of(p.output_type());
        u8* output = p.output + segment.output * size_of(p.output_type()) + sample * output_stride;
        i32 extra_start = has_header && fragments_end < used_bytes ? fragments_end : 0;
        auto address = p.rows.row_addresser<ADDRESSED>(rows.start, fragment_start);
        auto extra_address = p.rows.row_addresser<ADDRESSED>(rows.start, extra_start);

        FragmentAccumulator<IN_FLIGHT, decltype(address)> accumulator = {p, address, extra_address, sharing};
        accumulator.lanes = rows.lanes;
        accumulator.row_type = type;
        accumulator.row_bytes = rows.row_bytes;
        accumulator.bytes_left = used_bytes - fragment_start;
        accumulator.extra_bytes_left = used_bytes - extra_start;
        accumulator.first_column = first_column;
        accumulator.next_column = next_column;
        // Only the first of the groups that share a bag stores it.
        accumulator.dim = sharing.rank ? 0 : (i32)dim;
        accumulator.has_header = has_header;
        accumulator.output = output;
        accumulator.output_stride = output_stride;
        bool wide_indices = chosen(WIDE_INDICES, batch.wide_indices);
        accumulate_bags<IN_FLIGHT>(batch, wide_indices, table.rows, bag, end_bag, sharing, flags, accumulator);
    }
}
