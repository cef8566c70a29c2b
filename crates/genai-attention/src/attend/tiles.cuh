// Brings tiles of 16 keys or values into shared memory as they are stored, and decodes them from there.
//
// A quantized row starts on any multiple of 4 bytes. It is copied with the whole 16-byte chunks that it touches, so in
// shared memory it keeps its phase: its distance from a multiple of 16.
#pragma once
#include "halves.cuh"
#include "layout.cuh"

constexpr u32 TILE = 16;
constexpr u32 TEAM = 32;
constexpr u32 THREADS = 128;
constexpr u32 RING_BYTES = 40 * 1024;

// `rows.rs` says what holds of these.
struct Rows {
    const u8* data[2];
    u64 size;
    u64 page_stride;
    u64 head_stride;
    u64 stride;
};

// Up to 16 neighbouring positions of a page.
struct Place {
    u32 page;
    u32 offset;
    u32 count;
};

// Rows of one length.
struct Band {
    u32 bytes;

    CONSTEXPR u32 chunks() const { return bytes % 16 ? (bytes + 27) / 16 : bytes / 16; }
    // An odd number of chunks spreads the rows over the banks.
    CONSTEXPR u32 pitch() const { return bytes ? (chunks() | 1) * 16 : 0; }
};

// One head's rows or headers, of keys and of values.
struct Source {
    Band band;
    const Rows& rows;
    u64 start;
    u32 phase;

    // Tiles of page `page` keep their phase, and so do those of most others.
    DEVICE static Source of(Band band, const Rows& rows, u32 head, u32 page) {
        u64 start = head * rows.head_stride;
        return {band, rows, start, band.bytes % 16 ? (u32)(start + page * rows.page_stride) % 16 : 0};
    }

    // Where a row is in shared memory.
    DEVICE u32 at(u32 row) const {
        return row * band.pitch() + (band.bytes % 16 ? (phase + row % 4 * (u32)rows.stride) % 16 : 0);
    }

    // Starts to copy a tile, with zeros for the rows that it lacks. The whole team calls this.
    DEVICE void fetch(u8* to, u32 which, Place place) const {
        u32 stride = (u32)rows.stride;
        u32 lane = thread_id() % TEAM;
        u64 first = start + place.page * rows.page_stride + mul_wide(place.offset, stride);
        const u8* from = rows.data[which] + first;
        bool fits = band.bytes % 16 == 0 || ((u32)first % 16 == phase && first + TILE * stride + 32 <= rows.size);
        if (place.count == TILE && fits) {
#pragma unroll
            for (u32 i = 0; i < TILE * MAX_WIDTH / 8; i += TEAM) {
                if (i >= TILE * band.chunks()) {
                    break;
                }
                u32 item = i + lane;
                u32 row = item / band.chunks();
                u32 chunk = item % band.chunks() * 16;
                u32 offset = (phase + row * stride) & ~15u;
                if (i + TEAM <= TILE * band.chunks() || item < TILE * band.chunks()) {
                    cp_async_streaming(to + (band.chunks() % 2 ? 16 * item : row * band.pitch() + chunk),
                                       from - phase + (offset + chunk), rows.stride >> 32);
                }
            }
            return;
        }
        u32 unit = band.bytes % 16 ? 4 : 16;
        u32 units = band.bytes / unit;
#pragma unroll 1
        for (u32 item = lane; item < TILE * units; item += TEAM) {
            u32 row = item / units;
            u32 place_in_row = item % units * unit;
            const u8* source = row < place.count ? from + (row * stride + place_in_row) : rows.data[which];
            if (unit == 4) {
                cp_async_word(to + at(row) + place_in_row, source, row < place.count);
            } else {
                cp_async(to + at(row) + place_in_row, source, row < place.count ? 16 : 0);
            }
        }
    }
};

// How rows are stored. In a specialised variant all this is constant.
struct Shape {
    u32 format;
    u32 width;
    u32 groups;
    u32 apart;

