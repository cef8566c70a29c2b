// Copies pieces, which are ranges of columns, from some matrices to others.
//
// A thread owns up to 16 bytes of the targets' columns. It finds the pieces that cover them, and then goes down some
// rows with four loads in flight, so memory bandwidth is the limit. Every element is stored once: as zero where no
// piece covers it, and from registers where several pieces are summed or share a unit.
#include "checks.cuh"
#include "units.cuh"

constexpr u32 THREADS = 256;
constexpr u32 IN_FLIGHT = 4;
constexpr u32 NEAR = 40;
constexpr u32 NONE = ~0u;

struct Matrix {
    u8* data;
    u64 pitch;
    u32 width;
    // For a target, the units of a row of those before it.
    u32 first_unit;
};

struct Columns {
    // The sources, and then the targets. `far` has them if they are more than NEAR.
    Matrix near[NEAR];
    const Matrix* far;
    // A table of six columns, or else the three lists of a permutation.
    Ints table;
    Ints offsets;
    Ints order;
    Ints permuted_offsets;
    Checks checks;
    u64 rows;
    u32 sources;
    u32 targets;
    u32 pieces;
    u32 features;
    // The units in a row of all targets, and the threads for them: a power of two, or a multiple of the warp.
    u32 units;
    u32 across;
    u32 rows_each;
    u32 size;
    u32 unit;
    u32 type;
    u32 reverse;
    u32 sum;
};

struct Piece {
    u64 source;
    u64 target;
    u64 from;
    u64 to;
    u64 length;
};

DEVICE const Matrix& matrix(const Columns& p, u32 index) { return (p.far ? p.far : p.near)[index]; }

DEVICE Piece read_piece(const Columns& p, u64 i) {
    Piece piece = {};
    if (p.table) {
        piece = {(u64)p.table[6 * i], (u64)p.table[6 * i + 1], (u64)p.table[6 * i + 2], (u64)p.table[6 * i + 3],
                 (u64)p.table[6 * i + 4]};
    } else {
        u64 feature = p.order[i];
        piece.from = feature < p.features ? p.offsets[feature] : -1;
        piece.to = p.permuted_offsets[i];
        piece.length = (u64)p.permuted_offsets[i + 1] - piece.to;
    }
    return p.reverse ? Piece{piece.target, piece.source, piece.to, piece.from, piece.length} : piece;
}

// The rules of `read` in cpu.rs.
DEVICE void check_piece(const Columns& p, u64 i) {
    u32 inputs = p.reverse ? p.targets : p.sources;
    u32 outputs = p.sources + p.targets - inputs;
    auto input = [&](i64 index) { return (i64)matrix(p, (p.reverse ? p.sources : 0) + index).width; };
    auto output = [&](i64 index) { return (i64)matrix(p, (p.reverse ? 0 : p.sources) + index).width; };
    auto within = [&](const Ints& list, u64 at, i64 low, i64 high) {
        return p.checks.within(list, at, list[at], low, high) == list[at];
    };
    if (p.table) {
        const Ints& t = p.table;
        i *= 6;
        if (!p.checks.is_index(t, i, t[i], inputs) || !p.checks.is_index(t, i + 1, t[i + 1], outputs)) {
            return;
        }
        if (!within(t, i + 2, 0, input(t[i])) || !within(t, i + 3, 0, output(t[i + 1]))) {
            return;
        }
        within(t, i + 4, 0, min(input(t[i]) - t[i + 2], output(t[i + 1]) - t[i + 3]));
        return;
    }
    i64 feature = p.order[i];
    if (!p.checks.is_index(p.order, i, feature, p.features) || !within(p.offsets, feature, 0, input(0))) {
        return;
    }
    if (!within(p.offsets, feature + 1, p.offsets[feature], input(0)) ||
        !within(p.permuted_offsets, i, 0, i == 0 ? 0 : output(0))) {
        return;
    }
    p.checks.equals(p.permuted_offsets, i + 1, p.permuted_offsets[i] + (p.offsets[feature + 1] - p.offsets[feature]));
    if (i + 1 == p.pieces) {
        p.checks.equals(p.permuted_offsets, i + 1, output(0));
    }
}

// A thread's columns of its target.
struct Owned {
    u32 target;
    u32 column;
    u32 count;

    DEVICE u64 key() const { return (u64)target << 32 | column; }
};

struct Found {
    u32 piece;
    bool more;
};

// The first piece from `start` on that covers some of the thread's columns. The whole warp calls this.
DEVICE Found find_piece(const Columns& p, Owned owned, u32 start) {
    if (!p.table && !p.reverse) {
        // A permutation's pieces lie side by side.
        if (start >= p.pieces) {
            return {NONE, false};
        }
        u32 piece =
            start ? start : last_where(0, p.pieces - 1, [&](u32 i) { return p.permuted_offsets[i] <= owned.column; });
        return {piece, p.permuted_offsets[piece + 1] < owned.column + owned.count};
    }
    // Each lane looks at one piece for the whole warp, and all look at those that touch the warp's columns.
    auto touches = [&](u32 i, u64 low, u64 high) {
        Piece piece = read_piece(p, i);
        u64 key = piece.target << 32 | piece.to;
        return key < high && key + piece.length > low;
    };
    u64 low = shuffle(owned.key(), 0);
    u64 high = shuffle(owned.key(), WARP - 1) + owned.count;
    Found found = {NONE, false};
    for (u32 base = 0; base < p.pieces; base += WARP) {
        for (Lanes hits = warp_ballot(base + lane_id() < p.pieces && touches(base + lane_id(), low, high)); hits;
             hits &= hits - 1) {
            u32 i = base + popc(~hits & (hits - 1));
            if (i < start || !touches(i, owned.key(), owned.key() + owned.count)) {
                continue;
            }
            if (found.piece == NONE) {
                found.piece = i;
            } else {
                found.more = true;
            }
        }
    }
    return found;
}

