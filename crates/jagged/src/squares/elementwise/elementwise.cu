// Makes squares element by element, and pads them. A group of 32 lanes takes whole rows. Rows start anywhere, so a
// lane moves one element per access, and the number of accesses is the limit.
#include "squares.cuh"

constexpr u32 IN_FLIGHT = 4;

STRUCT(FillParams);
STRUCT(PadParams);

DEVICE Vec128 vector_of(u64 bits) { return {{(u32)bits, (u32)(bits >> 32), 0, 0}}; }

// The square's element `at`, in row-major order.
DEVICE Vec128 element_of(const FillParams& p, Square square, u64 at) {
    u32 size = chosen(ELEMENT_BYTES, p.element_bytes);
    u32 formula = chosen(FORMULA, p.formula);
    u64 row = at;
    u64 column = pop_digit(row, square.side);
    if (formula == Formula::Subtract) {
        Vec128 minuend = load_vec128(p.values + (square.source + row) * size, size);
        Vec128 subtrahend = load_vec128(p.values + (square.source + column + 1) * size, size);
        Vec128 negated = combine_vec128(chosen(DTYPE, p.dtype), true, subtrahend, vector_of(p.minus_one));
        return combine_vec128(chosen(DTYPE, p.dtype), false, minuend, negated);
    }
    Vec128 dense = load_vec128(p.dense + (square.segment * p.per_segment + row * p.pitch + column) * size, size);
    if (formula == Formula::Unpad) {
        return dense;
    }
    return combine_vec128(chosen(DTYPE, p.dtype), true, dense,
                          load_vec128(p.values + (square.start + at) * size, size));
}

KERNEL(fill_squares, 8) {
    p.squares.check(p.checks);
    u32 size = chosen(ELEMENT_BYTES, p.element_bytes);
    p.squares.for_each_band([&](Square square, u64 first_row, u64 end_row) {
        u64 end = end_row * square.side;
        for (u64 first = first_row * square.side + thread_id() % 32; first < end; first += IN_FLIGHT * 32) {
            Vec128 elements[IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                elements[i] = element_of(p, square, min(first + i * 32, end - 1));
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                if (first + i * 32 < end) {
                    store_vec128(p.result + (square.start + first + i * 32) * size, size, elements[i]);
                }
            }
        }
    });
}

KERNEL(pad_squares, 8) {
    p.squares.check(p.checks);
    u32 size = chosen(ELEMENT_BYTES, p.element_bytes);
    for (u64 at = grid_thread(THREADS) / 32; at < p.squares.offsets.segments * p.length;
         at += grid_size(THREADS) / 32) {
        u64 segment = at;
        u64 row = pop_digit(segment, p.length);
        Square square = p.squares[segment];
        u64 copied = row < square.side ? square.side : 0;
        for (u64 column = thread_id() % 32; column < p.length; column += 32) {
            Vec128 value = column < copied ? load_vec128(p.values + (square.start + row * copied + column) * size, size)
                                           : vector_of(p.filler);
            store_vec128(p.result + (at * p.length + column) * size, size, value);
        }
    }
}
