// Joins two jagged tensors, or cuts one in two.
//
// A block takes a tile of the rows that are written. First a thread searches the offsets for each row's source, and
// then all copy, so neither huge nor empty segments matter. Memory bandwidth is the limit.
#include "offsets.cuh"

constexpr u32 IN_FLIGHT = 4;

struct DeviceSide {
    FIELDS(DeviceSide);

    DEVICE u64 start(u64 segment) const { return has_offsets ? offsets.start(segment) : segment * length; }
};

STRUCT(ConcatParams);

// The segment that holds a row, or `segments` if none does.
template <class Start> DEVICE u64 segment_of(u64 row, u64 segments, Start start) {
    u64 segment = last_segment_from(row, segments, start);
    return segment < segments && start(segment) <= row && row < start(segment + 1) ? segment : segments;
}

// A row of the joined tensor comes from this address, or is zero if that is null.
DEVICE const u8* source_of_joined(const ConcatParams& p, u64 row, u64 pitch) {
    u64 segments = p.left.offsets.segments;
    u64 segment = segment_of(row, segments, [&](u64 at) { return p.left.start(at) + p.right.start(at); });
    if (segment == segments) {
        return nullptr;
    }
    u64 left_row = row - p.right.start(segment);
    u64 left_end = p.left.start(segment + 1);
    return left_row < left_end ? p.left.data + left_row * pitch : p.right.data + (row - left_end) * pitch;
}

// The same for a row of a side, which follows the other's segments up to its own, or up to the next if `is_right`.
DEVICE const u8* source_of_part(const ConcatParams& p, const DeviceSide& side, const DeviceSide& other, bool is_right,
                                u64 row, u64 pitch) {
    u64 segments = side.offsets.segments;
    u64 segment = segment_of(row, segments, [&](u64 at) { return side.start(at); });
    return segment == segments ? nullptr : p.joined + (row + other.start(segment + is_right)) * pitch;
}

DEVICE void copy_tile(const u8* const* sources, u8* const* targets, u32 rows, u64 row_vectors, u32 vector_bytes) {
    u64 count = rows * row_vectors;
    for (u64 first = thread_id(); first < count; first += IN_FLIGHT * THREADS) {
        Vec128 vectors[IN_FLIGHT];
        u8* to[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u64 row = min(first + i * THREADS, count - 1);
            u64 byte = pop_digit(row, row_vectors) * vector_bytes;
            vectors[i] = sources[row] ? load_vec128(in_global(sources[row] + byte), vector_bytes) : Vec128{};
            to[i] = targets[row] + byte;
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (first + i * THREADS < count) {
                store_vec128(in_global(to[i]), vector_bytes, vectors[i]);
            }
        }
    }
}

KERNEL(concat_or_split, 5) {
    SHARED const u8* sources[THREADS];
    SHARED u8* targets[THREADS];
    if (p.left.has_offsets) {
        p.left.offsets.check(p.checks, THREADS);
    }
    if (p.right.has_offsets) {
        p.right.offsets.check(p.checks, THREADS);
    }
    for (u64 at = grid_thread(THREADS); p.joined_offsets && at <= p.left.offsets.segments; at += grid_size(THREADS)) {
        store_key(p.joined_offsets, p.wide_offsets, at, p.left.start(at) + p.right.start(at));
    }

    u64 pitch = p.row_vectors * p.vector_bytes;
    u64 all_rows = pitch ? p.left.rows + p.right.rows : 0;
    for (u64 first = (u64)block_id() * p.tile_rows; first < all_rows; first += (u64)block_count() * p.tile_rows) {
        u32 rows = (u32)min<u64>(all_rows - first, p.tile_rows);
        u64 row = first + thread_id();
        if (thread_id() < rows && p.joined_offsets) {
            sources[thread_id()] = source_of_joined(p, row, pitch);
            targets[thread_id()] = p.joined + row * pitch;
        } else if (thread_id() < rows && row < p.left.rows) {
            sources[thread_id()] = source_of_part(p, p.left, p.right, false, row, pitch);
            targets[thread_id()] = p.left.data + row * pitch;
        } else if (thread_id() < rows) {
            sources[thread_id()] = source_of_part(p, p.right, p.left, true, row - p.left.rows, pitch);
            targets[thread_id()] = p.right.data + (row - p.left.rows) * pitch;
        }
        sync_block();
        if (p.vector_bytes == 16) {
            copy_tile(sources, targets, rows, p.row_vectors, 16);
        } else {
            copy_tile(sources, targets, rows, p.row_vectors, p.vector_bytes);
        }
        sync_block();
    }
}
