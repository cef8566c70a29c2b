// The parameter of both directions, and where each group lies. `layout.rs` and `gpu.rs` are the host's side.
//
// KIND: the format. TYPE: that of the values. ALIGNED: all runs of four values are whole, and they, their codes and the
// parameters allow wide accesses. A group then has fewer than 2^30 values.
#pragma once
#include "codec.cuh"
#include "faults.cuh"
#include "vectors.cuh"

constexpr u32 THREADS = 256;
constexpr u32 RUNS = 4;
// What a report starts with, unless it is about a border.
constexpr i64 OVERFLOW_FAULT = -1;
constexpr i64 PADDING_FAULT = -2;

// Counts the values of a group.
#if ALIGNED
typedef i32 Count;
#else
typedef i64 Count;
#endif

struct Place {
    u64 row;
    u64 k;
    u8* values;
    u8* codes;
    u8* parameters;
    Count count;
    Count slots;
};

struct Job {
    u64 rows;
    u64 width;
    u64 row_bytes;
    u64 groups;
    u64 group;
    u64 slots;
    u64 record;
    u64 parameters_first;
    Codec codec;
    u8* values;
    u8* bytes;
    // may be null
    const void* borders;
    const void* ranges;
    FaultSink sink;
    u64 pieces;
    u32 wide_borders;
    u32 skew;
    u32 given_type;
    u32 team;

    DEVICE u32 type() const { return chosen(TYPE, given_type); }
    DEVICE u32 rank() const { return thread_id() & (team - 1); }

    // Where group `k` starts, held from `lowest` to the width.
    DEVICE u64 border(u64 k, u64 lowest) const {
        i64 given = load_index(borders, wide_borders, k);
        i64 skipped = skew * k;
        i64 held = k == groups ? width : k == 0 ? 0 : clamp<i64>(given, lowest + skipped, width + skipped) - skipped;
        if (given != held + skipped) {
            sink.report(skew, k, given, held + skipped);
        }
        return held;
    }

    // Group `number`, counted through all rows.
    DEVICE Place place(u64 number) const {
        u64 row = groups == 1 ? number : rows == 1 ? 0 : number / groups;
        u64 k = number - row * groups;
        u64 start = k * group;
        u64 end = min(width, start + group);
        if (!ALIGNED && borders) {
            start = border(k, 0);
            end = border(k + 1, start);
        }
        u64 own_slots = slots ? slots : end - start;
        u8* first = bytes + row * row_bytes + (ALIGNED || record ? k * record : start + 8 * k);
        u8* codes = first + (parameters_first ? codec.parameter_bytes() : 0);
        u8* parameters = parameters_first ? first : first + own_slots * codec.bits() / 8;
        return {row,
                k,
                values + (row * width + start) * size_of(type()),
                codes,
                parameters,
                (Count)(end - start),
                (Count)own_slots};
    }

    // An MX record has an odd size.
    DEVICE bool is_aligned(const u8* at, u32 size) const {
        return codec.kind() != MX4 && (ALIGNED || (u64)at % size == 0);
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
    // The bytes of those codes of a run that are among the `left` ones.
    DEVICE u32 run_bytes(i64 left) const { return (u32)min<i64>(left, 4) * codec.bits() / 8; }
};