    CONSTEXPR u32 codes_at() const { return apart ? 0 : HEADER * groups; }
    CONSTEXPR Band rows() const {
        return {codes_at() + (format == CACHE_BF16 ? 2 * width : format == CACHE_INT4 ? width / 2 : width)};
    }
    CONSTEXPR Band headers() const { return {apart ? HEADER * groups : 0}; }
    CONSTEXPR u32 slot_bytes() const { return TILE * (rows().pitch() + headers().pitch()); }
    // The teams of a block that have room for a tile of keys and one of values, and how often they have.
    CONSTEXPR u32 teams() const {
        return RING_BYTES / (2 * slot_bytes()) < THREADS / TEAM ? RING_BYTES / (2 * slot_bytes()) : THREADS / TEAM;
    }
    CONSTEXPR u32 stages() const { return RING_BYTES / (2 * slot_bytes() * teams()); }

    // Whether keys are multiplied as bare codes, and the products are scaled and shifted.
    DEVICE bool scales_products() const { return format != CACHE_BF16 && groups == 1; }
    // What rows are decoded to.
    DEVICE u32 type() const { return format == CACHE_BF16 ? BF16 : F16; }
};

struct Piece {
    u32 words[4];
};

// One tile's room in shared memory.
struct Slot {
    Shape shape;
    u8* data;
    const Source& rows;
    const Source& headers;

    DEVICE u8* header_data() const { return data + TILE * shape.rows().pitch(); }

    DEVICE void fetch(u32 which, Place place) const {
        rows.fetch(data, which, place);
        if (shape.headers().bytes) {
            headers.fetch(header_data(), which, place);
        }
    }

    // Piece `piece` is elements `8 * piece` to `8 * piece + 7`. Those beyond a row's width are read as the first.
    DEVICE u32 within(u32 piece) const { return shape.width % 64 && 8 * piece >= shape.width ? 0 : piece; }

    DEVICE u32 header(u32 row, u32 piece) const {
        const u8* start = shape.apart ? header_data() + headers.at(row) : data + rows.at(row);
        return ((const u32*)start)[shape.groups == 1 ? 0 : within(piece) / (shape.width / 8 / shape.groups)];
    }

    // A piece as it is stored, in four, two or one words.
    DEVICE Piece stored(u32 row, u32 piece) const {
        const u8* start = data + rows.at(row) + shape.codes_at();
        if (shape.format == CACHE_INT4) {
            return {{((const u32*)start)[within(piece)]}};
        }
        if (shape.format != CACHE_BF16) {
            return {{((const u32*)start)[2 * within(piece)], ((const u32*)start)[2 * within(piece) + 1]}};
        }
        FourWords four = ((const FourWords*)start)[within(piece)];
        return {{four.a, four.b, four.c, four.d}};
    }

    // A piece of a key, in order. But for INT4, word `i` has elements `i` and `i + 4`, and its bare codes are left
    // where they are, as subnormal numbers: code * 2^-24 in even words, and 16 times that in odd ones.
    DEVICE Piece along(u32 row, u32 piece) const {
        Piece codes = stored(row, piece);
        Piece found;
        if (shape.format == CACHE_BF16) {
            return codes;
        }
        u32 both = shape.groups > 1 ? header(row, piece) : 0;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            u32 pair = shape.format != CACHE_INT4 ? from_fp8_pair(codes.words[i / 2], i % 2)
                       : shape.groups > 1         ? from_int4_pair(codes.words[0], i)
                                                  : codes.words[0] >> i / 2 * 8 & int4_mask(i);
            found.words[i] =
                shape.groups > 1 ? mul_add_halves(pair, halves_of(both, both, 0), halves_of(both, both, 1)) : pair;
        }
        return found;
    }

    // A piece of two rows. Each word has one element of `row`, and the same of the next row.
    DEVICE Raw<8> across(u32 row, u32 piece) const {
        Piece a = stored(row, piece);
        Piece b = stored(row + 1, piece);
        u32 first = shape.groups ? header(row, piece) : 0;
        u32 second = shape.groups ? header(row + 1, piece) : 0;
        Raw<8> found;
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            u32 pair = shape.format == CACHE_BF16 ? halves_of(a.words[i / 2], b.words[i / 2], i % 2)
                       : shape.format == CACHE_INT4
                           ? from_int4_pair(halves_of(a.words[0], b.words[0], i / 4), i % 4)
                           : from_fp8_pair(interleaved(a.words[i / 4], b.words[i / 4], i / 2 % 2), i % 2);
            bool scaled = shape.format != CACHE_BF16 && shape.groups;
            found.words[i] =
                scaled ? mul_add_halves(pair, halves_of(first, second, 0), halves_of(first, second, 1)) : pair;
        }
        return found;
    }
};
