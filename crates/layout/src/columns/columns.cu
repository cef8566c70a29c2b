// Copies pieces, which are ranges of columns, from some matrices to others.
//
// A thread owns up to 16 bytes of the targets' columns. It finds the pieces that cover them, and then goes down some
// rows with four loads in flight, so memory bandwidth is the limit. Every element is stored once: as zero where no
// piece covers it, and from registers where several pieces are summed or share a vector.
#include "segments/checks.cuh"
#include "pdl.cuh"
#include "vec128.cuh"

constexpr u32 NONE = ~0u;

STRUCT(DeviceMatrix);
STRUCT(ColumnsParams);

// `length` columns, from column `from` of a source to column `to` of a target.
struct Piece {
    u64 source;
    u64 target;
    u64 from;
    u64 to;
    u64 length;
};

DEVICE const DeviceMatrix& matrix(const ColumnsParams& p, u32 index) {
    return (p.uploaded_matrices ? p.uploaded_matrices : p.inline_matrices)[index];
}

DEVICE bool has_whole_pieces(const ColumnsParams& p) { return p.table.len == 0 && p.offsets.len == 0; }

DEVICE Piece read_piece(const ColumnsParams& p, u64 i) {
    Piece piece = {};
    if (p.table) {
        u64 row = TABLE_COLUMNS * i;
        piece.source = p.table[row];
        piece.target = p.table[row + 1];
        piece.from = p.table[row + 2];
        piece.to = p.table[row + 3];
        piece.length = p.table[row + 4];
    } else if (has_whole_pieces(p)) {
        piece.source = i;
        piece.to = p.is_side_by_side ? matrix(p, (u32)i).start : 0;
        piece.length = matrix(p, (u32)i).width;
    } else {
        u64 feature = p.order[i];
        piece.from = feature < p.features ? p.offsets[feature] : -1;
        piece.to = p.permuted_offsets[i];
        piece.length = (u64)p.permuted_offsets[i + 1] - piece.to;
    }
    return p.reverse ? Piece{piece.target, piece.source, piece.to, piece.from, piece.length} : piece;
}

