// Moves rows between a jagged tensor and its padded form, and combines them with others on the way.
//
// Both kernels divide the result evenly, whatever the lengths: a warp fills one contiguous range of vectors, with all
// its loads in flight before the first store. Memory bandwidth is the limit. A "slot" is a range of rows of the padded
// form that holds one segment of the last level.
#include "offsets.cuh"

constexpr u64 NO_INDEX = ~0ull;

STRUCT(PaddingParams);

// Only the general variant takes nested offsets.
DEVICE u32 depth_of(const PaddingParams& p) { return VECTOR_BYTES == AT_RUN_TIME ? p.depth : 1; }

DEVICE void check_levels(const PaddingParams& p) {
    for (u32 level = 0; level < depth_of(p); ++level) {
        p.levels[level].check(p.checks, THREADS);
    }
}

// This thread's first vector, and the step of the grid-stride loop.
DEVICE u64 first_vector() { return (grid_thread(THREADS) - lane_id()) * IN_FLIGHT + lane_id(); }
DEVICE u64 grid_stride() { return grid_size(THREADS) * IN_FLIGHT; }

// The rows that belong in a slot.
DEVICE Range rows_in(const PaddingParams& p, u64 slot) {
    u64 slots_below = 1;
    for (u32 level = 0; level + 1 < depth_of(p); ++level) {
        slots_below *= p.max_lengths[level];
    }
    u64 rest = depth_of(p) > 1 ? pop_digit(slot, slots_below) : 0;
    Range range = p.levels[0][slot];
    for (u32 level = 1; level < depth_of(p); ++level) {
        u64 position = rest;
        slots_below /= p.max_lengths[level - 1];
        rest = pop_digit(position, slots_below);
        if (position >= range.length) {
            return {};
        }
        range = p.levels[level][range.start + position];
    }
    return range;
}

KERNEL(jagged_pad, 4) {
    check_levels(p);
    u32 vector_bytes = chosen(VECTOR_BYTES, p.vector_bytes);
    u32 dtype = chosen(DTYPE, p.dtype);
    bool add = chosen(OPERATION, p.operation) != Operation::Copy;
    Vec128 filler = {{(u32)p.filler, (u32)(p.filler >> 32), (u32)p.filler, (u32)(p.filler >> 32)}};
    for (u64 first = first_vector(); first < p.count; first += grid_stride()) {
        u64 sources[IN_FLIGHT];
        Vec128 values[IN_FLIGHT];
        Vec128 others[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u64 at = min(first + i * WARP, p.count - 1);
            u64 slot = at;
            u64 inside = pop_digit(slot, p.slot_vectors);
            if (add) {
                others[i] = load_vec128(p.dense[0] + at * vector_bytes, vector_bytes);
            }
            Range range = rows_in(p, slot);
            sources[i] = inside < range.length * p.row_vectors ? range.start * p.row_vectors + inside : NO_INDEX;
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            values[i] = filler;
            if (sources[i] != NO_INDEX) {
                values[i] = vector_bytes == 1 && !p.values
                                ? Vec128{{1}}
                                : load_vec128(p.values + sources[i] * vector_bytes, vector_bytes);
            }
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (add) {
                values[i] = combine_vec128(dtype, false, values[i], others[i]);
            }
            if (first + i * WARP < p.count) {
                store_vec128(p.result + (first + i * WARP) * vector_bytes, vector_bytes, values[i]);
            }
        }
    }
}

// The last of the `count` segments from `low` on that starts by `at`, where a row counts `scale`; else `low`.
DEVICE u64 segment_at(const DeviceOffsets& offsets, u64 low, u64 count, u64 scale, u64 at) {
    while (count > 1) {
        u64 half = count / 2;
        if (offsets.list[low + half] * scale <= at) {
            low += half;
        }
        count -= half;
    }
    return low;
}

// The slot of a segment of the last level, if it has one.
DEVICE u64 slot_of(const PaddingParams& p, u64 segment) {
    u64 slot = 0;
    u64 slots_below = 1;
    for (u32 level = depth_of(p) - 1; level-- > 0;) {
        if (p.levels[level].segments == 0) {
            return NO_INDEX;
        }
        u64 parent = segment_at(p.levels[level], 0, p.levels[level].segments, 1, segment);
        Range range = p.levels[level][parent];
        if (segment - range.start >= min(range.length, p.max_lengths[level])) {
            return NO_INDEX;
        }
        slot += (segment - range.start) * slots_below;
        slots_below *= p.max_lengths[level];
        segment = parent;
    }
    return slot + segment * slots_below;
}

KERNEL(jagged_unpad, 4) {
    check_levels(p);
    u32 vector_bytes = chosen(VECTOR_BYTES, p.vector_bytes);
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 operation = chosen(OPERATION, p.operation);
    const DeviceOffsets& offsets = p.levels[depth_of(p) - 1];
    for (u64 first = first_vector(); first < p.count; first += grid_stride()) {
        Vec128 values[IN_FLIGHT];
        Vec128 others[2][IN_FLIGHT] = {};
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (operation != Operation::Copy) {
                values[i] = load_vec128(p.values + min(first + i * WARP, p.count - 1) * vector_bytes, vector_bytes);
            }
        }

        // The current segment has the vectors from `begin` to `end`. The first `kept` are in the padded form, from
        // `source` on.
        u64 segment = 0;
        u64 begin = 0;
        u64 end = 0;
        u64 kept = 0;
        u64 source = 0;
        u32 found = 0;
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            u64 at = first + i * WARP;
            if (at >= end && at < p.count && offsets.segments > 0) {
                // After the first, the next segment is most likely near: a galloping search.
                u64 gallop = i == 0 ? offsets.segments : 2;
                while (segment + gallop < offsets.segments && offsets.list[segment + gallop] * p.row_vectors <= at) {
                    segment += gallop;
                    gallop *= 2;
                }
                segment = segment_at(offsets, segment, min(gallop, offsets.segments - segment), p.row_vectors, at);
                Range range = offsets[segment];
                u64 slot = slot_of(p, segment);
                begin = range.start * p.row_vectors;
                end = begin + range.length * p.row_vectors;
                kept = slot == NO_INDEX ? 0 : min(end - begin, p.slot_vectors);
                source = slot * p.slot_vectors;
            }
            if (at - begin >= kept) {
                continue;
            }
            found |= 1 << i;
            others[0][i] = load_vec128(p.dense[0] + (source + at - begin) * vector_bytes, vector_bytes);
            if (operation == Operation::AddTwo) {
                others[1][i] = load_vec128(p.dense[1] + (source + at - begin) * vector_bytes, vector_bytes);
            }
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) {
            if (operation == Operation::Copy || (operation == Operation::Multiply && !(found >> i & 1))) {
                values[i] = others[0][i];
            } else if (found >> i & 1) {
                values[i] = combine_vec128(dtype, operation == Operation::Multiply, values[i], others[0][i]);
            }
            if (operation == Operation::AddTwo && found >> i & 1) {
                values[i] = combine_vec128(dtype, false, values[i], others[1][i]);
            }
            if (first + i * WARP < p.count) {
                store_vec128(p.result + (first + i * WARP) * vector_bytes, vector_bytes, values[i]);
            }
        }
    }
}
