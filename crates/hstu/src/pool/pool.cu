// Softmax attention of one query over each sequence, and its gradients.
//
// A block takes one head of one sequence. Its groups of `LANES` lanes take the keys in turn, `UNROLL` at a time, and
// merge their sums in the end. Each row is read once, so memory bandwidth is the limit.
#include "rows.cuh"
#include "segments/checks.cuh"
#include "softmax.cuh"

constexpr u32 GROUPS = THREADS / LANES;
constexpr u32 UNROLL = 4;

typedef Floats<LANE_ELEMENTS> Part;

STRUCT(PoolParams);

// This lane's part of one head's rows.
struct Lane {
    u32 type;
    bool aligned;
    u32 head;

    DEVICE static u32 group() { return thread_id() / LANES; }
    DEVICE static u32 first_element() { return thread_id() % LANES * LANE_ELEMENTS; }

    DEVICE Raw<LANE_ELEMENTS> fetch(const Rows& rows, u32 token) const {
        const u8* from = rows.at(token, head) + first_element() * size_of(type);
        return load_vector<LANE_ELEMENTS>(from, type, aligned, (i32)(rows.dim - first_element()));
    }

    DEVICE Part widen(const Raw<LANE_ELEMENTS>& raw) const {
        Part part;
#pragma unroll
        for (u32 i = 0; i < LANE_ELEMENTS; ++i) {
            part[i] = raw.get(type, i);
        }
        return part;
    }

    DEVICE Part load(const Rows& rows, u32 token) const { return widen(fetch(rows, token)); }

    DEVICE void store(const Rows& rows, u32 token, const Part& part) const {
        u8* to = rows.at(token, head) + first_element() * size_of(type);
        store_vector(to, type, aligned, (i32)(rows.dim - first_element()), part);
    }
};

// The keys and values that a group takes in one turn. Those past the sequence repeat its last.
struct Turn {
    Raw<LANE_ELEMENTS> keys[UNROLL];
    Raw<LANE_ELEMENTS> values[UNROLL];

    DEVICE static u32 token(u32 first, u32 i) { return first + i * GROUPS + Lane::group(); }

    DEVICE Turn(const PoolParams& p, const Lane& lane, u32 first, u32 end) {
#pragma unroll
        for (u32 i = 0; i < UNROLL; ++i) {
            keys[i] = lane.fetch(p.keys, min(token(first, i), end - 1));
            values[i] = chosen(TIED, p.tied) ? keys[i] : lane.fetch(p.values, min(token(first, i), end - 1));
        }
    }
};

// Over a whole row. The whole warp calls this.
DEVICE float dot(const Part& a, const Part& b) {
    float sum = 0.0f;
#pragma unroll
    for (u32 i = 0; i < LANE_ELEMENTS; ++i) {
        sum = fma(a[i], b[i], sum);
    }
    return Group::together(LANES).sum(sum);
}

// `factor * part + addend`.
DEVICE Part scaled(float factor, const Part& part, Part addend = {}) {
#pragma unroll
    for (u32 i = 0; i < LANE_ELEMENTS; ++i) {
        addend[i] = fma(factor, part[i], addend[i]);
    }
    return addend;
}

