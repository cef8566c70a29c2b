// Turns a cache into BF16. Some blocks share each sequence, with eight elements to a thread. Memory limits it.
#include "formats.cuh"
#include "layout.cuh"

constexpr u32 THREADS = 256;

struct Dequantize {
    Checks checks;
    Layout layout;
    Ints lengths;
    const u8 *rows[2], *scales[2];
    u8* results[2];
    u32 splits;
};

// A tensor of bytes can start anywhere.
DEVICE u32 load_word(const u8* from) {
    return (u64)from % 4 == 0 ? *(const u32*)from : from[0] | from[1] << 8 | from[2] << 16 | (u32)from[3] << 24;
}

// Eight elements of the keys or the values. `row` counts the heads of all positions.
DEVICE Floats<8> decode(const Dequantize& p, u32 part, u32 sequence, u32 head, u64 row, u32 column) {
    const Layout& layout = p.layout;
    const u8* start = p.rows[part] + row * layout.row_bytes;
    if (layout.format == CACHE_BF16) return load_floats<8>(start + 2 * column, BF16, false, 8);
    float scale, shift = 0;
    if (layout.format == CACHE_FP8_PER_HEAD) {
        scale = ((const float*)p.scales[part])[wide_product(sequence, layout.heads) + head];
    } else {
        const u8* headers = layout.apart ? p.scales[part] + row * layout.groups * HEADER : start;
        u32 header = load_word(headers + column * layout.groups / layout.width * HEADER);
        scale = from_f16((u16)header), shift = from_f16((u16)(header >> 16));
    }
    bool is_int4 = layout.format == CACHE_INT4;
    const u8* codes = start + (layout.apart ? 0 : layout.groups * HEADER) + (is_int4 ? column / 2 : column);
    u32 words[2] = {load_word(codes), is_int4 ? 0 : load_word(codes + 4)};
    Floats<8> values;
#pragma unroll
    for (u32 i = 0; i < 8; ++i)
        values[i] = mul_add(is_int4 ? (float)(words[0] >> 4 * i & 15) : from_code(E4M3, words[i / 4] >> i % 4 * 8 & 255), scale, shift);
    return values;
}

KERNEL(dequantize_cache, THREADS, 1, Dequantize) {
    const Layout& layout = p.layout;
    u32 lanes = layout.width / 8;
    for (u64 share = block_id(); share < p.lengths.len * p.splits; share += block_count()) {
        u32 sequence = (u32)over(share, p.splits);
        u64 end = p.checks.length(p.lengths, sequence, layout.capacity) * layout.heads * lanes;
        for (u64 at = (share - wide_product(sequence, p.splits)) * THREADS + thread_id(); at < end; at += p.splits * THREADS) {
            u64 own = over(at, lanes);
            u32 position = (u32)over(own, layout.heads), head = (u32)own - position * layout.heads, column = 8 * (u32)(at - own * lanes);
            u32 page = layout.page(p.checks, sequence, position / layout.page_size);
            if (page == NO_PAGE) continue;
            u64 row = (wide_product(page, layout.page_size) + position % layout.page_size) * layout.heads + head;
            Floats<8> both[2] = {decode(p, 0, sequence, head, row, column), decode(p, 1, sequence, head, row, column)};
#pragma unroll
            for (u32 part = 0; part < 2; ++part) store_run<8>(p.results[part] + 2 * (row * layout.width + column), BF16, true, 8, both[part]);
        }
    }
}
