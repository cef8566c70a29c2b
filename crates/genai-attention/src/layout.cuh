// Where a cache's rows lie. `layout.rs` says what the fields mean.
#pragma once
#include "segments/checks.cuh"

constexpr u32 NO_PAGE = ~0u;

struct DeviceLayout {
    FIELDS(DeviceLayout);

    // The physical page of a sequence's `logical_page`, which is `position / page_size` for a position below the
    // capacity. An entry outside the pool is reported, and gives NO_PAGE.
    DEVICE u32 page(const Checks& checks, u32 sequence, u32 logical_page) const {
        if (!block_table) {
            return sequence;
        }
        u64 entry = mul_wide(sequence, capacity / page_size) + logical_page;
        i64 found = block_table[entry];
        return checks.is_index(block_table, entry, found, pages) ? (u32)found : NO_PAGE;
    }
};
