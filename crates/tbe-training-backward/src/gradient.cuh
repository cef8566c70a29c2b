// The gradient of the output. `gradient.rs` is the host's side.
#pragma once
#include "prelude.cuh"

struct GradientParams {
    FIELDS(GradientParams);

    // Turns the start of `dim` elements in a contiguous gradient into their real start. False unless all of them exist.
    DEVICE bool locate(u64& start, u32 dim) const {
        if (len < dim || start > len - dim) {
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
