// Rows of a table, and the rows that indices pair with them. `paired.rs` is the other side.
#pragma once
#include "checks.cuh"
#include "vectors.cuh"

// How many of `count` rows matter, by a list of one number or by none.
DEVICE u64 valid_count(const Ints& valid, u64 count) { return valid ? clamp<i64>(valid[0], 0, count) : count; }

struct Rows {
    Checks checks;
    Ints indices;
    Ints valid;
    Ints sources;
    u8* table;
    u8* chosen;
    u64 rows;
    u64 width;
    u32 type;

    DEVICE u64 count() const { return valid_count(valid, indices.len); }
    // The row of `chosen` that goes with an index.
    DEVICE u64 source(u64 at) const { return sources ? sources[at] : at; }
    // The table's row, or -1 for a bad index.
    DEVICE i64 row(u64 at) const {
        i64 found = indices[at];
        return checks.is_index(indices, at, found, rows) ? found : -1;
    }
};
