// Embeddings of width one. A thread takes one task's bag, and neighbours take neighbouring bags of one table. The
// scattered loads of single weights are the limit.
#include "segments/checks.cuh"
#include "numbers.cuh"

STRUCT(UnaryParams);

struct Bag {
    u64 task;
    u64 output;
    Span rows;
    Span indices;
};

template <class Body> DEVICE void each_bag(const UnaryParams& p, Body body) {
    u64 bags = p.offsets.len - 1;
    if (grid_thread(THREADS) == 0) {
        p.checks.within(p.offsets, 0, p.offsets[0], 0, 0);
    }
    for (u64 at = grid_thread(THREADS); at < p.tasks * bags; at += grid_size(THREADS)) {
        u64 task = div_u64(at, bags);
        u64 bag = at - task * bags;
        u64 table = div_u64(bag, p.samples);
        u64 output = task * bags + (bag - table * p.samples) * (p.tables.len - 1) + table;
        body(Bag{task, output, p.checks.span(p.tables, table, p.rows), p.checks.span(p.offsets, bag, p.indices.len)});
    }
}

template <class Accumulator> DEVICE void pool(const UnaryParams& p, const Bag& bag) {
    typename Accumulator::Sum sum = 0;
    for (u64 first = bag.indices.begin; first < bag.indices.end; first += 4) {
        u64 rows[4];
        typename Accumulator::Sum terms[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            rows[i] = first + i < bag.indices.end ? p.indices[first + i] : -1;
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            terms[i] = rows[i] < bag.rows.size()
                           ? Accumulator::load(p.weights, p.dtype, bag.task * p.rows + bag.rows.begin + rows[i])
                           : 0;
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (first + i < bag.indices.end && p.checks.is_index(p.indices, first + i, rows[i], bag.rows.size())) {
                sum += terms[i];
            }
        }
    }
    Accumulator::store(p.sums, p.dtype, bag.output, sum);
}

KERNEL(pool_unary, 1) {
    each_bag(p, [&](const Bag& bag) {
        if (p.dtype == F64) {
            pool<Doubles>(p, bag);
        } else {
            pool<Singles>(p, bag);
        }
    });
}

KERNEL(locate_unary, 1) {
    u64 used = clamp<i64>(p.offsets[p.offsets.len - 1], 0, p.indices.len);
    for (u64 at = used + grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        p.row_of_index[at] = p.rows;
    }
    each_bag(p, [&](const Bag& bag) {
        for (u64 at = bag.indices.begin; at < bag.indices.end; ++at) {
            i64 index = p.indices[at];
            p.bag_of_index[at] = bag.output;
            p.row_of_index[at] = p.checks.is_index(p.indices, at, index, bag.rows.size()) ? bag.rows.begin + index : -1;
        }
    });
}
