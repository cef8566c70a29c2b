// Which keys each query sees. `Mask` in `mask.rs` gives the rules.
//
// Queries and keys are both counted from the sequence's start. A query's position among the keys is its number plus
// `shift()`.
#pragma once
#include "prelude.cuh"

struct alignas(16) Sequence {
    FIELDS(Sequence);

    DEVICE i32 shift() const { return keys - queries; }
};

STRUCT(IntervalSummary);
STRUCT(MaskRule);

// It is empty unless `begin < end`.
struct Interval {
    i32 begin;
    i32 end;

    DEVICE bool is_empty() const { return begin >= end; }
    DEVICE bool has(i32 at) const { return begin <= at && at < end; }
    DEVICE bool meets(Interval other) const { return max(begin, other.begin) < min(end, other.end); }
    DEVICE Interval below(i32 limit) const { return {begin, min(end, limit)}; }

    // Bit `i` says whether it has `first + i`.
    DEVICE u32 bits(i32 first) const { return bits_below(end, first) & ~bits_below(begin, first); }

  private:
    DEVICE static u32 bits_below(i32 limit, i32 first) {
        return (u32)((1ull << (clamp(limit, first, first + 32) - first)) - 1);
    }
};

// The union of intervals that begin in ascending order. Any may be empty.
struct IntervalSet {
    Interval parts[3];

    DEVICE bool has(i32 at) const { return parts[0].has(at) || parts[1].has(at) || parts[2].has(at); }
    DEVICE bool meets(Interval other) const {
        return parts[0].meets(other) || parts[1].meets(other) || parts[2].meets(other);
    }
    DEVICE u32 bits(i32 first) const { return parts[0].bits(first) | parts[1].bits(first) | parts[2].bits(first); }
};

// The tiles of `TILE` columns that meet a set, in ascending order. Tiles start at multiples of `TILE`.
template <u32 TILE> struct TileWalk {
    i32 count;

    DEVICE explicit TileWalk(const IntervalSet& set) : count(0) {
        i32 next = 0;
#pragma unroll
        for (u32 i = 0; i < 3; ++i) {
            Interval part = set.parts[i];
            i32 begin = part.is_empty() ? next : max(next, (i32)((u32)part.begin / TILE));
            next = part.is_empty() ? next : max(next, (i32)(((u32)part.end + TILE - 1) / TILE));
            first_step[i] = count;
            skipped[i] = begin - count;
            count += next - begin;
        }
    }

    // The first column of the tile at a step below `count`.
    DEVICE i32 operator[](i32 step) const {
        return (step + (step >= first_step[2] ? skipped[2] : step >= first_step[1] ? skipped[1] : skipped[0])) * TILE;
    }

  private:
    i32 first_step[3];
    i32 skipped[3];
};

// The rules but for the caller's intervals, which `ListedMask` has.
struct Mask {
    const MaskRule& rule;
    Sequence sequence;

    // The keys that a query sees: two intervals. It must be below `sequence.queries`, or the result is unspecified.
    DEVICE IntervalSet keys_of(i32 query) const { return keys_of_any({query, query + 1}); }

    // The queries that see a key, which must be below `sequence.keys`.
    DEVICE IntervalSet queries_of(i32 key) const { return queries_of_any({key, key + 1}); }

    // At least the keys that any of these queries sees. They are inside the sequence, and not none.
    DEVICE IntervalSet keys_of_any(Interval queries) const {
        i32 first = queries.begin + sequence.shift();
        i32 last = queries.end - 1 + sequence.shift();
        Interval history = {sees_all_before(last) ? 0 : window_begin(first), history_end(is_context(first), last)};
        Interval targets = {0, 0};
        if (last >= sequence.history) {
            targets = {group_begin(max(first, sequence.history)), last + 1};
        }
        return {{history, targets, {0, 0}}};
    }

