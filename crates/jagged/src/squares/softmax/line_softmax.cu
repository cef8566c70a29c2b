// Softmax along the rows or the columns of squares, and its gradient.
//
// A group of 32 lanes shares a row, or takes 32 neighbouring columns, so its accesses coalesce either way. It passes
// over a line three times, of which only the first reaches memory. The number of accesses is the limit.
#include "squares.cuh"
#include "vectors.cuh"

constexpr float LOG2_E = 1.44269504f;
// The first maximum is finite, so that minus infinity gives zero.
constexpr float LOWEST = -3.40282347e38f;

STRUCT(LineSoftmaxParams);

// This lane has the elements `first`, `first + step` and so on below `end`, and `group` the whole line.
DEVICE void softmax_line(const LineSoftmaxParams& p, u32 dtype, Group group, u64 first, u64 step, u64 end) {
    auto read = [&](const u8* from, u64 at) { return load_floats<4>(from + at * size_of(dtype), dtype, false, 1)[0]; };
    float maximum = LOWEST;
    if (!p.backward) {
#pragma unroll 4
        for (u64 at = first; at < end; at += step) {
            maximum = fmax(maximum, read(p.values, at));
        }
        for (u32 distance = 1; distance < group.lanes; distance *= 2) {
            maximum = fmax(maximum, as_float(shfl_xor(group.among, as_bits(maximum), distance)));
        }
    }
    auto weight = [&](float value) { return fast_exp2((value - maximum) * LOG2_E); };
    float sum = 0;
#pragma unroll 4
    for (u64 at = first; at < end; at += step) {
        float value = read(p.values, at);
        sum += p.backward ? value * read(p.gradient, at) : weight(value);
    }
    sum = group.sum(sum);
#pragma unroll 4
    for (u64 at = first; at < end; at += step) {
        float value = read(p.values, at);
        Floats<4> result = {{p.backward ? value * (read(p.gradient, at) - sum) : fast_div(weight(value), sum)}};
        store_vector(p.result + at * size_of(dtype), dtype, false, 1, result);
    }
}

DEVICE void softmax_band(const LineSoftmaxParams& p, u32 dtype, Square square, u64 first, u64 end) {
    u32 lane = thread_id() % 32;
    u64 side = square.side;
    // Each 32 columns belong to the band with the number of their first.
    for (u64 line = p.by_columns ? (first + 31) / 32 * 32 : first; line < end; line += p.by_columns ? 32 : 1) {
        if (!p.by_columns) {
            u64 start = square.start + line * side;
            softmax_line(p, dtype, Group::apart(32), start + lane, 32, start + side);
        } else if (line + lane < side) {
            softmax_line(p, dtype, Group::apart(1), square.start + line + lane, side, square.start + side * side);
        }
    }
}

KERNEL(line_softmax, 8) {
    p.squares.check(p.checks);
    p.squares.for_each_band([&](Square square, u64 first, u64 end) { softmax_band(p, p.dtype, square, first, end); });
}
