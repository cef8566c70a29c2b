// Makes squares element by element, and pads them. A group of 32 lanes takes a row at a time. Rows start anywhere, so a
// lane moves one element per access, and the number of accesses is the limit.
#include "squares.cuh"

STRUCT(FillParams);
STRUCT(PadParams);

DEVICE Vec128 vector_of(u64 bits) { return {{(u32)bits, (u32)(bits >> 32), 0, 0}}; }

KERNEL(fill_squares, 8) {
    p.squares.check(p.checks);
    u32 size = p.element_bytes;
    p.squares.for_each_band([&](Square square, u64 first, u64 end) {
        for (u64 row = first; row < end; ++row) {
            for (u64 column = thread_id() % 32; column < square.side; column += 32) {
                u64 byte = (square.start + row * square.side + column) * size;
                Vec128 value;
                if (p.formula == Formula::Subtract) {
                    Vec128 minuend = load_vec128(p.values + (square.source + row) * size, size);
                    Vec128 subtrahend = load_vec128(p.values + (square.source + column + 1) * size, size);
                    Vec128 negated = combine_vec128(p.dtype, true, subtrahend, vector_of(p.minus_one));
                    value = combine_vec128(p.dtype, false, minuend, negated);
                } else {
                    value = load_vec128(p.dense + (square.segment * p.per_segment + row * p.pitch + column) * size, size);
                }
                if (p.formula == Formula::Multiply) {
                    value = combine_vec128(p.dtype, true, value, load_vec128(p.values + byte, size));
                }
                store_vec128(p.result + byte, size, value);
            }
        }
    });
}

KERNEL(pad_squares, 8) {
    p.squares.check(p.checks);
    u32 size = p.element_bytes;
    for (u64 at = grid_thread(THREADS) / 32; at < p.squares.offsets.segments * p.length; at += grid_size(THREADS) / 32) {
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
