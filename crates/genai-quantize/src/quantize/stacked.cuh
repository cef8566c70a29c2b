// The groups of the rows that an NVFP4 quantizer reads. `stacked.rs` is the CPU's side.
#pragma once
#include "segments/checks.cuh"

struct DeviceStack {
    FIELDS(DeviceStack);

    // The rows after the last group count as one more, and so does a row with a bad index.
    DEVICE u64 group_of(const Checks& checks, u64 row) const {
        i64 group = groups[row];
        return checks.is_index(groups, row, group, starts.len) ? group : starts.len - 1;
    }

    DEVICE float global_scale(const float* given, u64 group) const {
        if (group + 1 == starts.len) {
            return 0;
        }
        return given ? given[group * global_stride] : 1;
    }

    DEVICE u64 scale_row(const Checks& checks, u64 group, u64 row) const {
        u64 start = checks.length(starts, group, scale_rows - 1);
        return start + checks.length(within, row, scale_rows - 1 - start);
    }
};
