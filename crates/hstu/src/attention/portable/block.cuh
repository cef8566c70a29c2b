// A block's view of one head of one sequence: its mask, and the tiles of columns that it copies to shared memory.
#pragma once
#include "problem.cuh"
#include "products.cuh"

// Each row is padded, so that `ldmatrix` meets no bank conflict.
constexpr u32 ROW_PADDING = 16;
constexpr u32 STAGE_BYTES = COLUMNS * (2 * (KEY_DIM + VALUE_DIM) + 2 * ROW_PADDING);

struct Stages {
    // F32 takes both stages' room for one.
    alignas(16) u8 tiles[2 * STAGE_BYTES];
    // Where the columns are queries: their log sums or their scales, and their deltas.
    float statistics[2][2][COLUMNS];
};

// The variant's choices.
struct Choices {
    u32 pass;
    u32 type;
    bool is_softmax;
    bool aligned;

    DEVICE bool rows_are_keys() const { return pass == Pass::KeyGradient || pass == Pass::ValueGradient; }
    DEVICE bool has_slopes() const { return pass == Pass::QueryGradient || pass == Pass::KeyGradient; }

    DEVICE const Rows& result(const Problem& problem) const {
        if (rows_are_keys()) {
            return pass == Pass::KeyGradient ? problem.key_gradient : problem.value_gradient;
        }
        return pass == Pass::Output ? problem.output : problem.query_gradient;
    }
};

// One block's rows of one head.
struct Block : Choices {
    const Problem& problem;
    Stages& stages;
    Sequence sequence;
    u32 head;

    DEVICE Mask mask() const { return {problem.rule, sequence}; }
    DEVICE ListedMask listed() const { return {problem.rule, sequence.query_start, head}; }
    DEVICE bool is_listed() const { return HAS_EXTRAS && problem.rule.bounds; }
    DEVICE bool is_scaled() const { return HAS_EXTRAS && !is_softmax && problem.query_scales; }
    DEVICE i32 row_count() const { return rows_are_keys() ? sequence.keys : sequence.queries; }
    DEVICE i32 column_count() const { return rows_are_keys() ? sequence.queries : sequence.keys; }
    DEVICE i32 row_start() const { return rows_are_keys() ? sequence.key_start : sequence.query_start; }

    DEVICE IntervalSet columns_of_any(Interval rows) const {
        return rows_are_keys() ? mask().queries_of_any(rows) : mask().keys_of_any(rows);
    }

    DEVICE ColumnTile first_tile(u32 stage) const {
        return {stages.tiles + stage * STAGE_BYTES, KEY_DIM * size_of(type) + ROW_PADDING, problem.keys.dim};
    }
    DEVICE ColumnTile second_tile(u32 stage) const {
        ColumnTile first = first_tile(stage);
        return {first.data + COLUMNS * first.pitch, VALUE_DIM * size_of(type) + ROW_PADDING, problem.values.dim};
    }

    // Starts to copy one operand's rows, from `first` on. `cached` has those of a paged history.
    template <u32 DIM>
    DEVICE void load_tile(const ColumnTile& tile, const Rows& rows, const Rows& cached, i32 first) const {
        constexpr u32 LANES = COLUMNS == 16 ? 8 : DIM % 64 ? 4 : 8;
        i32 start = rows_are_keys() ? sequence.query_start : sequence.key_start;
        bool is_paged = HAS_EXTRAS && pass == Pass::Output && problem.pages.page_size();
        u32 bytes = rows.dim * size_of(type);
#pragma unroll
        for (u32 round = 0; round < COLUMNS * LANES / THREADS; ++round) {
            u32 row = round * (THREADS / LANES) + thread_id() / LANES;
            i32 column = min(first + (i32)row, column_count() - 1);
            const u8* from = is_paged && column < sequence.history ? problem.pages.row(cached, sequence, head, column)
                                                                   : rows.at(start + column, head);
            u32 wanted = column == first + (i32)row ? bytes : 0;
            u8* to = tile.data + row * tile.pitch;
            if (!aligned) {
#pragma unroll 1
                for (u32 byte = thread_id() % LANES * 2; byte < DIM * size_of(type); byte += LANES * 2) {
                    *(u16*)(to + byte) = byte < wanted ? *(const u16*)(from + byte) : 0;
                }
                continue;
            }
#pragma unroll
            for (u32 chunk = 0; chunk < DIM / 4; chunk += LANES) {
                u32 byte = (chunk + thread_id() % LANES) * 16;
                if (byte < DIM * size_of(type)) {
                    cp_async(to + byte, from + (byte < wanted ? byte : 0), byte < wanted ? 16 : 0);
                }
            }
        }
    }

    DEVICE void load_columns(u32 stage, i32 first) const {
        const PageTable& pages = problem.pages;
        load_tile<KEY_DIM>(first_tile(stage), rows_are_keys() ? problem.queries : problem.keys, pages.keys, first);
        const Rows& second = rows_are_keys() ? problem.output_gradient : problem.values;
        load_tile<VALUE_DIM>(second_tile(stage), second, pages.values, first);
        if (rows_are_keys() && (is_softmax || is_scaled()) && thread_id() < COLUMNS) {
            u32 token = sequence.query_start + min(first + (i32)thread_id(), sequence.queries - 1);
            u64 at = problem.statistic(token, head);
            const float* from =
                is_softmax ? problem.log_sums + at : problem.query_scales + token * problem.query_scale_stride;
            cp_async_word((u8*)&stages.statistics[stage][0][thread_id()], (const u8*)from, true);
            if (is_softmax) {
                cp_async_word((u8*)&stages.statistics[stage][1][thread_id()], (const u8*)(problem.deltas + at), true);
            }
        }
        cp_async_commit_group();
    }

    // Bit `column_step(c)` says whether a row sees `first + lane_column(c)`.
    DEVICE u64 visible_columns(i32 row, i32 first) const {
        IntervalSet columns = columns_of_any({row, row + 1});
        u64 bits = 0;
#pragma unroll
        for (u32 shift = 0; shift < COLUMNS; shift += 32) {
            u32 word = columns.bits(first + shift);
            if (is_listed() && !rows_are_keys()) {
                word &= listed().bits(row, first + shift);
            }
            bits |= (u64)word << shift;
        }
        bits >>= lane_column(0);
        if (is_listed() && rows_are_keys()) {
#pragma unroll 1
            for (u32 c = 0; c < COLUMNS / 4; ++c) {
                u64 bit = 1ull << column_step(c);
                if (bits & bit && !(listed().bits(first + lane_column(c), row) & 1)) {
                    bits &= ~bit;
                }
            }
        }
        return bits;
    }

    // The largest of the sequence's scales. Weights take only a query's share of it, to stay in the range of F16.
    DEVICE float largest_query_scale() const {
        float largest = 0.0f;
        for (i32 query = thread_id() % 32; query < sequence.queries; query += 32) {
            float scale = problem.query_scale(sequence.query_start + query);
            largest = fmax(largest, fmax(scale, -scale));
        }
#pragma unroll
        for (u32 distance = 1; distance < 32; distance *= 2) {
            largest = fmax(largest, as_float(shfl_xor(Group::apart(32).among, as_bits(largest), distance)));
        }
        return largest > 1e-30f ? largest : 1.0f;
    }
};
