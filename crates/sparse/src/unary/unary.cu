// Embeddings of width one. A thread takes one task's bag, and neighbours take neighbouring bags of one table. The
// scattered loads of single weights are the limit.
#include "checks.cuh"
#include "numbers.cuh"

constexpr u32 THREADS = 256;

struct Unary {
    Checks checks;
    Ints tables;
    Ints offsets;
    Ints indices;
    void* tensors[2];
    u64 samples;
    u64 rows;
    u64 tasks;
    u32 type;
};

struct Bag {
    u64 task;
    u64 place;
    Span rows;
    Span indices;
};

template <class Body> DEVICE void each_bag(const Unary& p, Body body) {
    u64 bags = p.offsets.len - 1;
    if (grid_thread(THREADS) == 0) {
        p.checks.equals(p.offsets, 0, 0);
        p.checks.equals(p.offsets, bags, (i64)p.indices.len);
    }
    for (u64 at = grid_thread(THREADS); at < p.tasks * bags; at += grid_size(THREADS)) {
        u64 task = div_u64(at, bags);
        u64 bag = at - task * bags;
        u64 table = div_u64(bag, p.samples);
        u64 place = task * bags + (bag - table * p.samples) * (p.tables.len - 1) + table;
        body(Bag{task, place, p.checks.span(p.tables, table, p.rows), p.checks.span(p.offsets, bag, p.indices.len)});
    }
}

template <class Kind> DEVICE void pool(const Unary& p, const Bag& bag) {
    typename Kind::Sum sum = 0;
    for (u64 first = bag.indices.begin; first < bag.indices.end; first += 4) {
        u64 rows[4];
        typename Kind::Sum terms[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            rows[i] = first + i < bag.indices.end ? p.indices[first + i] : -1;
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            terms[i] = rows[i] < bag.rows.size()
                           ? Kind::load(p.tensors[0], p.type, bag.task * p.rows + bag.rows.begin + rows[i])
                           : 0;
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (first + i < bag.indices.end && p.checks.is_index(p.indices, first + i, rows[i], bag.rows.size())) {
                sum += terms[i];
            }
        }
    }
    Kind::store(p.tensors[1], p.type, bag.place, sum);
}

UNTYPED_KERNEL(pool_unary, THREADS, 1, Unary) {
    each_bag(p, [&](const Bag& bag) { p.type == F64 ? pool<Doubles>(p, bag) : pool<Singles>(p, bag); });
}

UNTYPED_KERNEL(locate_unary, THREADS, 1, Unary) {
    each_bag(p, [&](const Bag& bag) {
        for (u64 at = bag.indices.begin; at < bag.indices.end; ++at) {
            i64 index = p.indices[at];
            ((u64*)p.tensors[0])[at] = bag.place;
            ((i64*)p.tensors[1])[at] =
                p.checks.is_index(p.indices, at, index, bag.rows.size()) ? bag.rows.begin + index : -1;
        }
    });
}
