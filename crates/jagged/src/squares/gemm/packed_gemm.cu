// A GEMM per segment, of which one matrix is packed: its pitch is the length of a segment.
//
// Blocks take turns at a segment's tiles. Most packed rows are not aligned, and their narrow accesses are the limit.
#include "gemm_tile.cuh"

STRUCT(DevicePart);
STRUCT(PackedGemmParams);

DEVICE DeviceOperand operand_at(u8* data, u64 pitch) {
    DeviceOperand operand = {};
    operand.data = data;
    operand.pitch = pitch;
    operand.aligned = ((u64)data | pitch) % 16 == 0;
    return operand;
}

// The elements of a matrix, or more than any tensor has.
DEVICE u64 elements_of(u64 rows, u64 columns) {
    return (float)rows * (float)columns < 2e18f ? rows * columns : 1ull << 61;
}

KERNEL(packed_gemm, 4) {
    SHARED FourWords memory[4 * TILE_BYTES / 16];
    u8* tiles = (u8*)memory;
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 unknown = chosen(UNKNOWN, p.unknown);
    u32 size = size_of(dtype);
    p.packed.offsets.check(p.checks, THREADS);
    p.by_rows.offsets.check(p.checks, THREADS);
    p.by_columns.offsets.check(p.checks, THREADS);

    for (u64 item = block_id(); item < p.packed.offsets.segments * p.splits; item += block_count()) {
        u64 segment = item;
        u64 split = pop_digit(segment, p.splits);
        Range elements = p.packed.offsets[segment];
        Range rows = p.by_rows.offsets[segment];
        Range columns = p.by_columns.offsets[segment];
        u64 due = elements_of(rows.length, columns.length);
        if (elements.length != due && split == 0 && thread_id() == 0) {
            const Ints& list = p.packed.offsets.list;
            p.checks.report(Violation::Exactly, list.name, segment + 1, list[segment + 1], elements.start + due);
        }
        if (elements.length != due || due == 0 || p.width == 0) {
            continue;
        }

        u64 pitch = p.width * size;
        DeviceOperand packed = operand_at(p.packed.data + elements.start * size, columns.length * size);
        DeviceOperand by_rows = operand_at(p.by_rows.data + rows.start * pitch, pitch);
        DeviceOperand by_columns = operand_at(p.by_columns.data + columns.start * pitch, pitch);
        u64 live_rows = min(rows.length, p.max_length);
        u64 live_columns = min(columns.length, p.max_length);
        bool makes_packed = unknown == Unknown::Packed;
        bool is_transposed = unknown == Unknown::ByColumns;
        DeviceOperand a = makes_packed ? by_rows : packed;
        DeviceOperand b = is_transposed ? by_rows : by_columns;
        DeviceOperand c = makes_packed ? packed : is_transposed ? by_columns : by_rows;
        u64 m = is_transposed ? live_columns : live_rows;
        u64 n = makes_packed ? live_columns : p.width;
        u64 k = makes_packed ? p.width : is_transposed ? live_rows : live_columns;

        u64 strips = (n + TILE - 1) / TILE;
        for (u64 tile = split; tile < (m + TILE - 1) / TILE * strips; tile += p.splits) {
            u64 row = tile;
            u64 column = pop_digit(row, strips) * TILE;
            row *= TILE;
            u32 height = (u32)min(m - row, (u64)TILE);
            u32 width = (u32)min(n - column, (u64)TILE);
            WarpTile accumulators = multiply_tile(tiles, dtype, a, a.data, is_transposed, b, b.data, !makes_packed, row,
                                                  height, column, width, k);
            store_tile(tiles, accumulators, c, c.data + row * c.pitch + column * size, dtype, height, height, width);
        }
    }
}
