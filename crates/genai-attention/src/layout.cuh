// Where a cache's rows lie. `layout.rs` says what the fields mean.
#pragma once
#include "checks.cuh"

// The numbers of `CacheFormat`.
constexpr u32 CACHE_BF16 = 0;
constexpr u32 CACHE_FP8 = 1;
constexpr u32 CACHE_INT4 = 2;
constexpr u32 CACHE_FP8_PER_HEAD = 3;

constexpr u32 MAX_HEAD_DIM = 256;
constexpr u32 HEADER_BYTES = 4;
constexpr u32 NO_PAGE = ~0u;

struct Layout {
    Ints block_table;
    u32 format;
    u32 head_dim;
    u32 kv_heads;
    u32 groups;
    u32 separate_scales;
    u32 row_bytes;
    u32 sequences;
    u32 capacity;
    u32 pages;
    u32 page_size;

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
