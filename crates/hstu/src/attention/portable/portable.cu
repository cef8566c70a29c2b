// The output of attention, or one of its three gradients, all by one loop.
//
// A block owns `ROWS` rows of the result: queries for the output and their own gradient, and otherwise keys. Each warp
// keeps 16 of them in registers, while the other side's tiles, the "columns", pass through shared memory. A tile's
// scores become weights, and the weights times the tile are added to the result. So no two blocks add to one element.
// The limit is shared memory's bandwidth, since each warp reads the whole tile.
//
// | Pass          | Scores | Weights from them and | Weights times |
// |---------------|--------|-----------------------|---------------|
// | Output        | Q K^T  |                       | V             |
// | QueryGradient | Q K^T  | dO V^T                | K             |
// | KeyGradient   | K Q^T  | V dO^T                | Q             |
// | ValueGradient | K Q^T  |                       | dO            |
#include "problem.cuh"
#include "weights.cuh"
#include "work.cuh"

// The most that leave two stages of both tiles within the 48 KB of shared memory that every GPU has.
constexpr u32 COLUMNS = KEY_DIM + VALUE_DIM <= 128 ? 64 : KEY_DIM + VALUE_DIM <= 320 ? 32 : 16;
// Each row is padded, so that `ldmatrix` meets no bank conflict.
constexpr u32 ROW_PADDING = 16;
constexpr u32 STAGE_BYTES = COLUMNS * (2 * (KEY_DIM + VALUE_DIM) + 2 * ROW_PADDING);

