// Turns a cache into BF16. Memory limits it.
//
// Some blocks share each sequence. A thread keeps to eight columns, so that it divides only to find a page, and has
// several rows in flight. Without pages the kernel also writes the zeros past each sequence's end.
#include "formats.cuh"
#include "layout.cuh"

constexpr u32 THREADS = 256;
constexpr u32 IN_FLIGHT = 2;
constexpr u64 NO_ROW = ~0ull;

struct Dequantize {
    Checks checks;
    Layout layout;
    Ints lengths;
    const u8* rows[2];
    const u8* scales[2];
    u8* results[2];
    u32 splits;
};

template <bool ALIGNED> DEVICE u32 load_word(const u8* from) {
    return ALIGNED ? *(const u32*)from : from[0] | from[1] << 8 | from[2] << 16 | (u32)from[3] << 24;
}

// Eight elements as they are stored.
template <u32 FORMAT> struct Codes {
    static constexpr u32 WORDS = FORMAT == CACHE_BF16 ? 4 : FORMAT == CACHE_INT4 ? 1 : 2;
    u32 header;
    u32 words[WORDS];

    DEVICE Floats<8> decode() const {
        float scale = FORMAT == CACHE_FP8_PER_HEAD ? as_float(header) : from_f16((u16)header);
        float shift = FORMAT == CACHE_FP8_PER_HEAD ? 0 : from_f16((u16)(header >> 16));
        Floats<8> values;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 code = words[i * WORDS / 8] >> i * WORDS * 4 % 32;
            if (FORMAT == CACHE_BF16) {
                values[i] = as_float(code << 16);
            } else {
                values[i] = fma(FORMAT == CACHE_INT4 ? (float)(code & 15) : from_code(E4M3, code & 255), scale, shift);
            }
        }
        return values;
    }
};

// The place in the pool of a sequence's row `own`, where rows count the heads of all positions.
DEVICE u64 find_row(const Dequantize& p, u32 sequence, u64 own) {
    u64 page_rows = mul_wide(p.layout.page_size, p.layout.heads);
    u64 number = p.layout.table ? div_u64(own, page_rows) : 0;
    u32 page = p.layout.page(p.checks, sequence, (u32)number);
    return page == NO_PAGE ? NO_ROW : own + (page - number) * page_rows;
}

template <u32 FORMAT, bool ALIGNED> DEVICE void convert(const Dequantize& p) {
    const Layout& layout = p.layout;
    u32 lanes = layout.width / 8;
    u32 lane = thread_id() % lanes;
    u32 across = THREADS / lanes;
    u32 step = p.splits * across;
    if (thread_id() >= across * lanes) {
        return;
    }
    u32 header_at = lane * layout.groups / lanes * HEADER;
    u32 header_bytes = layout.groups * HEADER;
    u32 codes_at = (layout.apart ? 0 : header_bytes) + lane * 4 * Codes<FORMAT>::WORDS;
    for (u64 share = block_id(); share < mul_wide(layout.sequences, p.splits); share += block_count()) {
        u32 sequence = (u32)div_u64(share, p.splits);
        u32 split = (u32)(share - mul_wide(sequence, p.splits));
        u64 used = sequence < p.lengths.len ? p.checks.length(p.lengths, sequence, layout.capacity) * layout.heads : 0;
        u64 end = layout.table ? used : mul_wide(layout.capacity, layout.heads);
        for (u64 first = split * IN_FLIGHT * across + thread_id() / lanes; first < end; first += IN_FLIGHT * step) {
            u64 rows[IN_FLIGHT];
            Codes<FORMAT> codes[IN_FLIGHT][2] = {};
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                rows[i] = first + i * across < end ? find_row(p, sequence, first + i * across) : NO_ROW;
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                u64 own = first + i * across;
                if (own >= used || rows[i] == NO_ROW) {
                    continue;
                }
#pragma unroll
                for (u32 part = 0; part < 2; ++part) {
                    const u8* row = p.rows[part] + rows[i] * layout.row_bytes;
                    const u8* header = row + header_at;
                    if (FORMAT == CACHE_FP8_PER_HEAD) {
                        header = p.scales[part] + 4 * (own + (sequence - div_u64(own, layout.heads)) * layout.heads);
                    } else if (layout.apart) {
                        header = p.scales[part] + rows[i] * header_bytes + header_at;
                    }
                    if (FORMAT != CACHE_BF16) {
                        codes[i][part].header = load_word<ALIGNED>(header);
                    }
#pragma unroll
                    for (u32 word = 0; word < Codes<FORMAT>::WORDS; ++word) {
                        codes[i][part].words[word] = load_word<ALIGNED>(row + codes_at + 4 * word);
                    }
                }
            }
#pragma unroll
            for (u32 i = 0; i < 2 * IN_FLIGHT; ++i) {
                if (rows[i / 2] != NO_ROW) {
                    store_vector<8>(p.results[i % 2] + 16 * (rows[i / 2] * lanes + lane), BF16, true, 8,
                                    codes[i / 2][i % 2].decode());
                }
            }
        }
    }
}

// A tensor of bytes can start anywhere.
template <u32 FORMAT> DEVICE void convert_from_any_address(const Dequantize& p) {
    if (((u64)p.rows[0] | (u64)p.rows[1]) % 4 == 0) {
        convert<FORMAT, true>(p);
    } else {
        convert<FORMAT, false>(p);
    }
}

UNTYPED_KERNEL(dequantize_cache, THREADS, 4, Dequantize) {
    if (p.layout.format == CACHE_BF16) {
        convert_from_any_address<CACHE_BF16>(p);
    } else if (p.layout.format == CACHE_FP8) {
        convert_from_any_address<CACHE_FP8>(p);
    } else if (p.layout.format == CACHE_INT4) {
        convert_from_any_address<CACHE_INT4>(p);
    } else {
        convert_from_any_address<CACHE_FP8_PER_HEAD>(p);
    }
}
