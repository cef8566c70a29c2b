// The slot mapping: each token's sequence, position and slot in the cache. `places.rs` is the CPU's side.
#pragma once
#include "layout.cuh"

struct Token {
    u64 position;
    u64 slot;
    u32 sequence;
    // False for padding, and for a token whose sequence, position or page is out of bounds.
    bool is_live;
    bool has_scales;
};

struct DevicePlaces {
    FIELDS(DevicePlaces);

    // The layout is read, and the slot found, only for a call that `stores`.
    DEVICE Token find(u64 index, bool stores, const DeviceLayout& layout) const {
        i64 position = positions[index];
        i64 sequence = sequences ? sequences[index] : (i64)index;
        if (position == -1 || (valid_count && (i64)index >= valid_count[0])) {
            return {};
        }
        if (checks.within(positions, index, position, 0, ~0ull >> 1) != position) {
            return {};
        }
        if (!checks.is_index(sequences, index, sequence, max_sequences)) {
            return {};
        }
        Token token = {};
        token.position = (u64)position;
        token.sequence = (u32)sequence;
        token.is_live = true;
        token.has_scales = !scales_known || scales_known[index];
        if (!stores) {
            return token;
        }
        i64 cache_position = cache_positions[index];
        if (!checks.is_index(cache_positions, index, cache_position, layout.capacity)) {
            return {};
        }
        u32 page = layout.page(checks, token.sequence, (u32)cache_position / layout.page_size);
        if (page == NO_PAGE) {
            return {};
        }
        token.slot = mul_wide(page, layout.page_size) + (u32)cache_position % layout.page_size;
        return token;
    }
};
