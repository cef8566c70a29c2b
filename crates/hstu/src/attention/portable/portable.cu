// The output of attention, or one of its three gradients, all by one loop.
//
// A block owns `ROWS` rows of the result: queries for the output and their own gradient, and otherwise keys. Each warp
// keeps 16 or 32 in registers, while the other side's tiles, the "columns", pass through shared memory. A tile's
// scores become weights, and the weights times the tile are added to the result. So no two blocks add to one element.
// The limit is shared memory's bandwidth, since each warp reads the whole tile.
//
// | Pass          | Scores | Weights from them and | Weights times |
// |---------------|--------|-----------------------|---------------|
// | Output        | Q K^T  |                       | V             |
// | QueryGradient | Q K^T  | dO V^T                | K             |
// | KeyGradient   | K Q^T  | V dO^T                | Q             |
// | ValueGradient | K Q^T  |                       | dO            |
#include "block.cuh"
#include "weights.cuh"
#include "work.cuh"

constexpr u32 ROWS = THREADS / 32 * WARP_ROWS;
constexpr u32 LANE_COLUMNS = COLUMNS / 4;

STRUCT(PortableParams);

// One warp's rows of the result, from element `first_element` on.
struct Warp {
    const Block& block;
    i32 first_row;
    u32 first_element;
    ResidentRows<KEY_DIM> first_operand;
    ResidentRows<VALUE_DIM> second_operand;
    Accumulators<SLICE> sums;
    RunningSoftmax softmax[LANE_ROWS];
    // Where the rows are queries.
    float log_sums[LANE_ROWS];
    float deltas[LANE_ROWS];
    // Where they are keys.
    float largest_scale;

