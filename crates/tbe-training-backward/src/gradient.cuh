// The gradient of the output. `gradient.rs` is the host's side.
#pragma once
#include "prelude.cuh"

struct Gradient {
    const u8* data;
    u64 length;
    u64 width;
    u64 stride;

    // Turns the start of `dim` elements in a contiguous gradient into their real start. False unless all of them exist.
    DEVICE bool locate(u64& start, u32 dim) const {
        if (length < dim || start > length - dim) {
            return false;
        }
        if (width == 0) {
            return true;
        }
        u64 row = start / width;
        u64 column = start - row * width;
        start = row * stride + column;
        return column + dim <= width;
    }
};
