// Where a call's tokens belong. `places.rs` is the other side.
#pragma once
#include "layout.cuh"

struct Place {
    u64 position;
    u64 slot;
    u32 sequence;
    // False for padding, and for a token whose place is bad.
    bool is_live;
    bool has_scales;
};

struct Places {
    Checks checks;
    Ints positions;
    Ints sequences;
    Ints cache_positions;
    Ints valid_count;
    const u8* scales_known;
    u64 limit;

    // The layout is read, and the slot found, only for a call that `stores`.
    DEVICE Place find(u64 token, bool stores, const Layout& layout) const {
        i64 position = positions[token];
        i64 sequence = sequences ? sequences[token] : (i64)token;
        if (position == -1 || (valid_count && (i64)token >= valid_count[0])) {
            return {};
        }
        if (checks.within(positions, token, position, 0, ~0ull >> 1) != position) {
            return {};
        }
        if (!checks.is_index(sequences, token, sequence, limit)) {
            return {};
        }
        Place place = {(u64)position, 0, (u32)sequence, true, !scales_known || scales_known[token]};
        if (!stores) {
            return place;
        }
        i64 at = cache_positions[token];
        if (!checks.is_index(cache_positions, token, at, layout.capacity)) {
            return {};
        }
        u32 page = layout.page(checks, place.sequence, (u32)at / layout.page_size);
        if (page == NO_PAGE) {
            return {};
        }
        place.slot = mul_wide(page, layout.page_size) + (u32)at % layout.page_size;
        return place;
    }
};