STRUCT(PortableParams);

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

    // Bit `8 * j + odd` says whether a row sees `first + lane_column(j, odd)`.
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
        bits >>= lane_column(0, 0);
        if (is_listed() && rows_are_keys()) {
#pragma unroll 1
            for (u32 i = 0; i < COLUMNS / 4; ++i) {
                u64 bit = 1ull << (i / 2 * 8 + i % 2);
                if (bits & bit && !(listed().bits(first + lane_column(i / 2, i % 2), row) & 1)) {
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

// One warp's 16 rows of the result, from element `first_element` on.
struct Warp {
    const Block& block;
    i32 first_row;
    u32 first_element;
    // This lane's two. A row past the sequence repeats the last one, and is not stored.
    i32 rows[2];
    ResidentRows<KEY_DIM> first_operand;
    ResidentRows<VALUE_DIM> second_operand;
    Accumulators<SLICE> sums;
    RunningSoftmax softmax;
    // What multiplies the sums in the end.
    float factors[2];
    // Where the rows are queries.
    float log_sums[2];
    float deltas[2];
    // Where they are keys.
    float inverse_largest_scale;

    DEVICE Warp(const Block& block, i32 first_row, u32 first_element)
        : block(block), first_row(first_row), first_element(first_element), sums{} {
        const Problem& problem = block.problem;
        bool are_keys = block.rows_are_keys();
        float largest_scale = are_keys && block.is_scaled() ? block.largest_query_scale() : 1.0f;
        inverse_largest_scale = 1.0f / largest_scale;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            rows[half] = min(first_row + (i32)lane_row(half), block.row_count() - 1);
            u32 token = block.row_start() + rows[half];
            first_operand.rows[half] = (are_keys ? problem.keys : problem.queries).at(token, block.head);
            second_operand.rows[half] = (are_keys ? problem.values : problem.output_gradient).at(token, block.head);
            float own_scale = !are_keys && block.is_scaled() ? problem.query_scale(token) : largest_scale;
            factors[half] = problem.scale * own_scale * (block.has_slopes() ? problem.alpha : 1.0f);
            bool has_statistics = block.is_softmax && block.pass == Pass::QueryGradient;
            log_sums[half] = has_statistics ? problem.log_sums[problem.statistic(token, block.head)] : 0.0f;
            deltas[half] = has_statistics ? problem.deltas[problem.statistic(token, block.head)] : 0.0f;
        }
        first_operand.load(block.type, block.aligned, problem.keys.dim);
        if (block.has_slopes()) {
            second_operand.load(block.type, block.aligned, problem.values.dim);
        }
    }

    DEVICE Interval own_rows() const { return Interval{first_row, first_row + 16}.below(block.row_count()); }

    DEVICE u8* bias_element(const Bias& bias, u32 half, i32 column) const {
        i32 query = block.rows_are_keys() ? column : rows[half];
        u32 key = block.rows_are_keys() ? rows[half] : column;
        return bias.row(block.sequence, block.head, query) + (u64)key * size_of(block.type);
    }

    DEVICE bool sees_all(Interval columns) const {
        Interval queries = block.rows_are_keys() ? columns : own_rows();
        Interval keys = block.rows_are_keys() ? own_rows() : columns;
        return block.mask().is_whole(queries, keys) && (!block.is_listed() || block.listed().is_whole(queries, keys));
    }

    // For all passes but the output of a softmax. `slope` is the gradient of the weight.
    DEVICE float weight(float score, float slope, u32 stage, u32 half, u32 column) const {
        const float(&statistics)[2][COLUMNS] = block.stages.statistics[stage];
        bool are_keys = block.rows_are_keys();
        if (block.is_softmax) {
            float log_sum = finite_or_zero(are_keys ? statistics[0][column] : log_sums[half]);
            float share = fast_exp2(fma(score, block.problem.alpha * LOG2_E, -LOG2_E * log_sum));
            return block.has_slopes() ? share * (slope - (are_keys ? statistics[1][column] : deltas[half])) : share;
        }
        float x = score * block.problem.alpha;
        float value = block.has_slopes() ? slope * silu_slope(x) : x * sigmoid(x);
        return are_keys && block.is_scaled() ? value * (statistics[0][column] * inverse_largest_scale) : value;
    }

    DEVICE void add_tile(u32 stage, i32 first) {
        const Problem& problem = block.problem;
        ColumnTile first_tile = block.first_tile(stage);
        ColumnTile second_tile = block.second_tile(stage);
        Accumulators<COLUMNS> scores = first_operand.times_transposed<COLUMNS>(block.type, block.aligned, first_tile);
        Accumulators<COLUMNS> slopes = {};
        if (block.has_slopes()) {
            slopes = second_operand.times_transposed<COLUMNS>(block.type, block.aligned, second_tile);
        }

        bool is_whole = sees_all({first, first + (i32)COLUMNS});
        u64 visible[2] = {~0ull, ~0ull};
        if (!is_whole) {
            visible[0] = block.visible_columns(rows[0], first);
            visible[1] = block.visible_columns(rows[1], first);
        }
        auto is_visible = [&](u32 i) { return visible[i % 4 / 2] >> (i / 4 * 8 + i % 2) & 1; };
        if (HAS_EXTRAS && problem.bias.data) {
#pragma unroll
            for (u32 i = 0; i < COLUMNS / 2; ++i) {
                const u8* bias = bias_element(problem.bias, i % 4 / 2, first + lane_column(i / 4, i % 2));
                scores.at[i / 4][i % 4] += is_visible(i) ? load_element(block.type, bias, 0) : 0.0f;
            }
        }

        bool is_online = block.is_softmax && block.pass == Pass::Output;
#pragma unroll
        for (u32 i = 0; i < COLUMNS / 2; ++i) {
            float& score = scores.at[i / 4][i % 4];
            score = is_online ? score * (problem.alpha * LOG2_E)
                              : weight(score, slopes.at[i / 4][i % 4], stage, i % 4 / 2, lane_column(i / 4, i % 2));
        }
        if (!is_whole) {
#pragma unroll
            for (u32 i = 0; i < COLUMNS / 2; ++i) {
                if (!is_visible(i)) {
                    scores.at[i / 4][i % 4] = is_online ? minus_infinity() : 0.0f;
                }
            }
        }
        if (is_online) {
            softmax.add(scores, sums);
        }

        if (HAS_EXTRAS && block.pass == Pass::QueryGradient && problem.bias_gradient.data && first_element == 0) {
#pragma unroll
            for (u32 i = 0; i < COLUMNS / 2; ++i) {
                u32 half = i % 4 / 2;
                if (is_visible(i) && is_stored(half)) {
                    u8* to = bias_element(problem.bias_gradient, half, first + lane_column(i / 4, i % 2));
                    store_element(block.type, to, 0, scores.at[i / 4][i % 4] * factors[half]);
                }
            }
        }
        add_product(block.type, sums, scores, block.has_slopes() ? first_tile : second_tile, first_element,
                    block.has_slopes() ? KEY_DIM : VALUE_DIM);
    }

    DEVICE bool is_stored(u32 half) const { return rows[half] == first_row + (i32)lane_row(half); }

    DEVICE void store() const {
        const Problem& problem = block.problem;
        const Rows& result = block.result(problem);
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            u32 token = block.row_start() + rows[half];
            float factor = factors[half];
            if (block.is_softmax && block.pass == Pass::Output) {
                float total = softmax.total(half);
                factor = total == 0.0f ? 0.0f : factor / total;
                if (is_stored(half) && first_element == 0 && thread_id() % 4 == 0) {
                    problem.log_sums[problem.statistic(token, block.head)] = log_sum_of(softmax.maxima[half], total);
                }
            }
            u8* to = result.at(token, block.head);
            u32 dim = is_stored(half) ? result.dim : 0;
#pragma unroll
            for (u32 j = 0; j < SLICE / 8; ++j) {
                u32 element = first_element + lane_column(j, 0);
                float even = sums.at[j][2 * half] * factor;
                float odd = sums.at[j][2 * half + 1] * factor;
                if (element < dim && block.aligned && block.type != F32) {
                    *(u32*)(to + 2 * element) = to_pair(block.type, even, odd);
                } else if (element < dim) {
                    store_element(block.type, to, element, even);
                    if (element + 1 < dim) {
                        store_element(block.type, to, element + 1, odd);
                    }
                }
            }
        }
    }
};

DEVICE void attend_rows(const Block& block, i32 first_row, u32 first_element) {
    Interval rows = Interval{first_row, first_row + (i32)ROWS}.below(block.row_count());
    TileWalk<COLUMNS> walk(block.columns_of_any(rows));
    auto skip_hidden = [&](i32 step) {
        for (; block.is_listed() && step < walk.count; ++step) {
            Interval columns = Interval{walk[step], walk[step] + (i32)COLUMNS}.below(block.column_count());
            if (block.rows_are_keys() ? block.listed().meets(columns, rows) : block.listed().meets(rows, columns)) {
                break;
            }
        }
        return step;
    };
    bool has_two_stages = block.type != F32;
    i32 step = skip_hidden(0);
    if (step < walk.count) {
        block.load_columns(0, walk[step]);
    }

    Warp warp(block, first_row + thread_id() / 32 * 16, first_element);
    IntervalSet needed = warp.own_rows().is_empty() ? IntervalSet{} : block.columns_of_any(warp.own_rows());
    for (u32 stage = 0; step < walk.count; stage ^= has_two_stages) {
        i32 first = walk[step];
        step = skip_hidden(step + 1);
        cp_async_wait_group<0>();
        sync_block();
        if (has_two_stages && step < walk.count) {
            block.load_columns(stage ^ 1, walk[step]);
        }
        if (needed.meets({first, first + (i32)COLUMNS})) {
            warp.add_tile(stage, first);
        }
        if (!has_two_stages && step < walk.count) {
            sync_block();
            block.load_columns(0, walk[step]);
        }
    }
    warp.store();
    sync_block();
}

constexpr bool IS_ONE_PRODUCT = PASS == Pass::Output || PASS == Pass::ValueGradient;
// A thread's operands, sums and scores.
constexpr u32 REGISTERS =
    SLICE / 2 + (IS_ONE_PRODUCT ? KEY_DIM / 4 + COLUMNS / 2 : (KEY_DIM + VALUE_DIM) / 4 + COLUMNS);

KERNEL(attend_portably, REGISTERS <= 112 && !HAS_EXTRAS ? 3 : 2) {
    SHARED Stages stages;
    const Problem& problem = p.problem;
    Choices choices = {chosen(PASS, p.pass), chosen(DTYPE, problem.dtype),
                       chosen(SCORE, problem.score) == Score::Softmax, chosen(ALIGNED, p.aligned) != 0};
    u32 slices = (choices.result(problem).dim + SLICE - 1) / SLICE;
    u32 parts = p.work.tile_rows / ROWS * slices;
    for (u32 at = block_id(); at < p.work.items() * parts; at += block_count()) {
        WorkItem item = p.work[at / parts];
        Block block = {choices, problem, stages, item.sequence, item.head};
        i32 first_row = item.first_row + at % parts / slices * ROWS;
        if (first_row < block.row_count()) {
            attend_rows(block, first_row, at % slices * SLICE);
        }
    }
}
