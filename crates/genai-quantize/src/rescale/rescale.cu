// Multiplies codes by their scales, eight to a thread. Memory limits it.
#include "formats.cuh"

struct Rescale {
    const u8* codes;
    const u8* scales;
    const u8* column_scales;
    u8* result;
    u64 rows;
    u64 width;
    u64 block[2];
    u32 types[4];
};

UNTYPED_KERNEL(rescale, 256, 4, Rescale) {
    u32 type = chosen(TYPE, p.types[0]);
    u64 runs = (p.width + 7) / 8;
    u64 across = div_u64(p.width + p.block[1] - 1, p.block[1]);
    for (u64 item = grid_thread(256); item < p.rows * runs; item += grid_size(256)) {
        u64 row = div_u64(item, runs);
        u64 column = (item - row * runs) * 8;
        u64 at = row * p.width + column;
        u64 block = div_u64(column, p.block[1]);
        u64 left = (block + 1) * p.block[1] - column;
        u64 scale_at = div_u64(row, p.block[0]) * across + block;
        u32 count = (u32)min(p.width - column, 8ull);
        bool is_whole = type > BF16 && count == 8 && (u64)(p.codes + at) % 8 == 0;
        u64 bytes = is_whole ? *(const u64*)(p.codes + at) : 0;
        Floats<8> values = {};
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            if (i >= count) {
                break;
            }
            if (left-- == 0) {
                left = p.block[1] - 1;
                ++scale_at;
            }
            values[i] = is_whole      ? from_code(type, (u32)(bytes >> 8 * i) & 255)
                        : type > BF16 ? from_code(type, p.codes[at + i])
                                      : load_float(p.codes, type, at + i);
            if (p.scales) {
                values[i] *= load_float(p.scales, p.types[1], scale_at);
            }
            if (p.column_scales) {
                values[i] *= load_float(p.column_scales, p.types[2], column + i);
            }
        }
        store_vector(p.result + at * size_of(p.types[3]), p.types[3], false, count, values);
    }
}