    DEVICE Warp(const Block& block, i32 first_row, u32 first_element)
        : block(block), first_row(first_row), first_element(first_element), sums{} {
        const Problem& problem = block.problem;
        bool are_keys = block.rows_are_keys();
        largest_scale = are_keys && block.is_scaled() ? block.largest_query_scale() : 1.0f;
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
            first_operand.rows[r] = (are_keys ? problem.keys : problem.queries).at(token(r), block.head);
            second_operand.rows[r] = (are_keys ? problem.values : problem.output_gradient).at(token(r), block.head);
            bool has_statistics = block.is_softmax && block.pass == Pass::QueryGradient;
            log_sums[r] = has_statistics ? problem.log_sums[problem.statistic(token(r), block.head)] : 0.0f;
            deltas[r] = has_statistics ? problem.deltas[problem.statistic(token(r), block.head)] : 0.0f;
        }
        first_operand.load(block.type, block.aligned, problem.keys.dim);
        if (block.has_slopes()) {
            second_operand.load(block.type, block.aligned, problem.values.dim);
        }
    }

    // One of this lane's. A row past the sequence repeats the last one, and is not stored.
    DEVICE i32 row(u32 r) const { return min(first_row + (i32)lane_row(r), block.row_count() - 1); }
    DEVICE bool is_stored(u32 r) const { return first_row + (i32)lane_row(r) < block.row_count(); }
    DEVICE u32 token(u32 r) const { return block.row_start() + row(r); }
    DEVICE Interval own_rows() const {
        return Interval{first_row, first_row + (i32)WARP_ROWS}.below(block.row_count());
    }
    DEVICE bool is_online_softmax() const { return block.is_softmax && block.pass == Pass::Output; }

    // What the weights leave out.
    DEVICE float factor(u32 r) const {
        const Problem& problem = block.problem;
        float own_scale = !block.rows_are_keys() && block.is_scaled() ? problem.query_scale(token(r)) : largest_scale;
        return problem.scale * own_scale * (block.has_slopes() ? problem.alpha : 1.0f);
    }

    // The elements of a bias that belong to one of this lane's rows, from its first column in a tile on.
    struct BiasRow {
        u8* start;
        u64 pitch;

        DEVICE u8* operator[](u32 c) const { return start + column_step(c) * pitch; }
    };

    DEVICE BiasRow bias_row(const Bias& bias, u32 r, i32 first) const {
        i32 column = first + lane_column(0);
        u64 key = block.rows_are_keys() ? row(r) : column;
        u8* start = bias.row(block.sequence, block.head, block.rows_are_keys() ? column : row(r));
        return {start + key * size_of(block.type), block.rows_are_keys() ? bias.row_pitch : size_of(block.type)};
    }

    DEVICE bool sees_all(Interval columns) const {
        Interval queries = block.rows_are_keys() ? columns : own_rows();
        Interval keys = block.rows_are_keys() ? own_rows() : columns;
        return block.mask().is_whole(queries, keys) && (!block.is_listed() || block.listed().is_whole(queries, keys));
    }

    // `slope` is the gradient of the weight. An online softmax gets the score in log2 units.
    DEVICE float weight(float score, float slope, u32 stage, u32 r, u32 column) const {
        const float(&statistics)[2][COLUMNS] = block.stages.statistics[stage];
        bool are_keys = block.rows_are_keys();
        if (is_online_softmax()) {
            return score * (block.problem.alpha * LOG2_E);
        }
        if (block.is_softmax) {
            float log_sum = finite_or_zero(are_keys ? statistics[0][column] : log_sums[r]);
            float share = fast_exp2(fma(score, block.problem.alpha * LOG2_E, -LOG2_E * log_sum));
            return block.has_slopes() ? share * (slope - (are_keys ? statistics[1][column] : deltas[r])) : share;
        }
        float half = score * (0.5f * block.problem.alpha);
        float value = block.has_slopes() ? slope * silu_slope(block.type, half) : silu(block.type, half);
        return are_keys && block.is_scaled() ? value * fast_div(statistics[0][column], largest_scale) : value;
    }

    // Turns one row's scores into its weights. Bit `column_step(c)` of `visible` says whether it sees column `c`.
    DEVICE void weigh(u32 r, float (&scores)[LANE_COLUMNS], const float (&slopes)[LANE_COLUMNS], u32 stage, i32 first,
                      u64 visible) const {
        if (HAS_EXTRAS && block.problem.bias.data) {
            BiasRow bias = bias_row(block.problem.bias, r, first);
#pragma unroll
            for (u32 c = 0; c < LANE_COLUMNS; ++c) {
                scores[c] +=
                    load_element(block.type, visible >> column_step(c) & 1 ? bias[c] : block.problem.bias.data, 0);
            }
        }
#pragma unroll
        for (u32 c = 0; c < LANE_COLUMNS; ++c) {
            scores[c] = weight(scores[c], slopes[c], stage, r, lane_column(c));
        }
    }

    DEVICE void store_bias_gradient(u32 r, const float (&weights)[LANE_COLUMNS], i32 first, u64 visible) const {
        BiasRow gradient = bias_row(block.problem.bias_gradient, r, first);
        float scale = factor(r);
        u64 stored = is_stored(r) ? visible : 0;
#pragma unroll
        for (u32 c = 0; c < LANE_COLUMNS; ++c) {
            if (stored >> column_step(c) & 1) {
                store_element(block.type, gradient[c], 0, weights[c] * scale);
            }
        }
    }

    DEVICE void add_tile(u32 stage, i32 first) {
        bool is_whole = sees_all({first, first + (i32)COLUMNS});
        ColumnTile first_tile = block.first_tile(stage);
        ColumnTile second_tile = block.second_tile(stage);
        Accumulators<COLUMNS> scores = first_operand.times_transposed<COLUMNS>(block.type, block.aligned, first_tile);
        Accumulators<COLUMNS> slopes = {};
        if (block.has_slopes()) {
            slopes = second_operand.times_transposed<COLUMNS>(block.type, block.aligned, second_tile);
        }
        u64 visible[LANE_ROWS];
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
            visible[r] = HAS_EXTRAS && !is_whole ? block.visible_columns(row(r), first) : ~0ull;
            weigh(r, scores.at[r], slopes.at[r], stage, first, visible[r]);
        }
        if (!is_whole) {
            float hidden = is_online_softmax() ? minus_infinity() : 0.0f;
#pragma unroll
            for (u32 r = 0; r < LANE_ROWS; ++r) {
                u64 bits = HAS_EXTRAS ? visible[r] : block.visible_columns(row(r), first);
#pragma unroll
                for (u32 c = 0; c < LANE_COLUMNS; ++c) {
                    scores.at[r][c] = bits >> column_step(c) & 1 ? scores.at[r][c] : hidden;
                }
            }
        }
        bool learns_bias = HAS_EXTRAS && block.pass == Pass::QueryGradient && block.problem.bias_gradient.data;
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
            if (is_online_softmax()) {
                softmax[r].add(scores.at[r], sums.at[r]);
            } else if (learns_bias && first_element == 0) {
                store_bias_gradient(r, scores.at[r], first, visible[r]);
            }
        }
        add_product(block.type, sums, scores, block.has_slopes() ? first_tile : second_tile, first_element,
                    block.has_slopes() ? KEY_DIM : VALUE_DIM);
    }

    DEVICE void store() const {
        const Problem& problem = block.problem;
        const Rows& result = block.result(problem);
#pragma unroll
        for (u32 r = 0; r < LANE_ROWS; ++r) {
            float scale = factor(r);
            if (is_online_softmax()) {
                float total = softmax[r].total();
                scale = total == 0.0f ? 0.0f : scale / total;
                if (is_stored(r) && first_element == 0 && thread_id() % 4 == 0) {
                    problem.log_sums[problem.statistic(token(r), block.head)] = log_sum_of(softmax[r].maximum, total);
                }
            }
            u8* to = result.at(token(r), block.head) + (first_element + lane_column(0)) * size_of(block.type);
            i32 count = is_stored(r) ? (i32)(result.dim - first_element - lane_column(0)) : 0;
            if (block.aligned && block.type != F32) {
#pragma unroll
                for (u32 c = 0; c < SLICE / 4; c += 2) {
                    u32 pair = to_pair(block.type, sums.at[r][c] * scale, sums.at[r][c + 1] * scale);
                    if ((i32)column_step(c) < count) {
                        *(u32*)(to + 2 * column_step(c)) = pair;
                    }
                }
                continue;
            }
#pragma unroll
            for (u32 c = 0; c < SLICE / 4; ++c) {
                if ((i32)column_step(c) < count) {
                    store_element(block.type, to, column_step(c), sums.at[r][c] * scale);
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

    Warp warp(block, first_row + thread_id() / 32 * WARP_ROWS, first_element);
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

KERNEL(attend_portably, BLOCKS_PER_SM) {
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
