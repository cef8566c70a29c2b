// The operands of a call. `problem.rs` describes the fields.
#pragma once
#include "mask.cuh"
#include "rows.cuh"

struct Bias {
    FIELDS(Bias);

    // The row of a query, whose elements belong to the sequence's keys.
    DEVICE u8* row(const Sequence& sequence, u32 head, i32 query) const {
        u32 position = query + max(sequence.shift(), 0);
        return data + sequence.index * sequence_pitch + head * head_pitch + position * row_pitch;
    }
};

struct PageTable {
    FIELDS(PageTable);

    DEVICE u32 page_size() const { return keys.tokens; }

    // The id of the page that holds a key below `sequence.history`.
    DEVICE u64 page(const Sequence& sequence, u32 key) const {
        return load_index(ids, wide_ids, sequence.first_page + key / page_size());
    }

    // That key's row in `half`, which is `keys` or `values`.
    DEVICE const u8* row(const Rows& half, const Sequence& sequence, u32 head, u32 key) const {
        return half.at(key % page_size(), head) + page(sequence, key) * page_pitch;
    }
};

struct Problem {
    FIELDS(Problem);

    // Where a query's entry is in `log_sums` and `deltas`.
    DEVICE u64 statistic(u32 token, u32 head) const { return (u64)head * queries.tokens + token; }

    DEVICE float query_scale(u32 token) const { return query_scales[token * query_scale_stride]; }
};
