// Pooled lookups.
//
// A lane takes one piece of each row of a few consecutive bags: 16 values, or 16 bytes of wider ones, in one load.
// A row takes exactly as many lanes as it has pieces, whatever the warps' borders are. Where bags are long and uneven,
// a warp would wait for the longest of its many narrow groups, so up to four groups then share their bags.
// Memory bandwidth is the limit, or issue rate where hot rows stay in cache: a code costs a mask and a multiply-add.
//
// A scale and a bias push a row's codes one word off the borders of wide loads. Each lane therefore also loads that
// header, except the first, whose piece starts with it and which loads the word after the last piece instead:
//
//   words    header 0 1 2 | 3 4 5 6 | 7
//   lane     0              1         0
//
// Features of all widths share one launch, with a slot for each piece: see `spread.rs` in fbgemm-tbe-common.
//
// WIDE_INDICES: indices have 64 bits. SHARING: groups may share bags, which makes the loop a fifth slower.
#pragma once
#include "lookup.cuh"

DEVICE u32 piece_words(u32 type) { return min(bits_of(type) / 2, 4u); }

// A lane's sums, for `stream_bags`.
template <u32 IN_FLIGHT, class Address> struct PieceSum {
    const Inference& p;
    Address address;
    Address other_address;
    Ways ways;
    u32 lanes;
    u32 given_type;
    u32 row_bytes;
    // The row's bytes from the piece on, and from the other word on.
    i32 left;
    i32 other_left;
    // The column of the piece's first word, that of the word after it, and the row's width.
    i32 first_column;
    i32 next_column;
    i32 dim;
    bool leads;
    u8* output;
    u64 output_step;
    u32 words[IN_FLIGHT][4];
    u32 others[IN_FLIGHT];
    float weights[IN_FLIGHT];
    float biases;
    Floats<16> sum;

    DEVICE u32 type() const { return chosen(TYPE, given_type); }

    DEVICE void load(u32 i, u64 byte, u32 at, bool exists) {
        if (!exists && chosen(ADDRESSED, p.rows.addresses != nullptr)) {
            return;
        }
        p.load_words(address(byte, at), piece_words(type()), left, words[i]);
        if (is_scaled(type())) {
            others[i] = p.load_word(other_address(byte, at), other_left);
        }
        if (p.weighted() && exists) {
            weights[i] = p.batch.weights[at];
        }
    }
    DEVICE void skip(u32 i) {
        words[i][0] = words[i][1] = words[i][2] = words[i][3] = others[i] = 0;
        weights[i] = 0;
    }

    template <u32 OWN> DEVICE void add_as(u32 i) {
        if (!is_scaled(OWN)) {
#pragma unroll
            for (u32 c = 0; c < 128 / bits_of(OWN); ++c) {
                float value = float_at(p, OWN, words[i], c);
                sum[c] = p.weighted() ? fma(value, weights[i], sum[c]) : sum[c] + value;
            }
            return;
        }
        u32 header = leads ? words[i][0] : others[i];
        u32 codes[4] = {leads ? others[i] : words[i][0], words[i][1], words[i][2], words[i][3]};
        float scale = from_f16((u16)header) * (p.weighted() ? weights[i] * LIFT : LIFT);
        float bias = from_f16((u16)(header >> 16));
        biases = p.weighted() ? fma(bias, weights[i], biases) : biases + bias;
#pragma unroll
        for (u32 c = 0; c < 16; ++c) {
            sum[c] = fma(code_at(min(bits_of(OWN), 8u), codes, c), scale, sum[c]);
        }
    }

    DEVICE void add(u32 i) {
        if (type() == INT8) {
            add_as<INT8>(i);
        } else if (type() == INT4) {
            add_as<INT4>(i);
        } else if (type() == INT2) {
            add_as<INT2>(i);
        } else if (type() == F16) {
            add_as<F16>(i);
        } else if (type() == BF16) {
            add_as<BF16>(i);
        } else if (type() == FP8) {
            add_as<FP8>(i);
        } else {
            add_as<F32>(i);
        }
    }

    // Stores N sums from number `c`. They are all in the piece's first word, or all after it, or those are adjacent.
    template <u32 N> DEVICE void store(u32 c) const {
        u32 per_word = 32 / bits_of(type());
        i32 column = c < per_word ? first_column + (i32)c : next_column + (i32)(c - per_word);
        Floats<N> values;
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            values[i] = sum[c + i];
        }
        store_vector(output + column * (i32)size_of(p.output_as()), p.output_as(), p.output_aligned(), dim - column,
                     values);
    }

    DEVICE void finish(u32 length) {
        if (is_scaled(type())) {
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                sum[c] = fma(sum[c], code_unit(bits_of(type()), c), biases);
            }
        }
