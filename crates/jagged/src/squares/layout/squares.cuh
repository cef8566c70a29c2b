// Packed squares, whose offsets may be bad. A bad square is reported, and counts as empty.
#pragma once
#include "offsets.cuh"

struct Square {
    u64 segment;
    u64 start;
    u64 side;
    // The first row of its segment of the sources.
    u64 source;
};

DEVICE u64 floor_sqrt(u64 number) {
    u64 root = (u64)fast_sqrt((float)number);
    while (root * root > number) {
        --root;
    }
    while ((root + 1) * (root + 1) <= number) {
        ++root;
    }
    return root;
}

struct DeviceSquares {
    FIELDS(DeviceSquares);

    DEVICE u64 due_side(u64 segment) const {
        return has_sources ? max(sources[segment].length, 1ull) - 1 : floor_sqrt(offsets[segment].length);
    }

    DEVICE Square operator[](u64 segment) const {
        Range range = offsets[segment];
        u64 side = due_side(segment);
        bool is_valid = side <= max_side && side * side == range.length;
        return {segment, range.start, is_valid ? side : 0, sources.start(segment)};
    }

    // The whole grid calls this.
    DEVICE void check(const Checks& checks) const {
        offsets.check(checks, THREADS);
        if (has_sources) {
            sources.check(checks, THREADS);
        }
        for (u64 segment = grid_thread(THREADS); segment < offsets.segments; segment += grid_size(THREADS)) {
            Range range = offsets[segment];
            u64 side = due_side(segment);
            u64 due = min(side, max_side) * min(side, max_side);
            if (range.length != due || side > max_side) {
                checks.report(side > max_side ? Violation::AtMost : Violation::Exactly, offsets.list.name, segment + 1,
                              offsets.list[segment + 1], range.start + due);
            }
        }
    }

    // Each group of 32 lanes takes an equal share of the elements, and calls `each(square, first, end)` for the rows
    // that begin in it. The whole grid calls this.
    template <class Each> DEVICE void for_each_band(Each each) const {
        for (u64 begin = grid_thread(THREADS) / 32 * GROUP_ELEMENTS; begin < offsets.rows;
             begin += grid_size(THREADS) / 32 * GROUP_ELEMENTS) {
            u64 end = begin + GROUP_ELEMENTS;
            u64 segment = last_segment_from(begin, offsets.segments, [&](u64 at) { return offsets.start(at); });
            for (; segment < offsets.segments && offsets.start(segment) < end; ++segment) {
                Square square = (*this)[segment];
                if (square.side) {
                    u64 first = div_u64(max(begin, square.start) - square.start + square.side - 1, square.side);
                    each(square, first, min(div_u64(end - square.start + square.side - 1, square.side), square.side));
                }
            }
        }
    }
};