// The rules of `checked_pieces` in cpu.rs.
DEVICE void check_piece(const ColumnsParams& p, u64 i) {
    u32 inputs = p.reverse ? p.targets : p.sources;
    u32 outputs = p.sources + p.targets - inputs;
    auto input = [&](i64 index) { return (i64)matrix(p, (p.reverse ? p.sources : 0) + index).width; };
    auto output = [&](i64 index) { return (i64)matrix(p, (p.reverse ? 0 : p.sources) + index).width; };
    auto within = [&](const Ints& list, u64 at, i64 low, i64 high) {
        return p.checks.within(list, at, list[at], low, high) == list[at];
    };
    if (p.table) {
        const Ints& table = p.table;
        i *= TABLE_COLUMNS;
        if (!p.checks.is_index(table, i, table[i], inputs) || !p.checks.is_index(table, i + 1, table[i + 1], outputs)) {
            return;
        }
        if (!within(table, i + 2, 0, input(table[i])) || !within(table, i + 3, 0, output(table[i + 1]))) {
            return;
        }
        within(table, i + 4, 0, min(input(table[i]) - table[i + 2], output(table[i + 1]) - table[i + 3]));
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
struct ThreadColumns {
    u32 target;
    u32 column;
    u32 count;

    DEVICE u64 key() const { return (u64)target << 32 | column; }
};

// A piece, and whether a later one covers some of the same columns.
struct Match {
    u32 piece;
    bool more;
};

// The first piece from `start` on that covers some of the thread's columns. The whole warp calls this.
DEVICE Match find_piece(const ColumnsParams& p, ThreadColumns columns, u32 start) {
    if (!p.table && !p.reverse) {
        if (start >= p.pieces) {
            return {NONE, false};
        }
        if (has_whole_pieces(p) && !p.is_side_by_side) {
            return {start, start + 1 < p.pieces};
        }
        // The pieces lie side by side.
        auto first_column = [&](u32 i) { return has_whole_pieces(p) ? matrix(p, i).start : p.permuted_offsets[i]; };
        u32 piece =
            start ? start : last_where(0, p.pieces - 1, [&](u32 i) { return first_column(i) <= columns.column; });
        return {piece, piece + 1 < p.pieces && first_column(piece + 1) < columns.column + columns.count};
    }
    // Each lane looks at one piece for the whole warp, and all look at those that touch the warp's columns.
    auto touches = [&](u32 i, u64 low, u64 high) {
        Piece piece = read_piece(p, i);
        u64 key = piece.target << 32 | piece.to;
        return key < high && key + piece.length > low;
    };
    u64 low = shuffle(columns.key(), 0);
    u64 high = shuffle(columns.key(), WARP - 1) + columns.count;
    Match match = {NONE, false};
    for (u32 base = 0; base < p.pieces; base += WARP) {
        for (Lanes hits = warp_ballot(base + lane_id() < p.pieces && touches(base + lane_id(), low, high)); hits;
             hits &= hits - 1) {
            u32 i = base + popc(~hits & (hits - 1));
            if (i < start || !touches(i, columns.key(), columns.key() + columns.count)) {
                continue;
            }
            if (match.piece == NONE) {
                match.piece = i;
            } else {
                match.more = true;
            }
        }
    }
    return match;
}

// The part of a piece that lands in a thread's vector: its elements from `first` to `last`, if the vector began at
// `data`.
struct Part {
    const u8* data;
    u64 pitch;
    u32 first;
    u32 last;
};

DEVICE Part part_of(const ColumnsParams& p, ThreadColumns columns, u32 index, u32 element_bytes) {
    if (index == NONE) {
        return {};
    }
    Piece piece = read_piece(p, index);
    if (piece.source >= p.sources || piece.target != columns.target || piece.to >> 32) {
        return {};
    }
    const DeviceMatrix& source = matrix(p, (u32)piece.source);
    if (piece.from > source.width || piece.length > source.width - piece.from) {
        return {};
    }
    i64 start = (i64)piece.to - columns.column;
    i64 count = columns.count;
    return {source.data + ((i64)piece.from - start) * element_bytes, source.pitch, (u32)clamp(start, 0ll, count),
            (u32)clamp(start + (i64)piece.length, 0ll, count)};
}

// Loads a part from `rows` rows. Other elements are zero.
DEVICE void load_part(Vec128 (&values)[IN_FLIGHT], const Part& part, u64 row, u32 rows, u32 element_bytes,
                      u32 vector_bytes) {
    const u8* from = part.data + row * part.pitch;
    bool whole = (part.last - part.first) * element_bytes == vector_bytes &&
                 (((u64)from | part.pitch) & (vector_bytes - 1)) == 0;
#pragma unroll
    for (u32 r = 0; r < IN_FLIGHT; ++r) {
        values[r] = whole && r < rows ? load_vec128(from + r * part.pitch, vector_bytes) : Vec128{};
    }
    if (whole) {
        return;
    }
#pragma unroll
    for (u32 byte = 0; byte < 16; ++byte) {
        if (byte & (element_bytes - 1) || byte >= vector_bytes || byte < part.first * element_bytes ||
            byte >= part.last * element_bytes) {
            continue;
        }
#pragma unroll
        for (u32 r = 0; r < IN_FLIGHT; ++r) {
            if (r >= rows) {
                continue;
            }
            Vec128 element = load_vec128(from + r * part.pitch + byte, element_bytes);
            values[r].words[byte / 4] |= element.words[0] << byte % 4 * 8;
            if (element_bytes == 8) {
                values[r].words[byte / 4 | 1] = element.words[1];
            }
        }
    }
}

KERNEL(copy_columns, 3) {
    grid_dependency_wait();
    for (u64 i = grid_thread(THREADS); i < p.pieces && !has_whole_pieces(p); i += grid_size(THREADS)) {
        check_piece(p, i);
    }

    u32 element_bytes = chosen(ELEMENT_BYTES, p.element_bytes);
    u32 vector_bytes = chosen(VECTOR_BYTES, p.vector_bytes);
    u64 items = (p.rows + p.rows_per_thread - 1) / p.rows_per_thread * p.row_threads;
    for (u64 item = grid_thread(THREADS); item - lane_id() < items; item += grid_size(THREADS)) {
        u64 row_group = div_u64(item, p.row_threads);
        u32 row_thread = (u32)(item - row_group * p.row_threads);
        u32 vector = min(row_thread, p.row_vectors - 1);
        u32 index = last_where(0, p.targets - 1, [&](u32 i) { return matrix(p, p.sources + i).start <= vector; });
        const DeviceMatrix& target = matrix(p, p.sources + index);
        ThreadColumns columns = {index, (vector - target.start) * (vector_bytes / element_bytes),
                                 vector_bytes / element_bytes};
        u8* to = target.data + (u64)columns.column * element_bytes;
        u64 pitch = target.pitch;
        u64 row = row_group * p.rows_per_thread;

        Match first = find_piece(p, columns, 0);
        Part part = part_of(p, columns, first.piece, element_bytes);
        bool several = warp_ballot(first.more);
        for (u32 done = 0; done < p.rows_per_thread; done += IN_FLIGHT, row += IN_FLIGHT) {
            u32 rows = row_thread < p.row_vectors && row < p.rows ? (u32)min(p.rows - row, (u64)IN_FLIGHT) : 0;
            Vec128 values[IN_FLIGHT];
            Vec128 others[IN_FLIGHT];
            load_part(values, part, row, rows, element_bytes, vector_bytes);
            for (Match next = first; several && warp_ballot(next.more);) {
                next = find_piece(p, columns, next.more ? next.piece + 1 : NONE);
                if (next.piece == NONE) {
                    continue;
                }
                load_part(others, part_of(p, columns, next.piece, element_bytes), row, rows, element_bytes,
                          vector_bytes);
#pragma unroll
                for (u32 r = 0; r < IN_FLIGHT; ++r) {
                    if (p.sum && p.dtype == F32) {
                        values[r] = combine_vec128(F32, false, values[r], others[r]);
                    } else if (p.sum) {
                        values[r] = combine_vec128(p.dtype, false, values[r], others[r]);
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
                    store_vec128(to + (row + r) * pitch, vector_bytes, values[r]);
                }
            }
        }
    }
}

// Whole inputs whose rows are aligned to 16 bytes need no pieces. A block takes TILE consecutive vectors of a matrix.
constexpr u32 TILE = WHOLE_ITEMS * THREADS;

// Where a thread's vectors lie in the rows of a matrix.
struct Cells {
    u64 rows[WHOLE_ITEMS];
    u32 bytes[WHOLE_ITEMS];

    DEVICE Cells(u64 tile, u32 row_vectors) {
        u64 first_row = div_u64(tile * TILE, row_vectors);
        u32 first = (u32)(tile * TILE - first_row * row_vectors) + thread_id();
#pragma unroll
        for (u32 i = 0; i < WHOLE_ITEMS; ++i) {
            u32 vector = first + i * THREADS;
            rows[i] = first_row + vector / row_vectors;
            bytes[i] = vector % row_vectors * 16;
        }
    }

    DEVICE void load(Vec128 (&values)[WHOLE_ITEMS], const DeviceMatrix& from, u64 all_rows) const {
#pragma unroll
        for (u32 i = 0; i < WHOLE_ITEMS; ++i) {
            values[i] = rows[i] < all_rows ? *(const Vec128*)(from.data + rows[i] * from.pitch + bytes[i]) : Vec128{};
        }
    }

    DEVICE void store(const Vec128 (&values)[WHOLE_ITEMS], u8* to, u64 pitch, u64 all_rows) const {
#pragma unroll
        for (u32 i = 0; i < WHOLE_ITEMS; ++i) {
            if (rows[i] < all_rows) {
                *(Vec128*)(to + rows[i] * pitch + bytes[i]) = values[i];
            }
        }
    }
};

// Each input has a tile to spare, so that its first one follows from its first column.
KERNEL(join_whole, 8) {
    grid_dependency_wait();
    u32 element_bytes = chosen(ELEMENT_BYTES, p.element_bytes);
    auto first_tile = [&](u32 i) { return (u64)matrix(p, i).start * element_bytes / 16 * p.rows / TILE + i; };
    u32 input = last_where(0, p.sources - 1, [&](u32 i) { return first_tile(i) <= block_id(); });
    const DeviceMatrix& source = matrix(p, input);
    const DeviceMatrix& target = matrix(p, p.sources);
    Cells cells(block_id() - first_tile(input), source.width * element_bytes / 16);
    Vec128 values[WHOLE_ITEMS];
    cells.load(values, source, p.rows);
    cells.store(values, target.data + source.start * element_bytes, target.pitch, p.rows);
}

KERNEL(sum_whole, 6) {
    grid_dependency_wait();
    Cells cells(block_id(), p.row_vectors);
    Vec128 sums[WHOLE_ITEMS];
    cells.load(sums, matrix(p, 0), p.rows);
    for (u32 input = 1; input < p.sources; ++input) {
        Vec128 terms[WHOLE_ITEMS];
        cells.load(terms, matrix(p, input), p.rows);
#pragma unroll
        for (u32 i = 0; i < WHOLE_ITEMS; ++i) {
            sums[i] = p.dtype == F32 ? combine_vec128(F32, false, sums[i], terms[i])
                                     : combine_vec128(p.dtype, false, sums[i], terms[i]);
        }
    }
    const DeviceMatrix& target = matrix(p, p.sources);
    cells.store(sums, target.data, target.pitch, p.rows);
}
