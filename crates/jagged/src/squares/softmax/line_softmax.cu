// Softmax along the rows or the columns of squares, and its gradient.
//
// A group of 32 lanes shares a row, or takes 32 neighbouring columns, so its accesses coalesce either way. It passes
// over a line three times, of which only the first reaches memory. The number of accesses is the limit.
#include "squares.cuh"
#include "vectors.cuh"

constexpr u32 IN_FLIGHT = 8;
constexpr float LOG2_E = 1.44269504f;
// The first maximum is finite, so that minus infinity gives zero.
constexpr float LOWEST = -3.40282347e38f;

STRUCT(LineSoftmaxParams);

DEVICE bool is_backward(const LineSoftmaxParams& p) { return chosen(BACKWARD, p.backward); }

// Calls `each(at, value, gradient)` for the elements `first`, `first + step` and so on below `end`.
template <class Each>
DEVICE void for_each_element(const LineSoftmaxParams& p, u64 first, u64 step, u64 end, Each each) {
    u32 dtype = chosen(DTYPE, p.dtype);
    for (u64 batch = first; batch < end; batch += IN_FLIGHT * step) {
        Raw<4> values[IN_FLIGHT];
        Raw<4> gradients[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u64 at = batch + i * step;
            values[i] = load_vector<4>(p.values + at * size_of(dtype), dtype, false, at < end);
            gradients[i] = load_vector<4>(p.gradient + at * size_of(dtype), dtype, false, at < end && is_backward(p));
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (batch + i * step < end) {
                each(batch + i * step, values[i].get(dtype, 0), gradients[i].get(dtype, 0));
            }
        }
    }
}

// This lane has those elements of a line, and `group` has all of it.
DEVICE void softmax_line(const LineSoftmaxParams& p, Group group, u64 first, u64 step, u64 end) {
    float maximum = LOWEST;
    if (!is_backward(p)) {
        for_each_element(p, first, step, end, [&](u64, float value, float) { maximum = fmax(maximum, value); });
        for (u32 distance = 1; distance < group.lanes; distance *= 2) {
            maximum = fmax(maximum, as_float(shfl_xor(group.among, as_bits(maximum), distance)));
        }
    }
    auto weight = [&](float value) { return fast_exp2((value - maximum) * LOG2_E); };
    float sum = 0;
    for_each_element(p, first, step, end, [&](u64, float value, float gradient) {
        sum += is_backward(p) ? value * gradient : weight(value);
    });
    sum = group.sum(sum);
    for_each_element(p, first, step, end, [&](u64 at, float value, float gradient) {
        u32 dtype = chosen(DTYPE, p.dtype);
        Floats<4> result = {{is_backward(p) ? value * (gradient - sum) : fast_div(weight(value), sum)}};
        store_vector(p.result + at * size_of(dtype), dtype, false, 1, result);
    });
}

DEVICE void softmax_band(const LineSoftmaxParams& p, Square square, u64 first, u64 end) {
    u32 lane = thread_id() % 32;
    u64 side = square.side;
    // Each 32 columns belong to the band with the number of their first.
    for (u64 line = p.by_columns ? (first + 31) / 32 * 32 : first; line < end; line += p.by_columns ? 32 : 1) {
        if (!p.by_columns) {
            u64 start = square.start + line * side;
            softmax_line(p, Group::apart(32), start + lane, 32, start + side);
        } else if (line + lane < side) {
            softmax_line(p, Group::apart(1), square.start + line + lane, side, square.start + side * side);
        }
    }
}

KERNEL(line_softmax, 8) {
    p.squares.check(p.checks);
    p.squares.for_each_band([&](Square square, u64 first, u64 end) { softmax_band(p, square, first, end); });
}