// The part of a piece that lands in a thread's unit: its elements from `first` to `last`, if the unit began at `data`.
struct Part {
    const u8* data;
    u64 pitch;
    u32 first;
    u32 last;
};

DEVICE Part part_of(const Columns& p, Owned owned, u32 index, u32 size) {
    if (index == NONE) {
        return {};
    }
    Piece piece = read_piece(p, index);
    if (piece.source >= p.sources || piece.target != owned.target || piece.to >> 32) {
        return {};
    }
    const Matrix& source = matrix(p, (u32)piece.source);
    if (piece.from > source.width || piece.length > source.width - piece.from) {
        return {};
    }
    i64 start = (i64)piece.to - owned.column;
    i64 count = owned.count;
    return {source.data + ((i64)piece.from - start) * size, source.pitch, (u32)clamp(start, 0ll, count),
            (u32)clamp(start + (i64)piece.length, 0ll, count)};
}

// Loads a part from `rows` rows. Other elements are zero.
DEVICE void load_part(Unit (&values)[IN_FLIGHT], const Part& part, u64 row, u32 rows, u32 size, u32 unit) {
    const u8* from = part.data + row * part.pitch;
    bool whole = (part.last - part.first) * size == unit && (((u64)from | part.pitch) & (unit - 1)) == 0;
#pragma unroll
    for (u32 r = 0; r < IN_FLIGHT; ++r) {
        values[r] = whole && r < rows ? load_unit(from + r * part.pitch, unit) : Unit{};
    }
    if (whole) {
        return;
    }
#pragma unroll
    for (u32 byte = 0; byte < 16; ++byte) {
        if (byte & (size - 1) || byte >= unit || byte < part.first * size || byte >= part.last * size) {
            continue;
        }
#pragma unroll
        for (u32 r = 0; r < IN_FLIGHT; ++r) {
            if (r >= rows) {
                continue;
            }
            Unit element = load_unit(from + r * part.pitch + byte, size);
            values[r].words[byte / 4] |= element.words[0] << byte % 4 * 8;
            if (size == 8) {
                values[r].words[byte / 4 | 1] = element.words[1];
            }
        }
    }
}

UNTYPED_KERNEL(copy_columns, THREADS, 3, Columns) {
    for (u64 i = grid_thread(THREADS); i < p.pieces; i += grid_size(THREADS)) {
        check_piece(p, i);
    }

    u32 size = chosen(SIZE, p.size);
    u32 unit = chosen(UNIT, p.unit);
    u64 items = (p.rows + p.rows_each - 1) / p.rows_each * p.across;
    for (u64 item = grid_thread(THREADS); item - lane_id() < items; item += grid_size(THREADS)) {
        u64 group = div_u64(item, p.across);
        u32 place = (u32)(item - group * p.across);
        u32 own = min(place, p.units - 1);
        u32 index = last_where(0, p.targets - 1, [&](u32 i) { return matrix(p, p.sources + i).first_unit <= own; });
        const Matrix& target = matrix(p, p.sources + index);
        Owned owned = {index, (own - target.first_unit) * (unit / size), unit / size};
        u8* to = target.data + (u64)owned.column * size;
        u64 pitch = target.pitch;
        u64 row = group * p.rows_each;

        Found first = find_piece(p, owned, 0);
        Part part = part_of(p, owned, first.piece, size);
        bool several = warp_ballot(first.more);
        for (u32 done = 0; done < p.rows_each; done += IN_FLIGHT, row += IN_FLIGHT) {
            u32 rows = place < p.units && row < p.rows ? (u32)min(p.rows - row, (u64)IN_FLIGHT) : 0;
            Unit values[IN_FLIGHT];
            Unit others[IN_FLIGHT];
            load_part(values, part, row, rows, size, unit);
            for (Found next = first; several && warp_ballot(next.more);) {
                next = find_piece(p, owned, next.more ? next.piece + 1 : NONE);
                if (next.piece == NONE) {
                    continue;
                }
                load_part(others, part_of(p, owned, next.piece, size), row, rows, size, unit);
#pragma unroll
                for (u32 r = 0; r < IN_FLIGHT; ++r) {
                    if (p.sum) {
                        values[r] = combine_units(p.type, false, values[r], others[r]);
                    }
#pragma unroll
                    for (u32 w = 0; w < 4; ++w) {
                        values[r].words[w] |= p.sum ? 0 : others[r].words[w];
                    }
                }
            }
#pragma unroll
            for (u32 r = 0; r < IN_FLIGHT; ++r) {
                if (r < rows) {
                    store_unit(to + (row + r) * pitch, unit, values[r]);
                }
            }
        }
    }
}
