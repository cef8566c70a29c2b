// Copies tiles of 16 keys or values into shared memory as they are stored, and dequantizes fragments from there.
//
// A quantized row starts on any multiple of 4 bytes. It is copied with the whole 16-byte chunks that it touches, so in
// shared memory it keeps its phase: its distance from a multiple of 16.
#pragma once
#include "half2.cuh"
#include "layout.cuh"

// The lanes of one MMA. They are called a warp here, also where WARP is 64.
constexpr u32 MMA_WARP = 32;

// What a warp's ring should hold. More only makes some blocks wait for others.
constexpr u32 BYTES_IN_FLIGHT = 6 * 1024;
static_assert(THREADS / MMA_WARP * BYTES_IN_FLIGHT <= RING_BYTES);

// `rows.rs` says what holds of these.
STRUCT(Rows);

// Up to 16 neighbouring positions of a page.
struct TileCoord {
    u32 page;
    u32 offset;
    u32 count;
};

// Where a tile's rows or headers are, among the keys and among the values alike.
struct TileSource {
    u64 first;
    u32 count;
    // Whether it takes the fast path: 16-byte copies of a full tile.
    bool is_whole_chunks;
};

// How rows of one length lie in shared memory, in 16-byte chunks.
struct SharedRows {
    u32 bytes;

    CONSTEXPR u32 chunks() const { return bytes % 16 ? (bytes + 27) / 16 : bytes / 16; }
    // An odd number of chunks spreads the rows over the banks.
    CONSTEXPR u32 pitch() const { return bytes ? (chunks() | 1) * 16 : 0; }
};

// Copies one head's rows or headers, of keys and of values.
struct TileLoader {
    SharedRows shared;
    const Rows& rows;
    u64 start;
    u32 phase;
    // Whether rows of no whole number of chunks follow each other without gaps. They then stay so, and a tile is one
    // run of chunks.
    bool is_flat;

    // Tiles of page `page` keep their phase, and so do those of most others.
    DEVICE static TileLoader of(SharedRows shared, const Rows& rows, u32 head, u32 page, bool is_flat) {
        u64 start = head * rows.head_stride;
        return {shared, rows, start, shared.bytes % 16 ? (u32)(start + page * rows.page_stride) % 16 : 0, is_flat};
    }

    // Where a row is in shared memory.
    DEVICE u32 at(u32 row) const {
        if (is_flat) {
            return phase + row * shared.bytes;
        }
        return row * shared.pitch() + (shared.bytes % 16 ? (phase + row % 4 * (u32)rows.stride) % 16 : 0);
    }

    // The test for the end of the tensor allows for chunks that reach past the rows.
    DEVICE TileSource locate(TileCoord tile, bool paged) const {
        u64 first = start + tile.page * rows.page_stride + mul_wide(tile.offset, (u32)rows.stride);
        bool keeps_phase = !paged || (u32)first % 16 == phase;
        bool is_inside = (i64)first <= (i64)(rows.size - TILE * rows.stride - 32);
        return {first, tile.count, tile.count == TILE && (shared.bytes % 16 == 0 || (keeps_phase && is_inside))};
    }

    // Where chunk `item` of a tile is in shared memory.
    DEVICE u32 chunk_at(u32 item) const {
        return shared.chunks() % 2 ? 16 * item : item / shared.chunks() * shared.pitch() + item % shared.chunks() * 16;
    }

    // Starts to copy a tile, with zeros for the rows that it lacks. The whole warp calls this.
    DEVICE void load_async(u8* to, u32 kv, TileSource tile) const {
        u32 stride = (u32)rows.stride;
        u32 lane = thread_id() % MMA_WARP;
        const u8* from = rows.data[kv] + tile.first;
        if (tile.is_whole_chunks && is_flat) {
            // Sixteen rows have as many chunks as one has bytes, and one more if they start within a chunk.
#pragma unroll
            for (u32 i = 0; i < 2 * MAX_HEAD_DIM; i += MMA_WARP) {
                if (i > shared.bytes) {
                    break;
                }
                if (i + lane < shared.bytes + (phase > 0)) {
                    cp_async_streaming(to + 16 * lane, from - phase + 16 * lane + 16 * i, rows.stride >> 32, 16 * i);
                }
            }
            return;
        }
        if (tile.is_whole_chunks) {
#pragma unroll
            for (u32 i = 0; i < TILE * MAX_HEAD_DIM / 8; i += MMA_WARP) {
                if (i >= TILE * shared.chunks()) {
                    break;
                }
                // Lanes beyond the tile's end copy nothing.
                u32 item = i + lane;
                u32 offset = ((phase + item / shared.chunks() * stride) & ~15u) + item % shared.chunks() * 16;
                if (i + MMA_WARP <= TILE * shared.chunks() || item < TILE * shared.chunks()) {
                    cp_async_streaming(to + chunk_at(lane), from - phase + offset, rows.stride >> 32,
                                       chunk_at(item) - chunk_at(lane));
                }
            }
            return;
        }
        u32 copy_bytes = shared.bytes % 16 ? 4 : 16;
        u32 row_copies = shared.bytes / copy_bytes;
#pragma unroll 1
        for (u32 item = lane; item < TILE * row_copies; item += MMA_WARP) {
            u32 row = item / row_copies;
            u32 byte = item % row_copies * copy_bytes;
            const u8* source = row < tile.count ? from + (row * stride + byte) : rows.data[kv];
            if (copy_bytes == 4) {
                cp_async_word(to + at(row) + byte, source, row < tile.count);
            } else {
                cp_async(to + at(row) + byte, source, row < tile.count ? 16 : 0);
            }
        }
    }
};

// How rows are stored. In a specialised variant all this is constant.
struct RowFormat {
    u32 format;
    u32 head_dim;
    u32 groups;
    u32 separate_scales;

