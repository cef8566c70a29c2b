// Gathers rows from up to 32 tables, and adds rows up by index. A block takes a tile of one table's work.
//
// Gathering moves the widest vector that a table's rows allow, four to a thread, and is bound by memory bandwidth.
//
// Adding sorts the indices, and a thread sums four columns of one row in that order, so there are no atomics. A row
// that is hit very often would hold up the launch: first, each chunk of 64 sorted indices that are all equal is
// summed on its own, and the row's thread takes that sum for the whole chunk.
#include "checks.cuh"
#include "vectors.cuh"

STRUCT(Job);
STRUCT(RowsParams);

// Calls `body(job, tile within the job)` for each tile of this block.
template <class Body> DEVICE void each_tile(const RowsParams& p, Body body) {
    for (u64 tile = block_id(); tile < p.tiles; tile += block_count()) {
        const Job& job = p.jobs[last_where(0, p.count - 1, [&](u32 job) { return p.jobs[job].first_tile <= tile; })];
        body(job, tile - job.first_tile);
    }
}

struct Cell {
    u64 row;
    u64 column;
};

DEVICE Cell cell_at(u64 at, u64 width) {
    u64 row = div_u64(at, width);
    return {row, at - row * width};
}

template <class Vector> DEVICE void gather(const RowsParams& p, const Job& job, u64 tile) {
    Cell cells[ITEMS];
    i64 rows[ITEMS];
    Vector vectors[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        // Rows without width still have their indices checked.
        cells[i] = cell_at(tile * TILE + i * THREADS + thread_id(), max(job.width, 1ull));
        rows[i] = cells[i].row < job.count ? job.indices[job.first + cells[i].row] : -1;
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        vectors[i] = (u64)rows[i] < job.rows && job.width
                         ? ((const Vector*)job.table)[rows[i] * job.width + cells[i].column]
                         : Vector{};
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
        if (cells[i].row >= job.count) {
            break;
        }
        p.checks.is_index(job.indices, job.first + cells[i].row, rows[i], job.rows);
        if (job.width) {
            ((Vector*)job.gathered)[cells[i].row * job.stride + cells[i].column] = vectors[i];
        }
    }
}

KERNEL(gather_rows, 4) {
    each_tile(p, [&](const Job& job, u64 tile) {
        if (job.vector_bytes == 16) {
            gather<FourWords>(p, job, tile);
        } else if (job.vector_bytes == 8) {
            gather<u64>(p, job, tile);
        } else if (job.vector_bytes == 4) {
            gather<u32>(p, job, tile);
        } else if (job.vector_bytes == 2) {
            gather<u16>(p, job, tile);
        } else {
            gather<u8>(p, job, tile);
        }
    });
}

KERNEL(make_keys, 1) {
    each_tile(p, [&](const Job& job, u64 tile) {
        u64 at = tile * THREADS + thread_id();
        if (at >= job.count) {
            return;
        }
        i64 index = job.indices[job.first + at];
        u64 row = p.checks.is_index(job.indices, job.first + at, index, job.rows) ? index : job.rows;
        store_key(p.keys, p.wide_keys, job.first_pair + at, job.first_row + (job.width ? row : 0));
        p.positions[job.first_pair + at] = (u32)at;
    });
}

DEVICE u64 key_at(const RowsParams& p, const Job& job, u64 at) {
    return load_key(p.keys, p.wide_keys, job.first_pair + at);
}

KERNEL(find_row_starts, 1) {
    each_tile(p, [&](const Job& job, u64 tile) {
        u64 row = tile * THREADS + thread_id();
        u64 key = job.first_row + row;
        if (row <= job.rows) {
            p.starts[key] = last_where(0, (u32)job.count, [&](u32 start) { return key_at(p, job, start - 1) < key; });
        }
    });
}

// Four columns of sums, and how to load and store them. `count` columns remain in the row.
struct FloatSums {
    Floats<4> sums;

    DEVICE static FloatSums load(const u8* data, u64 at, u32 type, i32 count) {
        return {load_floats<4>(data + at * size_of(type), type, false, count)};
    }
    DEVICE void store(u8* data, u64 at, u32 type, i32 count) const {
        store_vector(data + at * size_of(type), type, false, count, sums);
    }
};