    // At least the queries that see any of these keys. They are inside the sequence, and not none.
    DEVICE IntervalSet queries_of_any(Interval keys) const {
        i32 last = keys.end - 1;
        Interval contexts = {0, 0};
        Interval window = {keys.begin - rule.right, 0};
        Interval full = {0, 0};
        if (keys.begin < sequence.history) {
            i32 reach = max(min(last, sequence.history - 1), sequence.contexts - 1) + rule.left;
            window.end = reach >= sequence.history ? sequence.keys : reach + 1;
            if (sequence.contexts > 0) {
                contexts = {sequence.shift(), sequence.contexts};
            }
            if (rule.full > 0) {
                full = {max(sequence.history - rule.full, window.begin), sequence.keys};
            }
        }
        if (last >= sequence.history) {
            window.end = max(window.end, min(group_begin(last) + rule.group, sequence.keys));
        }
        return {{as_queries(contexts), as_queries(window), as_queries(full)}};
    }

    // Whether all these queries are sure to see all these keys. It is false if either reaches past the sequence.
    DEVICE bool is_whole(Interval queries, Interval keys) const {
        i32 first = queries.begin + sequence.shift();
        i32 last = queries.end - 1 + sequence.shift();
        i32 begin = sees_all_before(first) ? 0 : window_begin(last);
        return queries.end <= sequence.queries && begin <= keys.begin &&
               keys.end <= history_end(is_context(last), first);
    }

  private:
    // These take positions.
    DEVICE bool is_context(i32 at) const { return max(at, 0) < sequence.contexts; }
    DEVICE bool sees_all_before(i32 at) const { return rule.full > 0 && at >= sequence.history - rule.full; }
    DEVICE i32 window_begin(i32 at) const {
        i32 begin = min(at, sequence.history) - rule.left;
        return begin < max(sequence.contexts, 1) ? 0 : begin;
    }
    DEVICE i32 history_end(bool of_context, i32 at) const {
        return of_context ? sequence.history : min(at + rule.right + 1, sequence.history);
    }
    DEVICE i32 group_begin(i32 at) const {
        return rule.group == 1 ? at : at - (i32)((u32)(at - sequence.history) % (u32)rule.group);
    }
    DEVICE Interval as_queries(Interval positions) const {
        return {max(positions.begin - sequence.shift(), 0), positions.end - sequence.shift()};
    }
};

// The caller's intervals, which narrow a `Mask` further. Only for a rule whose `bounds` is not null.
struct ListedMask {
    const MaskRule& rule;
    i32 query_start;
    u32 head;

    DEVICE Interval interval(i32 query, u32 number) const {
        const i32* bounds = rule.bounds + head * rule.strides[0] + (u32)(query_start + query) * rule.strides[2];
        return {number ? bounds[(2 * number - 1) * rule.strides[1]] : 0, bounds[2 * number * rule.strides[1]]};
    }

    // Bit `i` says whether a query inside the sequence may see key `first_key + i`.
    DEVICE u32 bits(i32 query, i32 first_key) const {
        u32 found = 0;
        for (u32 number = 0; number < rule.intervals; ++number) {
            found |= interval(query, number).bits(first_key);
        }
        return found;
    }

    // Whether any of these queries, which are inside the sequence, may see any of these keys. If not, skip the tile.
    DEVICE bool meets(Interval queries, Interval keys) const {
        bool found = false;
        for (u32 chunk = chunk_of(queries.begin); chunk <= chunk_of(queries.end - 1); ++chunk) {
            for (u32 number = 0; number < rule.intervals; ++number) {
                IntervalSummary all = summary(chunk, number);
                found |= keys.meets({all.any_begin, all.any_end});
            }
        }
        return found;
    }

    // Whether all of them are sure to see all.
    DEVICE bool is_whole(Interval queries, Interval keys) const {
        bool whole = true;
        for (u32 chunk = chunk_of(queries.begin); chunk <= chunk_of(queries.end - 1); ++chunk) {
            bool found = false;
            for (u32 number = 0; number < rule.intervals; ++number) {
                IntervalSummary all = summary(chunk, number);
                found |= all.all_begin <= keys.begin && keys.end <= all.all_end;
            }
            whole &= found;
        }
        return whole;
    }

  private:
    DEVICE u32 chunk_of(i32 query) const { return (u32)(query_start + query) / SUMMARY_TOKENS; }
    DEVICE IntervalSummary summary(u32 chunk, u32 number) const {
        return rule.summaries[head * rule.summaries_per_head + (u64)chunk * rule.intervals + number];
    }
};
