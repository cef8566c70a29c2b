// Multiplies codes by their scales, a vector of eight to a thread. Memory bandwidth limits it.
#include "formats.cuh"

STRUCT(RescaleParams);

KERNEL(rescale, 4) {
    u32 type = chosen(CODE_TYPE, p.code_type);
    u64 vectors_per_row = (p.width + 7) / 8;
    u64 blocks_per_row = div_u64(p.width + p.block_columns - 1, p.block_columns);
    for (u64 item = grid_thread(THREADS); item < p.rows * vectors_per_row; item += grid_size(THREADS)) {
        u64 row = div_u64(item, vectors_per_row);
        u64 column = (item - row * vectors_per_row) * 8;
        u64 at = row * p.width + column;
        u64 block = div_u64(column, p.block_columns);
        u64 left_in_block = (block + 1) * p.block_columns - column;
        u64 scale_index = div_u64(row, p.block_rows) * blocks_per_row + block;
        u32 count = (u32)min(p.width - column, 8ull);
        bool is_whole = type > BF16 && count == 8 && (u64)(p.codes + at) % 8 == 0;
        u64 bytes = is_whole ? *(const u64*)(p.codes + at) : 0;
        Floats<8> values = {};
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            if (i >= count) {
                break;
            }
            if (left_in_block-- == 0) {
                left_in_block = p.block_columns - 1;
                ++scale_index;
            }
            values[i] = is_whole      ? from_code(type, (u32)(bytes >> 8 * i) & 255)
                        : type > BF16 ? from_code(type, p.codes[at + i])
                                      : load_float(p.codes, type, at + i);
            if (p.block_scales) {
                values[i] *= load_float(p.block_scales, p.block_scale_type, scale_index);
            }
            if (p.column_scales) {
                values[i] *= load_float(p.column_scales, p.column_scale_type, column + i);
            }
        }
        store_vector(p.result + at * size_of(p.result_type), p.result_type, false, count, values);
    }
}
