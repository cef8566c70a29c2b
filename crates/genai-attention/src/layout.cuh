// Where a cache's rows lie. `layout.rs` says what the fields mean.
#pragma once
#include "checks.cuh"

// The numbers of `CacheFormat`.
constexpr u32 CACHE_BF16 = 0, CACHE_FP8 = 1, CACHE_INT4 = 2, CACHE_FP8_PER_HEAD = 3;

constexpr u32 MAX_WIDTH = 256, HEADER = 4, NO_PAGE = ~0u;

struct Layout {
    Ints table;
    u32 format, width, heads, groups, apart, row_bytes, sequences, capacity, pages, page_size;

    // A sequence's page of this number, which is `position / page_size` for a position below the capacity.
    // An entry outside the pool is reported, and gives NO_PAGE.
    DEVICE u32 page(const Checks& checks, u32 sequence, u32 number) const {
        if (!table) return sequence;
        u64 at = wide_product(sequence, capacity / page_size) + number;
        i64 found = table[at];
        return checks.is_index(table, at, found, pages) ? (u32)found : NO_PAGE;
    }
};