KERNEL(pool_forward, 4) {
    SHARED Part outputs[GROUPS][LANES];
    SHARED float maxima[GROUPS];
    SHARED float sums[GROUPS];
    for (u64 item = block_id(); item < (u64)p.queries.tokens * p.heads; item += block_count()) {
        u32 sequence = (u32)div_u64(item, p.heads);
        Lane lane = {chosen(DTYPE, p.dtype), chosen(ALIGNED, p.aligned) != 0, (u32)(item - (u64)sequence * p.heads)};
        Span span = p.checks.span(p.offsets, sequence, p.keys.tokens);
        Part query = scaled(p.alpha * LOG2_E, lane.load(p.queries, sequence));
        Part output = {};
        float maximum = minus_infinity();
        float sum = 0.0f;
        for (u32 first = span.begin; first < span.end; first += UNROLL * GROUPS) {
            Turn turn(p, lane, first, span.end);
            float scores[UNROLL];
            float earlier = maximum;
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                float score = dot(query, lane.widen(turn.keys[i]));
                scores[i] = Turn::token(first, i) < span.end ? score : minus_infinity();
                maximum = fmax(maximum, scores[i]);
            }
            float factor = fast_exp2(earlier - finite_or_zero(maximum));
            output = scaled(factor, output);
            sum *= factor;
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                float weight = fast_exp2(scores[i] - finite_or_zero(maximum));
                output = scaled(weight, lane.widen(turn.values[i]), output);
                sum += weight;
            }
        }
        outputs[Lane::group()][thread_id() % LANES] = output;
        if (thread_id() % LANES == 0) {
            maxima[Lane::group()] = maximum;
            sums[Lane::group()] = sum;
        }
        sync_block();
        if (Lane::group() == 0) {
            for (u32 group = 1; group < GROUPS; ++group) {
                maximum = fmax(maximum, maxima[group]);
            }
            output = {};
            sum = 0.0f;
            for (u32 group = 0; group < GROUPS; ++group) {
                float factor = fast_exp2(maxima[group] - finite_or_zero(maximum));
                output = scaled(factor, outputs[group][thread_id()], output);
                sum = fma(factor, sums[group], sum);
            }
            lane.store(p.output, sequence, scaled(sum == 0.0f ? 0.0f : 1.0f / sum, output));
            if (thread_id() == 0) {
                p.log_sums[(u64)lane.head * p.queries.tokens + sequence] = log_sum_of(maximum, sum);
            }
        }
        sync_block();
    }
}

DEVICE void zero_unused_rows(const PoolParams& p, const Rows& result) {
    u32 first = (u32)clamp<i64>(p.offsets[0], 0, result.tokens);
    u32 last = (u32)clamp<i64>(p.offsets[p.queries.tokens], 0, result.tokens);
    if (first > 0 || last < result.tokens) {
        result.zero(p.dtype, p.heads, 0, first, grid_thread(THREADS), grid_size(THREADS));
        result.zero(p.dtype, p.heads, last, result.tokens, grid_thread(THREADS), grid_size(THREADS));
    }
}

KERNEL(pool_backward, 3) {
    SHARED Part query_gradients[GROUPS][LANES];
    for (u64 item = block_id(); item < (u64)p.queries.tokens * p.heads; item += block_count()) {
        u32 sequence = (u32)div_u64(item, p.heads);
        Lane lane = {chosen(DTYPE, p.dtype), chosen(ALIGNED, p.aligned) != 0, (u32)(item - (u64)sequence * p.heads)};
        Span span = p.checks.span(p.offsets, sequence, p.keys.tokens);
        Part query = lane.load(p.queries, sequence);
        Part gradient = lane.load(p.output_gradient, sequence);
        float delta = dot(gradient, lane.load(p.output, sequence));
        float shift = LOG2_E * finite_or_zero(p.log_sums[(u64)lane.head * p.queries.tokens + sequence]);
        Part query_gradient = {};
        for (u32 first = span.begin; first < span.end; first += UNROLL * GROUPS) {
            Turn turn(p, lane, first, span.end);
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                u32 token = Turn::token(first, i);
                Part key = lane.widen(turn.keys[i]);
                float weight = fast_exp2(fma(dot(query, key), p.alpha * LOG2_E, -shift));
                float slope = p.alpha * weight * (dot(gradient, lane.widen(turn.values[i])) - delta);
                if (token >= span.end) {
                    continue;
                }
                query_gradient = scaled(slope, key, query_gradient);
                if (chosen(TIED, p.tied)) {
                    lane.store(p.key_gradient, token, scaled(slope, query, scaled(weight, gradient)));
                } else {
                    lane.store(p.key_gradient, token, scaled(slope, query));
                    lane.store(p.value_gradient, token, scaled(weight, gradient));
                }
            }
        }
        query_gradients[Lane::group()][thread_id() % LANES] = query_gradient;
        sync_block();
        if (Lane::group() == 0) {
            for (u32 group = 1; group < GROUPS; ++group) {
                query_gradient = scaled(1.0f, query_gradients[group][thread_id()], query_gradient);
            }
            lane.store(p.query_gradient, sequence, query_gradient);
        }
        sync_block();
    }
    zero_unused_rows(p, p.key_gradient);
    zero_unused_rows(p, p.value_gradient);
}
