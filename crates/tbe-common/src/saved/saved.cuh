// What a forward call saves for its backward call. `mod.rs` describes the layout.
#pragma once
#include "prelude.cuh"

struct Header {
    i64 step;
    u64 refused;
};

// What one thread of the first kernel on a batch writes. Both pointers may be null.
struct Opening {
    Header* header;
    const i64* step;

    DEVICE void write() const {
        if (header) {
            *header = {step ? *step : 1, 0};
        }
    }
};

struct alignas(16) Source {
    u64 gradient;
    float scale;
    u32 unused;
};

struct Saved {
    Header* header;
    Source* sources;
    void* keys;
    u32* picks;
    u64 no_row;  // the key of a lookup that means no row
    u32 lookups;
    u32 source_count;
    u32 wide_keys;

    // Outside the list, `at` being -1 included, this is `no_row`.
    DEVICE u64 key(u32 at) const { return at < lookups ? min(load_key(keys, wide_keys, at), no_row) : no_row; }
};
