// Cuts a matrix into blocks of columns, and lays those end to end. A thread fills 16 bytes of the result, with one load
// if they come from one aligned address. Memory bandwidth is the limit.
#include "segments/checks.cuh"
#include "vec128.cuh"

STRUCT(RecatParams);

// Elements that are contiguous in both the matrix and the result. `start` is their index in the matrix.
struct Stretch {
    u64 start;
    u64 length;
};

DEVICE Stretch stretch_at(const RecatParams& p, u64 element) {
    u32 block = last_where(0, (u32)p.widths.len - 1, [&](u32 i) { return p.starts[i] * p.rows <= element; });
    u64 start = clamp<i64>(p.starts[block], 0, p.width - 1);
    u64 width = clamp<i64>(p.widths[block], 1, p.width - start);
    u64 inside = element - start * p.rows;
    u64 row = div_u64(inside, width);
    u64 column = inside - row * width;
    return {min(row, p.rows - 1) * p.width + start + column, width - column};
}

KERNEL(recat_columns, 1) {
    for (u64 i = grid_thread(THREADS); i < p.widths.len; i += grid_size(THREADS)) {
        if (i == 0) {
            p.checks.equals(p.starts, 0, 0);
        }
        i64 start = p.checks.within(p.starts, i, p.starts[i], 0, p.width);
        i64 end = start + p.checks.within(p.widths, i, p.widths[i], 0, p.width - start);
        if (i + 1 == p.widths.len) {
            p.checks.equals(p.widths, i, p.width - start);
        }
        if (i + 1 < p.starts.len) {
            p.checks.equals(p.starts, i + 1, end);
        }
    }
    u64 per_thread = VECTOR_BYTES / p.element_bytes;
    u64 count = p.rows * p.width;
    for (u64 first = grid_thread(THREADS) * per_thread; first < count; first += grid_size(THREADS) * per_thread) {
        for (u64 element = first; element < min(first + per_thread, count);) {
            Stretch stretch = stretch_at(p, element);
            const u8* from = p.from + stretch.start * p.element_bytes;
            u64 length = min(stretch.length, min(first + per_thread, count) - element);
            u32 access_bytes = length == per_thread && (u64)from % VECTOR_BYTES == 0 ? VECTOR_BYTES : p.element_bytes;
            for (u32 byte = 0; byte < length * p.element_bytes; byte += access_bytes) {
                store_vec128(p.to + element * p.element_bytes + byte, access_bytes,
                             load_vec128(from + byte, access_bytes));
            }
            element += length;
        }
    }
}
