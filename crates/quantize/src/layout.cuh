// The parameter of both directions, and where each group lies. `layout.rs` and `gpu.rs` are the host's side.
#pragma once
#include "codec.cuh"
#include "faults.cuh"
#include "vectors.cuh"

STRUCT(Layout);

// Counts the values of a group.
#if ALIGNED
typedef i32 Count;
#else
typedef i64 Count;
#endif

// Where group `k` of a row lies. It has `count` values, and room for `slots` codes.
struct GroupSpan {
    u64 row;
    u64 k;
    u8* values;
    u8* codes;
    u8* parameters;
    Count count;
    Count slots;
};

struct QuantizeParams {
    FIELDS(QuantizeParams);

    DEVICE u32 chosen_dtype() const { return chosen(DTYPE, dtype); }
    DEVICE u32 rank() const { return thread_id() & (team - 1); }

    // Where group `k` starts, clamped to [lowest, width].
    DEVICE u64 group_start(u64 k, u64 lowest) const {
        i64 given = load_index(offsets, wide_offsets, k);
        i64 skipped = skew * k;
        i64 clamped = k == layout.groups ? layout.width
                      : k == 0           ? 0
                                         : clamp<i64>(given, lowest + skipped, layout.width + skipped) - skipped;
        if (given != clamped + skipped) {
            sink.report(skew, k, given, clamped + skipped);
        }
        return clamped;
    }

    // Group `number`, counted through all rows.
    DEVICE GroupSpan locate(u64 number) const {
        u64 row = layout.groups == 1 ? number : layout.rows == 1 ? 0 : number / layout.groups;
        u64 k = number - row * layout.groups;
        u64 start = k * layout.group_size;
        u64 end = min(layout.width, start + layout.group_size);
        if (!ALIGNED && offsets) {
            start = group_start(k, 0);
            end = group_start(k + 1, start);
        }
        u64 own_slots = layout.slots ? layout.slots : end - start;
        u8* first = bytes + row * layout.row_bytes + (ALIGNED || layout.record ? k * layout.record : start + 8 * k);
        u8* codes = first + (layout.parameters_first ? codec.parameter_bytes() : 0);
        u8* parameters = layout.parameters_first ? first : first + own_slots * codec.bits() / 8;
        GroupSpan span;
        span.row = row;
        span.k = k;
        span.values = values + (row * layout.width + start) * size_of(chosen_dtype());
        span.codes = codes;
        span.parameters = parameters;
        span.count = (Count)(end - start);
        span.slots = (Count)own_slots;
        return span;
    }

    // An MX record has an odd size.
    DEVICE bool is_aligned(const u8* at, u32 size) const {
        return codec.chosen_kind() != Kind::Mx4 && (ALIGNED || (u64)at % size == 0);
    }

    // The first `count` of `size` bytes, which is 1, 2, 4 or 8.
    DEVICE u64 load_bytes(const u8* from, u32 size, u32 count) const {
        if (is_aligned(from, size) && (ALIGNED || count == size)) {
            return size == 8   ? *(const u64*)from
                   : size == 4 ? *(const u32*)from
                   : size == 2 ? *(const u16*)from
                               : *from;
        }
        u64 bits = 0;
        for (u32 i = 0; i < (ALIGNED ? size : count); ++i) {
            bits |= (u64)from[i] << 8 * i;
        }
        return bits;
    }

    DEVICE void store_bytes(u8* to, u32 size, u32 count, u64 bits) const {
        if (!is_aligned(to, size) || !(ALIGNED || count == size) || size == 1) {
            for (u32 i = 0; i < (ALIGNED ? size : count); ++i) {
                to[i] = (u8)(bits >> 8 * i);
            }
        } else if (size == 8) {
            *(u64*)to = bits;
        } else if (size == 4) {
            *(u32*)to = (u32)bits;
        } else {
            *(u16*)to = (u16)bits;
        }
    }

    // Parameters move in two halves, which is all the alignment that they have.
    DEVICE u32 half_parameters() const { return (codec.parameter_bytes() + 1) / 2; }
    // The bytes of those codes of a vector that are among the `left` ones.
    DEVICE u32 vector_code_bytes(i64 left) const { return (u32)min<i64>(left, 4) * codec.bits() / 8; }
};