struct DoubleSums {
    double sums[4];

    DEVICE static DoubleSums load(const u8* data, u64 at, u32, i32 count) {
        DoubleSums loaded;
#pragma unroll
        for (i32 i = 0; i < 4; ++i) {
            loaded.sums[i] = i < count ? ((const double*)data)[at + i] : 0;
        }
        return loaded;
    }
    DEVICE void store(u8* data, u64 at, u32, i32 count) const {
#pragma unroll
        for (i32 i = 0; i < 4; ++i) {
            if (i < count) {
                ((double*)data)[at + i] = sums[i];
            }
        }
    }
};

// Adds `term(i)` for each `i` in [begin, end), in order, with four loads in flight.
template <class Sums, class Term> DEVICE void add_terms(Sums& total, u32 begin, u32 end, Term term) {
    for (; begin < end; begin += 4) {
        Sums terms[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            terms[i] = begin + i < end ? term(begin + i) : Sums{};
        }
#pragma unroll
        for (u32 i = 0; i < 16; ++i) {
            total.sums[i % 4] += terms[i / 4].sums[i % 4];
        }
    }
}

DEVICE i32 columns_left(const Job& job, u64 vector) { return (i32)min(job.width - 4 * vector, 4ull); }

template <class Sums>
DEVICE void add_gathered(Sums& total, const RowsParams& p, const Job& job, u64 vector, u32 begin, u32 end) {
    add_terms(total, begin, end, [&](u32 at) {
        return Sums::load(job.gathered, p.positions[job.first_pair + at] * job.stride + 4 * vector, job.dtype,
                          columns_left(job, vector));
    });
}

template <class Sums> DEVICE void sum_chunk(const RowsParams& p, const Job& job, u64 at) {
    Cell cell = cell_at(at, (job.width + 3) / 4);
    u32 begin = (u32)cell.row * CHUNK;
    if (cell.row >= job.count / CHUNK || key_at(p, job, begin) != key_at(p, job, begin + CHUNK - 1)) {
        return;
    }
    Sums total = {};
    add_gathered(total, p, job, cell.column, begin, begin + CHUNK);
    ((Sums*)(p.partials + job.first_partial))[at] = total;
}

template <class Sums> DEVICE void sum_row(const RowsParams& p, const Job& job, u64 at) {
    u64 row_vectors = (job.width + 3) / 4;
    Cell cell = cell_at(at, row_vectors);
    if (cell.row >= job.rows) {
        return;
    }
    u32 begin = p.starts[job.first_row + cell.row];
    u32 end = p.starts[job.first_row + cell.row + 1];
    u32 first_chunk = (begin + CHUNK - 1) / CHUNK;
    u32 end_chunk = end / CHUNK;
    Sums total = {};
    if (first_chunk < end_chunk) {
        add_gathered(total, p, job, cell.column, begin, first_chunk * CHUNK);
        add_terms(total, first_chunk, end_chunk, [&](u32 chunk) {
            return ((const Sums*)(p.partials + job.first_partial))[chunk * row_vectors + cell.column];
        });
        begin = end_chunk * CHUNK;
    }
    add_gathered(total, p, job, cell.column, begin, end);
    total.store(job.table, cell.row * job.width + 4 * cell.column, job.dtype, columns_left(job, cell.column));
}

KERNEL(sum_chunks, 4) {
    each_tile(p, [&](const Job& job, u64 tile) {
        if (job.dtype == DType::F64) {
            sum_chunk<DoubleSums>(p, job, tile * THREADS + thread_id());
        } else {
            sum_chunk<FloatSums>(p, job, tile * THREADS + thread_id());
        }
    });
}

KERNEL(sum_rows, 4) {
    each_tile(p, [&](const Job& job, u64 tile) {
        if (job.dtype == DType::F64) {
            sum_row<DoubleSums>(p, job, tile * THREADS + thread_id());
        } else {
            sum_row<FloatSums>(p, job, tile * THREADS + thread_id());
        }
    });
}
