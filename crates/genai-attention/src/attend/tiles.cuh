// Brings tiles of 16 keys or values into shared memory as they are stored, and decodes them from there.
//
// A quantized row starts on any multiple of 4 bytes. It is copied with the whole 16-byte chunks that it touches, so in
// shared memory it keeps its phase: its distance from a multiple of 16.
#pragma once
#include "halves.cuh"
#include "layout.cuh"

constexpr u32 TILE = 16, TEAM = 32, THREADS = 128, RING_BYTES = 40 * 1024;

// `rows.rs` says what holds of these.
struct Rows {
    const u8* data;
    u64 size, page_stride, head_stride, stride;
};

// Up to 16 neighbouring positions of a page.
struct Place {
    u32 page, offset, count;
};

// Rows of one length in a slot.
struct Band {
    u32 bytes;

    CONSTEXPR u32 chunks() const { return bytes % 16 ? (bytes + 27) / 16 : bytes / 16; }
    // An odd number of chunks spreads the rows over the banks.
    CONSTEXPR u32 pitch() const { return bytes ? (chunks() | 1) * 16 : 0; }

    DEVICE u32 phase(u32 first, u32 stride, u32 row) const { return bytes % 16 ? (first + row * stride) % 16 : 0; }

    // Starts to copy a tile, with zeros for the rows that it lacks, and returns the phase of its first row.
    DEVICE u32 fetch(u8* to, const Rows& rows, u32 head, Place place) const {
        u64 start = place.page * rows.page_stride + head * rows.head_stride + wide_product(place.offset, (u32)rows.stride);
        u32 stride = (u32)rows.stride, first = phase((u32)start, 0, 0);
        const u8* from = rows.data + (start - first);
        auto each_chunk = [&](bool whole) {
            i32 end = place.count ? first + (place.count - 1) * stride + bytes : 0;
#pragma unroll
            for (u32 item = 0; item < TILE * chunks(); item += TEAM) {
                u32 mine = item + thread_id() % TEAM, row = mine / chunks(), chunk = mine % chunks() * 16;
                u32 at = ((first + row * stride) & (bytes % 16 ? ~15u : ~0u)) + chunk, size = whole ? 16 : clamped(end - (i32)at, 0, 16);
                if (row < TILE) start_copy(to + row * pitch() + chunk, size ? from + at : rows.data, size);
            }
        };
        if (place.count == TILE && (bytes % 16 == 0 || start + (TILE - 1) * stride + pitch() <= rows.size)) each_chunk(true);
        else each_chunk(false);
        return first;
    }
};

// What a slot has after its rows.
struct alignas(16) Label {
    u32 count, row_phase, header_phase;
};

// How rows are stored. In a specialised variant all this is constant.
struct Shape {
    u32 format, width, groups, apart;

    CONSTEXPR u32 codes_at() const { return apart ? 0 : HEADER * groups; }
    CONSTEXPR Band rows() const { return {codes_at() + (format == CACHE_BF16 ? 2 * width : format == CACHE_INT4 ? width / 2 : width)}; }
    CONSTEXPR Band headers() const { return {apart ? HEADER * groups : 0}; }
    CONSTEXPR u32 slot_bytes() const { return TILE * (rows().pitch() + headers().pitch()) + sizeof(Label); }
    // The teams of a block that have room for a tile of keys and one of values, and how often they have.
    CONSTEXPR u32 teams() const { return RING_BYTES / (2 * slot_bytes()) < THREADS / TEAM ? RING_BYTES / (2 * slot_bytes()) : THREADS / TEAM; }
    CONSTEXPR u32 stages() const { return RING_BYTES / (2 * slot_bytes() * teams()); }

    // What rows are decoded to.
    DEVICE u32 type() const { return format == CACHE_BF16 ? BF16 : F16; }
    // Which of a piece's eight elements is in this half of this word.
    DEVICE u32 element(u32 word, u32 half) const { return format == CACHE_INT4 ? word + 4 * half : 2 * word + half; }
};

struct Piece {
    u32 words[4];
};

// One tile's room in shared memory.
struct Slot {
    Shape shape;
    u8* data;
    const Rows &rows, &headers;

    DEVICE u8* header_data() const { return data + TILE * shape.rows().pitch(); }
    DEVICE Label& label() const { return *(Label*)(data + shape.slot_bytes() - sizeof(Label)); }

    // The whole team calls this.
    DEVICE void fetch(u32 head, Place place) const {
        Label label = {place.count, shape.rows().fetch(data, rows, head, place), 0};
        if (shape.headers().bytes) label.header_phase = shape.headers().fetch(header_data(), headers, head, place);
        if (thread_id() % TEAM == 0) this->label() = label;
    }

    // Elements `8 * piece` to `8 * piece + 7` of a row, or zeros beyond its width.
    DEVICE Piece decode(const Label& label, u32 row, u32 piece) const {
        if (shape.width % 64 && 8 * piece >= shape.width) return {};
        const u8* start = data + row * shape.rows().pitch() + shape.rows().phase(label.row_phase, (u32)rows.stride, row);
        if (shape.format == CACHE_BF16) {
            FourWords four = ((const FourWords*)start)[piece];
            return {{four.a, four.b, four.c, four.d}};
        }
        const u32* codes = (const u32*)(start + shape.codes_at());
        Piece found;
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            found.words[i] = shape.format == CACHE_INT4 ? from_int4_pair(codes[piece], i) : from_fp8_pair(codes[2 * piece + i / 2], i % 2);
        if (shape.groups == 0) return found;
        if (shape.apart) start = header_data() + row * shape.headers().pitch() + shape.headers().phase(label.header_phase, (u32)headers.stride, row);
        u32 header = ((const u32*)start)[shape.groups == 1 ? 0 : piece / (shape.width / 8 / shape.groups)];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) found.words[i] = mul_add_halves(found.words[i], halves_of(header, header, 0), halves_of(header, header, 1));
        return found;
    }
};