    CONSTEXPR u32 codes_offset() const { return separate_scales ? 0 : HEADER_BYTES * groups; }
    CONSTEXPR u32 code_bytes() const {
        return format == FormatKind::BF16 ? 2 * head_dim : format == FormatKind::Int4 ? head_dim / 2 : head_dim;
    }
    CONSTEXPR SharedRows rows() const { return {codes_offset() + code_bytes()}; }
    CONSTEXPR SharedRows headers() const { return {separate_scales ? HEADER_BYTES * groups : 0}; }
    CONSTEXPR u32 tile_bytes() const { return TILE * (rows().pitch() + headers().pitch()); }
    // The warps of a block that have room for a tile of keys and one of values.
    CONSTEXPR u32 warps() const {
        return RING_BYTES / (2 * tile_bytes()) < THREADS / MMA_WARP ? RING_BYTES / (2 * tile_bytes())
                                                                    : THREADS / MMA_WARP;
    }
    CONSTEXPR u32 stages() const {
        u32 fitting = BYTES_IN_FLIGHT / (2 * tile_bytes());
        return fitting < 1 ? 1 : fitting > 4 ? 4 : fitting;
    }

    // Whether rows enter the MMAs as codes, and their scales and shifts are applied to scores and probabilities.
    DEVICE bool has_bare_codes() const { return format != FormatKind::BF16 && groups == 1; }
    // Whether those are from `subnormal_int4_pair`.
    DEVICE bool has_subnormal_codes() const { return format == FormatKind::Int4 && groups == 1; }
    // What rows are dequantized to.
    DEVICE u32 mma_type() const { return format == FormatKind::BF16 ? BF16 : F16; }
};

// Eight elements of a row, in one lane's registers.
struct Fragment {
    u32 words[4];
};

// A tile of keys or values in one stage of a warp's ring.
struct StagedTile {
    RowFormat row_format;
    u8* data;
    const TileLoader& rows;
    const TileLoader& headers;

    DEVICE u8* header_data() const { return data + TILE * row_format.rows().pitch(); }

    // `sources` are those of the rows and of the headers.
    DEVICE void load_async(u32 kv, const TileSource (&sources)[2]) const {
        rows.load_async(data, kv, sources[0]);
        if (row_format.headers().bytes) {
            headers.load_async(header_data(), kv, sources[1]);
        }
    }

    // Fragment `f` is elements `8 * f` to `8 * f + 7`. Those beyond the head dim are read as the first.
    DEVICE u32 clamped(u32 fragment) const {
        return row_format.head_dim % 64 && 8 * fragment >= row_format.head_dim ? 0 : fragment;
    }

    DEVICE u32 header(u32 row, u32 fragment) const {
        const u8* start = row_format.separate_scales ? header_data() + headers.at(row) : data + rows.at(row);
        const u32* words = (const u32*)start;
        return words[row_format.groups == 1 ? 0 : clamped(fragment) / (row_format.head_dim / 8 / row_format.groups)];
    }

    // A fragment as it is stored, in four, two or one words.
    DEVICE Fragment load_codes(u32 row, u32 fragment) const {
        const u8* start = data + rows.at(row) + row_format.codes_offset();
        if (row_format.format == FormatKind::Int4) {
            return {{((const u32*)start)[clamped(fragment)]}};
        }
        if (row_format.format != FormatKind::BF16) {
            return {{((const u32*)start)[2 * clamped(fragment)], ((const u32*)start)[2 * clamped(fragment) + 1]}};
        }
        FourWords four = ((const FourWords*)start)[clamped(fragment)];
        return {{four.a, four.b, four.c, four.d}};
    }

    DEVICE u32 int4_pair(u32 codes, u32 which) const {
        return row_format.has_subnormal_codes() ? subnormal_int4_pair(codes, which) : from_int4_pair(codes, which);
    }

    // A fragment of a key, in order. For INT4, however, word `i` has elements `i` and `i + 4`.
    DEVICE Fragment key_fragment(u32 row, u32 fragment) const {
        Fragment codes = load_codes(row, fragment);
        Fragment result;
        if (row_format.format == FormatKind::BF16) {
            return codes;
        }
        u32 scale_shift = row_format.groups > 1 ? header(row, fragment) : 0;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            u32 pair = row_format.format == FormatKind::Int4 ? int4_pair(codes.words[0], i)
                                                             : from_fp8_pair(codes.words[i / 2], i % 2);
            result.words[i] = row_format.groups > 1 ? hfma2(pair, pick_halves(scale_shift, scale_shift, 0),
                                                            pick_halves(scale_shift, scale_shift, 1))
                                                    : pair;
        }
        return result;
    }

    // A fragment of two rows of values, transposed. Each word has one element of `row`, and the same of the next row.
    DEVICE Raw<8> value_fragment(u32 row, u32 fragment) const {
        Fragment a = load_codes(row, fragment);
        Fragment b = load_codes(row + 1, fragment);
        u32 first = row_format.groups > 1 ? header(row, fragment) : 0;
        u32 second = row_format.groups > 1 ? header(row + 1, fragment) : 0;
        Raw<8> result;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 pair = row_format.format == FormatKind::BF16 ? pick_halves(a.words[i / 2], b.words[i / 2], i % 2)
                       : row_format.format == FormatKind::Int4
                           ? int4_pair(pick_halves(a.words[0], b.words[0], i / 4), i % 4)
                           : from_fp8_pair(interleave_bytes(a.words[i / 4], b.words[i / 4], i / 2 % 2), i % 2);
            result.words[i] = row_format.groups > 1
                                  ? hfma2(pair, pick_halves(first, second, 0), pick_halves(first, second, 1))
                                  : pair;
        }
        return result;
    }
};
