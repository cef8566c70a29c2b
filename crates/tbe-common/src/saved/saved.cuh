// What a forward call saves for its backward call. `mod.rs` describes the layout.
#pragma once
#include "prelude.cuh"

STRUCT(SavedHeader);
STRUCT(GradientRow);

struct HeaderInit {
    FIELDS(HeaderInit);

    DEVICE void write() const {
        if (header) {
            *header = {step ? *step : 1, 0};
        }
    }
};

struct SavedParams {
    FIELDS(SavedParams);

    // Outside the list, `at` being -1 included, this is `no_row`.
    DEVICE u64 key(u32 at) const { return at < lookups ? min(load_key(keys, wide_keys, at), no_row) : no_row; }
};
