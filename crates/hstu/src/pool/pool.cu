// Softmax attention of one query over each sequence, and its gradients.
//
// A block takes one head of one sequence. Its groups of `LANES` lanes take the keys in turn, `UNROLL` at a time, and
// merge their sums in the end. Each row is read once, so memory bandwidth is the limit.
//
// A long sequence is cut into pieces of `PIECE` tokens. An earlier, "helping" launch of the same kernel takes all but
// the first, and leaves their sums as partials. At most one such piece starts between two multiples of `PIECE`, so that
// launch has a block and a partial for each multiple and head.
#include "pdl.cuh"
#include "rows.cuh"
#include "segments/checks.cuh"
#include "softmax.cuh"

constexpr u32 GROUPS = THREADS / LANES;
constexpr u32 UNROLL = 4;
static_assert(PIECE % (UNROLL * GROUPS) == 0, "no turn crosses the end of a piece");

typedef Floats<LANE_ELEMENTS> Part;

STRUCT(PoolOperands);
STRUCT(PoolPartial);
STRUCT(PoolParams);

// This lane's part of one head's rows.
struct Lane {
    u32 type;
    bool aligned;
    u32 head;

    DEVICE Lane(const PoolParams& p, u32 head)
        : type(chosen(DTYPE, p.operands.dtype)), aligned(chosen(ALIGNED, p.aligned)), head(head) {}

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

