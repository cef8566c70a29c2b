// Dequantizes a cache to BF16. Memory bandwidth limits it.
//
// Several blocks share each sequence. A thread keeps to one vector of 8 columns, so that it divides only to find a
// page, and has several rows in flight. Without pages the kernel also writes the zeros past each sequence's end.
#include "genai-quantize/formats.cuh"
#include "layout.cuh"

constexpr u64 NO_ROW = ~0ull;

STRUCT(DequantizeParams);

template <bool ALIGNED> DEVICE u32 load_word(const u8* from) {
    return ALIGNED ? *(const u32*)from : from[0] | from[1] << 8 | from[2] << 16 | (u32)from[3] << 24;
}

// A vector of 8 elements as it is stored, with its header or its head's scale.
template <u32 FORMAT> struct Codes {
    static constexpr u32 WORDS = FORMAT == FormatKind::BF16 ? 4 : FORMAT == FormatKind::Int4 ? 1 : 2;
    u32 header;
    u32 words[WORDS];

    DEVICE Floats<8> decode() const {
        float scale = FORMAT == FormatKind::Fp8PerHead ? as_float(header) : from_f16((u16)header);
        float shift = FORMAT == FormatKind::Fp8PerHead ? 0 : from_f16((u16)(header >> 16));
        Floats<8> values;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 code = words[i * WORDS / 8] >> i * WORDS * 4 % 32;
            if (FORMAT == FormatKind::BF16) {
                values[i] = as_float(code << 16);
            } else {
                values[i] =
                    fma(FORMAT == FormatKind::Int4 ? (float)(code & 15) : from_code(E4M3, code & 255), scale, shift);
            }
        }
        return values;
    }
};

// The physical row of a sequence's `logical_row`. Rows count the heads of all positions.
DEVICE u64 find_row(const DequantizeParams& p, u32 sequence, u64 logical_row) {
    u64 page_rows = mul_wide(p.layout.page_size, p.layout.kv_heads);
    u64 logical_page = p.layout.block_table ? div_u64(logical_row, page_rows) : 0;
    u32 page = p.layout.page(p.checks, sequence, (u32)logical_page);
    return page == NO_PAGE ? NO_ROW : logical_row + (page - logical_page) * page_rows;
}

template <u32 FORMAT, bool ALIGNED> DEVICE void dequantize(const DequantizeParams& p) {
    const DeviceLayout& layout = p.layout;
    u32 row_lanes = layout.head_dim / 8;
    u32 lane = thread_id() % row_lanes;
    u32 rows_per_block = THREADS / row_lanes;
    u32 step = p.blocks_per_sequence * rows_per_block;
    if (thread_id() >= rows_per_block * row_lanes) {
        return;
    }
    u32 header_offset = lane * layout.groups / row_lanes * HEADER_BYTES;
    u32 header_bytes = layout.groups * HEADER_BYTES;
    u32 codes_offset = (layout.separate_scales ? 0 : header_bytes) + lane * 4 * Codes<FORMAT>::WORDS;
    for (u64 item = block_id(); item < mul_wide(layout.sequences, p.blocks_per_sequence); item += block_count()) {
        u32 sequence = (u32)div_u64(item, p.blocks_per_sequence);
        u32 block_in_sequence = (u32)(item - mul_wide(sequence, p.blocks_per_sequence));
        u64 used =
            sequence < p.lengths.len ? p.checks.length(p.lengths, sequence, layout.capacity) * layout.kv_heads : 0;
        u64 end = layout.block_table ? used : mul_wide(layout.capacity, layout.kv_heads);
        for (u64 first = block_in_sequence * ROWS_IN_FLIGHT * rows_per_block + thread_id() / row_lanes; first < end;
             first += ROWS_IN_FLIGHT * step) {
            u64 rows[ROWS_IN_FLIGHT];
            Codes<FORMAT> codes[ROWS_IN_FLIGHT][2] = {};
#pragma unroll
            for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) {
                rows[i] = first + i * rows_per_block < end ? find_row(p, sequence, first + i * rows_per_block) : NO_ROW;
            }
#pragma unroll
            for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) {
                u64 logical_row = first + i * rows_per_block;
                if (logical_row >= used || rows[i] == NO_ROW) {
                    continue;
                }
#pragma unroll
                for (u32 kv = 0; kv < 2; ++kv) {
                    const u8* row = p.rows[kv] + rows[i] * layout.row_bytes;
                    const u8* header = row + header_offset;
                    if (FORMAT == FormatKind::Fp8PerHead) {
                        // The index is `sequence * kv_heads + logical_row % kv_heads`.
                        header = p.scales[kv] + 4 * (logical_row + (sequence - div_u64(logical_row, layout.kv_heads)) *
                                                                       layout.kv_heads);
                    } else if (layout.separate_scales) {
                        header = p.scales[kv] + rows[i] * header_bytes + header_offset;
                    }
                    if (FORMAT != FormatKind::BF16) {
                        codes[i][kv].header = load_word<ALIGNED>(header);
                    }
#pragma unroll
                    for (u32 word = 0; word < Codes<FORMAT>::WORDS; ++word) {
                        codes[i][kv].words[word] = load_word<ALIGNED>(row + codes_offset + 4 * word);
                    }
                }
            }
#pragma unroll
            for (u32 i = 0; i < 2 * ROWS_IN_FLIGHT; ++i) {
                if (rows[i / 2] != NO_ROW) {
                    store_vector<8>(p.results[i % 2] + 16 * (rows[i / 2] * row_lanes + lane), BF16, true, 8,
                                    codes[i / 2][i % 2].decode());
                }
            }
        }
    }
}

// A tensor of bytes can start anywhere.
template <u32 FORMAT> DEVICE void dequantize_at_any_address(const DequantizeParams& p) {
    if (((u64)p.rows[0] | (u64)p.rows[1]) % 4 == 0) {
        dequantize<FORMAT, true>(p);
    } else {
        dequantize<FORMAT, false>(p);
    }
}

KERNEL(dequantize_cache, 4) {
    if (p.layout.format == FormatKind::BF16) {
        dequantize_at_any_address<FormatKind::BF16>(p);
    } else if (p.layout.format == FormatKind::Fp8) {
        dequantize_at_any_address<FormatKind::Fp8>(p);
    } else if (p.layout.format == FormatKind::Int4) {
        dequantize_at_any_address<FormatKind::Int4>(p);
    } else {
        dequantize_at_any_address<FormatKind::Fp8PerHead>(p);
    }
}
