// Three small reductions around the attention kernels, in grid-stride loops. Memory bandwidth is the limit.
#include "problem.cuh"

STRUCT(SumParams);

// A thread per summary.
KERNEL(summarize_intervals, 1) {
    const MaskRule& rule = p.rule;
    u32 chunks = (p.queries.tokens + SUMMARY_TOKENS - 1) / SUMMARY_TOKENS;
    u64 count = (u64)(rule.summaries_per_head ? p.heads : min(p.heads, 1u)) * chunks * rule.intervals;
    for (u64 i = grid_thread(THREADS); i < count; i += grid_size(THREADS)) {
        u32 first = i / rule.intervals % chunks * SUMMARY_TOKENS;
        ListedMask listed = {rule, 0, (u32)(i / rule.intervals / chunks)};
        IntervalSummary summary = {UNLIMITED, 0, 0, UNLIMITED};
#pragma unroll 8
        for (u32 step = 0; step < SUMMARY_TOKENS; ++step) {
            Interval keys = listed.interval(min(first + step, p.queries.tokens - 1), i % rule.intervals);
            if (!keys.is_empty()) {
                summary.any_begin = min(summary.any_begin, keys.begin);
                summary.any_end = max(summary.any_end, keys.end);
            }
            summary.all_begin = max(summary.all_begin, keys.begin);
            summary.all_end = min(summary.all_end, keys.end);
        }
        rule.summaries[i] = summary;
    }
}

// A group of lanes per row of the output.
KERNEL(find_deltas, 1) {
    Group group = Group::apart(DELTA_LANES);
    u64 count = (u64)p.queries.tokens * p.heads;
    for (u64 row = grid_thread(THREADS) / DELTA_LANES; row < count; row += grid_size(THREADS) / DELTA_LANES) {
        u32 token = (u32)div_u64(row, p.heads);
        u32 head = (u32)(row - (u64)token * p.heads);
        float sum = 0.0f;
        for (u32 column = 8 * group.rank(); column < p.output.dim; column += 8 * DELTA_LANES) {
            u32 byte = column * size_of(p.dtype);
            i32 rest = p.output.dim - column;
            Floats<8> output = load_floats<8>(p.output.at(token, head) + byte, p.dtype, false, rest);
            Floats<8> gradient = load_floats<8>(p.output_gradient.at(token, head) + byte, p.dtype, false, rest);
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                sum = fma(output[i], gradient[i], sum);
            }
        }
        sum = group.sum(sum);
        if (group.rank() == 0) {
            u64 at = p.statistic(token, head);
            p.deltas[at] = (sum - (p.log_sum_gradient ? p.log_sum_gradient[at] : 0.0f)) / p.scale;
        }
    }
}

// A thread per sum.
KERNEL(sum_heads, 1) {
    for (u64 i = grid_thread(THREADS); i < p.count; i += grid_size(THREADS)) {
        u64 first = i + div_u64(i, p.per_head) * p.per_head * ((u64)p.heads - 1);
        float sum = 0.0f;
        for (u32 head = 0; head < p.heads; ++head) {
            sum += load_element(p.dtype, p.terms + (first + head * p.per_head) * size_of(p.dtype), 0);
        }
        store_element(p.dtype, p.sums + i * size_of(p.dtype), 0, sum);
    }
}
