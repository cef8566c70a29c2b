// The rows that a gather or a scatter pairs by index. `indexed.rs` explains each field.
#pragma once
#include "segments/checks.cuh"
#include "vectors.cuh"

// How many of `count` rows matter, by a list of one number or by none.
DEVICE u64 valid_count(const DeviceInts& valid, u64 count) { return valid ? clamp<i64>(valid[0], 0, count) : count; }

struct DeviceIndexedRows {
    FIELDS(DeviceIndexedRows);

    DEVICE u64 count() const { return valid_count(valid, indices.len); }
    // The row of `gathered` that goes with an index.
    DEVICE u64 source(u64 at) const { return sources ? sources[at] : at; }
    // The table's row, or -1 for a bad index.
    DEVICE i64 row(u64 at) const {
        i64 found = indices[at];
        return checks.is_index(indices, at, found, table_rows) ? found : -1;
    }
};
