// Where a cache's rows lie. `layout.rs` says what the fields mean.
#pragma once
#include "checks.cuh"

// The numbers of `CacheFormat`.
constexpr u32 CACHE_BF16 = 0;
constexpr u32 CACHE_FP8 = 1;
constexpr u32 CACHE_INT4 = 2;
constexpr u32 CACHE_FP8_PER_HEAD = 3;

constexpr u32 MAX_WIDTH = 256;
constexpr u32 HEADER = 4;
constexpr u32 NO_PAGE = ~0u;

struct Layout {
    Ints table;
    u32 format;
    u32 width;
    u32 heads;
    u32 groups;
    u32 apart;
    u32 row_bytes;
    u32 sequences;
    u32 capacity;
    u32 pages;
    u32 page_size;

    // A sequence's page of this number, which is `position / page_size` for a position below the capacity.
    // An entry outside the pool is reported, and gives NO_PAGE.
    DEVICE u32 page(const Checks& checks, u32 sequence, u32 number) const {
        if (!table) {
            return sequence;
        }
        u64 at = mul_wide(sequence, capacity / page_size) + number;
        i64 found = table[at];
        return checks.is_index(table, at, found, pages) ? (u32)found : NO_PAGE;
    }
};
