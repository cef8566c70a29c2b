// Reading offsets, lengths and indices that may be bad. `Violation::error` turns the reports into errors.
#pragma once
#include "faults.cuh"

constexpr i64 I64_MAX = ~0ull >> 1;

// A list of i32 or i64: `Ints::device()`.
struct DeviceInts {
    FIELDS(DeviceInts);

    DEVICE i64 operator[](u64 at) const { return load_index(data, wide, at); }
    // Every STEP-th of the `count` elements from `at` on, and `absent` after those. All loads are in flight at once.
    template <u32 STEP, u32 N> DEVICE void load_strided(i64 (&values)[N], u64 at, i32 count, i64 absent) const {
        if (wide) {
#pragma unroll
            for (u32 i = 0; i < N; ++i) {
                values[i] = (i32)(i * STEP) < count ? ((const i64*)data + at)[i * STEP] : absent;
            }
        } else {
#pragma unroll
            for (u32 i = 0; i < N; ++i) {
                values[i] = (i32)(i * STEP) < count ? ((const i32*)data + at)[i * STEP] : absent;
            }
        }
    }
    // Prefetches those elements from `begin` to `end` that exist, as far as 64 bytes for each calling thread go.
    DEVICE void prefetch_range(u64 begin, u64 end, u32 thread) const {
        u64 at = begin + ((u64)thread << (wide ? 3 : 4));
        if (at < min(end, len)) {
            prefetch((const u8*)data + (at << (wide ? 3 : 2)));
        }
    }
    DEVICE explicit operator bool() const { return data != nullptr; }
};
typedef DeviceInts Ints;

struct Span {
    u64 begin;
    u64 end;

    DEVICE u64 size() const { return end - begin; }
};

// What `check::gpu::checks` returns. Each method reports a bad value, and returns one that is safe to use.
struct Checks {
    FIELDS(Checks);

    // `name` comes from a list, or from `check::gpu::name_id`.
    DEVICE void report(u32 violation, u32 name, u64 position, i64 found, i64 bound) const {
        sink.report((i64)name << 8 | violation, (i64)position, found, bound);
    }

    // Whether `found`, which is `list[at]`, is an index into `count` things.
    DEVICE bool is_index(const Ints& list, u64 at, i64 found, u64 count) const {
        if ((u64)found < count) {
            return true;
        }
        report(Violation::Below, list.name, at, found, (i64)count);
        return false;
    }

    // `found`, which is `list[at]`, clamped to [low, high].
    DEVICE i64 within(const Ints& list, u64 at, i64 found, i64 low, i64 high) const {
        if (found >= low && found <= high) {
            return found;
        }
        i64 bound = found < low ? low : high;
        report(found < low ? Violation::AtLeast : Violation::AtMost, list.name, at, found, bound);
        return bound;
    }

    DEVICE u64 length(const Ints& lengths, u64 at, u64 longest) const {
        return within(lengths, at, lengths[at], 0, (i64)longest);
    }

    // Segment `at`, which runs from `offsets[at]` to the next offset, inside `rows` rows.
    DEVICE Span span(const Ints& offsets, u64 at, u64 rows) const {
        i64 first = offsets[at];
        i64 second = offsets[at + 1];
        i64 begin = within(offsets, at, first, 0, (i64)rows);
        return {(u64)begin, (u64)within(offsets, at + 1, second, begin, (i64)rows)};
    }

    DEVICE void equals(const Ints& list, u64 at, i64 expected) const {
        if (list[at] != expected) {
            report(Violation::Exactly, list.name, at, list[at], expected);
        }
    }

    // Checks one of some offsets that ascend within `rows`. A bad neighbour is left to its own check.
    DEVICE void offset(const Ints& offsets, u64 at, i64 rows) const {
        i64 low = at == 0 ? 0 : offsets[at - 1];
        within(offsets, at, offsets[at], low < 0 || low > rows ? 0 : low, rows);
    }

    // The same for offsets that start at 0 and end at `rows`.
    DEVICE void partition(const Ints& offsets, u64 at, i64 rows) const {
        offset(offsets, at, rows);
        if (at == 0) {
            equals(offsets, at, 0);
        }
        if (at + 1 == offsets.len) {
            equals(offsets, at, rows);
        }
    }
};
