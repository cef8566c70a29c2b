// The products that would leave most of a tile of `products.cu` empty: short segments, narrow rows and vectors.
//
// A group of up to 32 lanes takes a segment and head. A lane makes four neighbouring elements of the result straight
// from the cache, and where those are few, several lanes share a sum. The latency of the loads is the limit.
#include "operands.cuh"
#include "vectors.cuh"

constexpr u32 THREADS = 128;

DEVICE float element(const u8* at, u32 type) { return load_floats<4>(at, type, false, 1)[0]; }

// The terms of this lane's way, for the four elements from `column` on. `WIDE` if those of `right` lie in one run.
template <bool WIDE>
DEVICE Floats<4> add_terms(const Product& p, u32 type, const u8* left, const u8* right, u32 row, u32 column, u32 way,
                           u32 terms) {
    u64 size = size_of(type);
    u64 along_left = p.left.across ? p.left.pitch : size;
    u64 along_right = p.right.across ? p.right.pitch : size;
    u64 across_right = p.right.across ? size : p.right.pitch;
    left += row * (p.left.across ? size : p.left.pitch);
    right += column * across_right;
    Floats<4> sums = {};
#pragma unroll 8
    for (u32 place = way; place < terms; place += p.ways) {
        float factor = element(left + place * along_left, type);
        Floats<4> others = load_floats<4>(right + place * along_right, type, true, WIDE ? 4 : 0);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (!WIDE && column + i < p.columns) {
                others[i] = element(right + place * along_right + i * across_right, type);
            }
            sums[i] = fma(factor, others[i], sums[i]);
        }
    }
    return sums;
}

UNTYPED_KERNEL(small_product, THREADS, 8, Product) {
    u32 type = chosen(TYPE, p.type);
    u32 size = size_of(type);
    p.offsets.check(p.checks, THREADS);
    if (p.result.jagged) {
        p.offsets.zero_outside(p.result.data, p.result.pitch, size, THREADS);
    }

    Group group = Group::apart(p.ways);
    u32 groups = THREADS / p.lanes;
    u32 span = p.lanes / p.ways;
    u32 own = thread_id() % p.lanes / p.ways;
    u32 runs = (u32)(p.columns + 3) / 4;
    bool wide = p.right.across && p.right.aligned && p.columns % 4 == 0;
    for (u64 item = (u64)block_id() * groups + thread_id() / p.lanes; item < p.offsets.segments * p.heads * p.shares;
         item += (u64)block_count() * groups) {
        u64 segment = item;
        u64 share = take(segment, p.shares);
        u64 head = take(segment, p.heads);
        Range range = p.offsets[segment];
        u64 rows = p.jagged_terms ? p.rows : min(range.length, p.rows);
        u64 height = p.result.jagged ? range.length : p.rows;
        u32 terms = (u32)(p.jagged_terms ? min(range.length, p.terms) : p.terms);
        const u8* left = p.left.of(segment, range.start, head);
        const u8* right = p.right.of(segment, range.start, head);
        u8* result = p.result.of(segment, range.start, head);
        for (u64 run = share * span + own; run < height * runs; run += p.shares * span) {
            u64 row = run;
            u32 column = 4 * (u32)take(row, runs);
            u32 live = row < rows ? terms : 0;
            Floats<4> sums = wide ? add_terms<true>(p, type, left, right, (u32)row, column, group.rank(), live)
                                  : add_terms<false>(p, type, left, right, (u32)row, column, group.rank(), live);
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                sums[i] = group.sum(sums[i]);
            }
            if (group.rank() == 0) {
                store_vector<4>(result + row * p.result.pitch + column * size, type, false, (i32)(p.columns - column),
                                sums);
            }
        }
    }
}