    DEVICE Turn(const PoolOperands& operands, const Lane& lane, u32 first, u32 end) {
#pragma unroll
        for (u32 i = 0; i < UNROLL; ++i) {
            keys[i] = lane.fetch(operands.keys, min(token(first, i), end - 1));
            values[i] =
                chosen(TIED, operands.tied) ? keys[i] : lane.fetch(operands.values, min(token(first, i), end - 1));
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

// One block's tokens of one head.
struct Item {
    Lane lane;
    u32 sequence;
    u32 begin;
    u32 end;
    // Where a helping block leaves its sums.
    PoolPartial* partial;

    DEVICE static u64 count(const PoolParams& p) {
        return (u64)(p.is_helping ? p.windows : p.operands.queries.tokens) * p.operands.heads;
    }

    DEVICE Item(const PoolParams& p, u64 number) : lane(p, 0), partial(p.partials + number) {
        const PoolOperands& operands = p.operands;
        u32 own = (u32)div_u64(number, operands.heads);
        lane.head = (u32)(number - (u64)own * operands.heads);
        u32 window = own * PIECE;
        auto starts_before = [&](u32 at) { return p.offsets[at] < window; };
        sequence = p.is_helping ? last_where(0, operands.queries.tokens - 1, starts_before) : own;
        Span span = p.checks.span(p.offsets, sequence, operands.keys.tokens);
        begin = span.begin;
        end = span.end;
        if (p.is_helping) {
            begin = begin < window ? begin + (window - begin + PIECE - 1) / PIECE * PIECE : end;
            end = min(end, begin + PIECE);
            if (thread_id() == 0) {
                partial->sequence = begin < end ? sequence : ~0u;
            }
        }
    }

    // Calls `take` with the first token of each turn, but `merge` in one group with the partial of a piece that has
    // one. Only bad offsets leave a later piece without.
    template <class Take, class Merge> DEVICE void run(const PoolParams& p, Take take, Merge merge) const {
        for (u32 start = begin; start < end; start += PIECE) {
            if (start > begin) {
                grid_dependency_wait();
                const PoolPartial& helped = p.partials[(u64)(start / PIECE) * p.operands.heads + lane.head];
                if (helped.sequence == sequence) {
                    if (Lane::group() == 0) {
                        merge(helped, ((const Part*)helped.elements)[thread_id()]);
                    }
                    continue;
                }
            }
            for (u32 first = start; first < min(end, start + PIECE); first += UNROLL * GROUPS) {
                take(first);
            }
        }
    }

    DEVICE Part& own_elements() const { return ((Part*)partial->elements)[thread_id()]; }
};

// The values so far, weighted by `exp2(score - maximum)`, and the sum of those weights.
struct WeightedSum {
    Part values = {};
    float maximum = minus_infinity();
    float sum = 0.0f;

    DEVICE void raise_maximum(float score) {
        float earlier = maximum;
        maximum = fmax(maximum, score);
        float factor = fast_exp2(earlier - finite_or_zero(maximum));
        values = scaled(factor, values);
        sum *= factor;
    }

    // Adds values and their sum of weights, both relative to a score that is no more than the maximum.
    DEVICE void add(float score, const Part& more, float weights) {
        float factor = fast_exp2(score - finite_or_zero(maximum));
        values = scaled(factor, more, values);
        sum = fma(factor, weights, sum);
    }
};

KERNEL(pool_forward, 4) {
    SHARED Part outputs[GROUPS][LANES];
    SHARED float maxima[GROUPS];
    SHARED float sums[GROUPS];
    const PoolOperands& operands = p.operands;
    if (p.is_helping) {
        launch_dependents();
    }
    for (u64 number = block_id(); number < Item::count(p); number += block_count()) {
        Item item(p, number);
        const Lane& lane = item.lane;
        if (p.is_helping && item.begin >= item.end) {
            continue;
        }
        Part query = scaled(operands.alpha * LOG2_E, lane.load(operands.queries, item.sequence));
        WeightedSum output;
        auto take = [&](u32 first) {
            Turn turn(operands, lane, first, item.end);
            float scores[UNROLL];
            float largest = minus_infinity();
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                float score = dot(query, lane.widen(turn.keys[i]));
                scores[i] = Turn::token(first, i) < item.end ? score : minus_infinity();
                largest = fmax(largest, scores[i]);
            }
            output.raise_maximum(largest);
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                output.add(scores[i], lane.widen(turn.values[i]), 1.0f);
            }
        };
        item.run(p, take, [&](const PoolPartial& partial, const Part& values) {
            output.raise_maximum(partial.maximum);
            output.add(partial.maximum, values, partial.sum);
        });

        outputs[Lane::group()][thread_id() % LANES] = output.values;
        if (thread_id() % LANES == 0) {
            maxima[Lane::group()] = output.maximum;
            sums[Lane::group()] = output.sum;
        }
        sync_block();
        if (Lane::group() == 0) {
            float largest = output.maximum;
            for (u32 group = 1; group < GROUPS; ++group) {
                largest = fmax(largest, maxima[group]);
            }
            output.raise_maximum(largest);
            for (u32 group = 1; group < GROUPS; ++group) {
                output.add(maxima[group], outputs[group][thread_id()], sums[group]);
            }
            if (p.is_helping) {
                item.own_elements() = output.values;
            } else {
                lane.store(operands.output, item.sequence,
                           scaled(output.sum == 0.0f ? 0.0f : 1.0f / output.sum, output.values));
            }
        }
        if (thread_id() == 0 && p.is_helping) {
            item.partial->maximum = output.maximum;
            item.partial->sum = output.sum;
        } else if (thread_id() == 0) {
            operands.log_sums[(u64)lane.head * operands.queries.tokens + item.sequence] =
                log_sum_of(output.maximum, output.sum);
        }
        sync_block();
    }
    grid_dependency_wait();
}

DEVICE void zero_unused_rows(const PoolParams& p, const Rows& result) {
    const PoolOperands& operands = p.operands;
    u32 first = (u32)clamp<i64>(p.offsets[0], 0, result.tokens);
    u32 last = (u32)clamp<i64>(p.offsets[operands.queries.tokens], 0, result.tokens);
    if (first > 0 || last < result.tokens) {
        result.zero(operands.dtype, operands.heads, 0, first, grid_thread(THREADS), grid_size(THREADS));
        result.zero(operands.dtype, operands.heads, last, result.tokens, grid_thread(THREADS), grid_size(THREADS));
    }
}

KERNEL(pool_backward, 3) {
    SHARED Part query_gradients[GROUPS][LANES];
    const PoolOperands& operands = p.operands;
    if (p.is_helping) {
        launch_dependents();
    }
    for (u64 number = block_id(); number < Item::count(p); number += block_count()) {
        Item item(p, number);
        const Lane& lane = item.lane;
        if (p.is_helping && item.begin >= item.end) {
            continue;
        }
        Part query = lane.load(operands.queries, item.sequence);
        Part gradient = lane.load(operands.output_gradient, item.sequence);
        float delta = dot(gradient, lane.load(operands.output, item.sequence));
        float shift =
            LOG2_E * finite_or_zero(operands.log_sums[(u64)lane.head * operands.queries.tokens + item.sequence]);
        Part query_gradient = {};
        auto take = [&](u32 first) {
            Turn turn(operands, lane, first, item.end);
#pragma unroll
            for (u32 i = 0; i < UNROLL; ++i) {
                u32 token = Turn::token(first, i);
                Part key = lane.widen(turn.keys[i]);
                float weight = fast_exp2(fma(dot(query, key), operands.alpha * LOG2_E, -shift));
                float slope = operands.alpha * weight * (dot(gradient, lane.widen(turn.values[i])) - delta);
                if (token >= item.end) {
                    continue;
                }
                query_gradient = scaled(slope, key, query_gradient);
                if (chosen(TIED, operands.tied)) {
                    lane.store(operands.key_gradient, token, scaled(slope, query, scaled(weight, gradient)));
                } else {
                    lane.store(operands.key_gradient, token, scaled(slope, query));
                    lane.store(operands.value_gradient, token, scaled(weight, gradient));
                }
            }
        };
        item.run(p, take,
                 [&](const PoolPartial&, const Part& more) { query_gradient = scaled(1.0f, more, query_gradient); });

        query_gradients[Lane::group()][thread_id() % LANES] = query_gradient;
        sync_block();
        if (Lane::group() == 0) {
            for (u32 group = 1; group < GROUPS; ++group) {
                query_gradient = scaled(1.0f, query_gradients[group][thread_id()], query_gradient);
            }
            if (p.is_helping) {
                item.own_elements() = query_gradient;
            } else {
                lane.store(operands.query_gradient, item.sequence, query_gradient);
            }
        }
        sync_block();
    }
    grid_dependency_wait();
    if (!p.is_helping) {
        zero_unused_rows(p, operands.key_gradient);
        zero_unused_rows(p, operands.value_gradient);
    }
}
