// The offsets of a jagged tensor, which may be bad.
//
// A kernel checks them once and otherwise reads them clamped. Whatever they are, the segments and the rows outside
// them cover every row, so that a result is written in full.
#pragma once
#include "segments/checks.cuh"
#include "vec128.cuh"

// Splits a linear index: returns `number % base`, and leaves `number / base` in `number`.
DEVICE u64 pop_digit(u64& number, u64 base) {
    u64 rest = div_u64(number, base);
    u64 digit = number - rest * base;
    number = rest;
    return digit;
}

// The last segment whose `start(segment)` is at most `row`, or the first if none is. Bad offsets give any segment.
template <class Start> DEVICE u64 last_segment_from(u64 row, u64 segments, Start start) {
    u64 low = 0;
    for (u64 span = segments; span > 1; span -= span / 2) {
        low += start(low + span / 2) <= row ? span / 2 : 0;
    }
    return low;
}

struct Range {
    u64 start;
    u64 length;
};

struct DeviceOffsets {
    FIELDS(DeviceOffsets);

    DEVICE u64 start(u64 segment) const { return clamp<i64>(list[segment], 0, (i64)rows); }

    DEVICE Range operator[](u64 segment) const {
        u64 first = start(segment);
        u64 end = start(segment + 1);
        return {first, max(first, end) - first};
    }

    // The whole grid calls this.
    DEVICE void check(const Checks& checks, u32 threads) const {
        for (u64 at = grid_thread(threads); at <= segments; at += grid_size(threads)) {
            // A bad neighbour is reported by its own thread.
            checks.within(list, at, list[at], at > 0 && (u64)list[at - 1] <= highest ? list[at - 1] : 0, (i64)highest);
        }
    }

    // Zeroes the rows before the first segment and after the last. The whole grid calls this.
    DEVICE void zero_outside(u8* to, u64 pitch, u32 element_bytes, u32 threads) const {
        u32 vector_bytes = pitch % 16 ? element_bytes : 16;
        u64 before = start(0) * pitch;
        u64 after = start(segments) * pitch;
        for (u64 byte = grid_thread(threads) * vector_bytes; byte < before + (rows * pitch - after);
             byte += grid_size(threads) * vector_bytes) {
            store_vec128(to + (byte < before ? byte : after + (byte - before)), vector_bytes, {});
        }
    }
};