#pragma unroll 1
        for (u32 distance = lanes * ways.count / 2; ways.count > 1 && distance >= lanes; distance /= 2) {
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                if (c * bits_of(type()) < 128) {
                    sum[c] += as_float(shfl_xor(Group::apart(lanes * ways.count).among, as_bits(sum[c]), distance));
                }
            }
        }
        if (p.batch.pooling == POOL_MEAN) {
            float scale = fast_div(1.0f, (float)max(length, 1u));
#pragma unroll
            for (u32 c = 0; c < 16; ++c) {
                sum[c] *= scale;
            }
        }
        if (type() == F32 || type() == INT8) {
            store<4>(0);
        } else {
            store<8>(0);
        }
        if (type() == INT8) {
            store<8>(4);
            store<4>(12);
        } else if (type() >= FP8) {
            store<8>(8);
        }
        sum = {};
        biases = 0;
        output += output_step;
    }
};

// How many groups of this many lanes share the bags of a segment.
DEVICE u32 ways_of(const Batch& batch, const Segment& segment, u32 lookups, u32 lanes) {
    u32 first_length = segment.bags ? batch.offset(segment.first_bag + 1) - batch.offset(segment.first_bag) : 0;
    if (lanes & (lanes - 1) || lanes > 16 || (u64)first_length * segment.bags == lookups) {
        return 1;
    }
    return min(lookups / 16 >= segment.bags ? 4u : lookups / 8 >= segment.bags ? 2u : 1u, 32 / lanes);
}

template <u32 THREADS, u32 IN_FLIGHT> DEVICE void pool(const Inference& p, const Batch& batch, Findings& findings) {
    u32 per_slot = batch.ranks * p.spread.stripes;
    for (u32 warp = (u32)grid_thread(THREADS) / WARP; warp < p.spread.slots * per_slot;
         warp += (u32)grid_size(THREADS) / WARP) {
        u32 feature = p.slot_features[warp / per_slot];
        Split split = p.splits[feature];
        Table table = batch.features[feature].table;

        // A feature's threads are ordered by rank, bags and piece.
        u32 within = warp - split.first_slot * per_slot;
        u32 rank = 0;
        if (batch.ranks > 1) {
            rank = within / (p.spread.stripes * split.lanes);
            within %= p.spread.stripes * split.lanes;
        }
        u32 thread = within * WARP + lane_id();
        u32 group = thread / split.lanes;
        u32 piece = thread - group * split.lanes;
        Segment segment = batch.segment(feature * batch.ranks + rank);
        u32 lookups = batch.lookups_of(segment);
        u32 bags = p.spread.bags_per_group(segment, lookups);
        Ways ways = {SHARING && p.sharing ? ways_of(batch, segment, lookups, split.lanes) : 1};
        ways.own = group & (ways.count - 1);
        if ((u64)(group - ways.own) * bags >= segment.bags) {
            continue;
        }
        u32 sample = (group - ways.own) * bags;
        u32 bag = segment.first_bag + sample;
        u32 stop = bag + min(bags * ways.count, segment.bags - sample);

        u32 type = chosen(TYPE, split.type);
        u32 dim = (u32)table.dim;
        u32 per_word = 32 / bits_of(type);
        u32 count = piece_words(type);
        i32 used = header_of(type) + dim * bits_of(type) / 8;
        i32 skipped = 4 * count * piece;
        i32 after = 4 * count * split.lanes;
        bool leads = is_scaled(type) && piece == 0;
        i32 next_column = (count * piece + !is_scaled(type)) * per_word;
        i32 first_column = (leads ? count * split.lanes * per_word : next_column) - per_word;
        u64 step = (u64)batch.output_stride(dim) * size_of(p.output_as());
        u8* output = p.output + segment.output * size_of(p.output_as()) + sample * step;
        i32 other = leads && after < used ? after : 0;
        auto address = p.rows.from<ADDRESSED>(split.start, skipped);
        auto other_address = p.rows.from<ADDRESSED>(split.start, other);
        // Only the first of the groups that share a bag stores it.
        PieceSum<IN_FLIGHT, decltype(address)> sum = {p,
                                                      address,
                                                      other_address,
                                                      ways,
                                                      split.lanes,
                                                      type,
                                                      split.row_bytes,
                                                      used - skipped,
                                                      used - other,
                                                      first_column,
                                                      next_column,
                                                      ways.own ? 0 : (i32)dim,
                                                      leads,
                                                      output,
                                                      step,
                                                      {},
                                                      {},
                                                      {},
                                                      0,
                                                      {}};
        stream_bags<IN_FLIGHT>(batch, chosen(WIDE_INDICES, batch.wide_indices), table.rows, bag, stop, ways, findings,
                               sum);
    }
}
