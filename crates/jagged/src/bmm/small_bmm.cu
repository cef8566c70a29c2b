// The GEMMs that would leave most of a tile of `tiled_bmm.cu` empty: short segments, narrow rows and vectors.
//
// A group of up to 32 lanes takes a segment and head. A lane computes four neighbouring elements of C straight from the
// cache, and where those are few, `k_lanes` lanes split K. The latency of the loads is the limit.
#include "operands.cuh"
#include "vectors.cuh"

// Where a lane is in A and in B, and its strides in bytes.
struct Cursor {
    const u8* a;
    const u8* b;
    u64 a_step;
    u64 b_step;
    u64 b_column;
    // Of the lane's four, those that C has.
    u32 columns;
};

// Adds some steps along K, whose loads are all in flight at once. VECTORIZED if B's four elements take one load.
template <bool VECTORIZED, u32 STEPS> DEVICE void add_steps(Floats<4>& sums, Cursor& cursor, u32 dtype) {
    Raw<4> a_values[STEPS];
    Raw<4> b_values[STEPS][VECTORIZED ? 1 : 4];
#pragma unroll
    for (u32 step = 0; step < STEPS; ++step) {
        a_values[step] = load_vector<4>(cursor.a, dtype, false, 1);
#pragma unroll
        for (u32 i = 0; i < (VECTORIZED ? 1 : 4); ++i) {
            i32 count = VECTORIZED ? 4 : i < cursor.columns;
            b_values[step][i] = load_vector<4>(cursor.b + i * cursor.b_column, dtype, VECTORIZED, count);
        }
        cursor.a += cursor.a_step;
        cursor.b += cursor.b_step;
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; ++step) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            float b_value = b_values[step][VECTORIZED ? 0 : i].get(dtype, VECTORIZED ? i : 0);
            sums[i] = fma(a_values[step].get(dtype, 0), b_value, sums[i]);
        }
    }
}

// This lane's part of K, for the four elements of C from `column` on.
template <bool VECTORIZED>
DEVICE Floats<4> partial_dot(const BmmParams& p, u32 dtype, const u8* a, const u8* b, u32 row, u32 column, u32 k_lane,
                             u32 k_len) {
    u64 size = size_of(dtype);
    u64 a_k_stride = p.a.mn_major ? p.a.pitch : size;
    u64 b_k_stride = VECTORIZED || p.b.mn_major ? p.b.pitch : size;
    Cursor cursor;
    cursor.a_step = a_k_stride * p.k_lanes;
    cursor.b_step = b_k_stride * p.k_lanes;
    cursor.b_column = VECTORIZED || p.b.mn_major ? size : p.b.pitch;
    cursor.a = a + row * (p.a.mn_major ? size : p.a.pitch) + k_lane * a_k_stride;
    cursor.b = b + column * cursor.b_column + k_lane * b_k_stride;
    cursor.columns = (u32)p.n - column;
    u32 steps = (k_len + p.k_lanes - 1 - k_lane) >> popc(p.k_lanes - 1);
    constexpr u32 AT_ONCE = VECTORIZED ? 8 : 4;
    Floats<4> sums = {};
#pragma unroll 1
    for (; steps >= AT_ONCE; steps -= AT_ONCE) {
        add_steps<VECTORIZED, AT_ONCE>(sums, cursor, dtype);
    }
    if (VECTORIZED && steps & 4) {
        add_steps<VECTORIZED, 4>(sums, cursor, dtype);
    }
    if (steps & 2) {
        add_steps<VECTORIZED, 2>(sums, cursor, dtype);
    }
    if (steps & 1) {
        add_steps<VECTORIZED, 1>(sums, cursor, dtype);
    }
    return sums;
}

KERNEL(small_bmm, 8) {
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 size = size_of(dtype);
    p.offsets.check(p.checks, THREADS);
    if (p.c.jagged) {
        p.offsets.zero_outside(p.c.data, p.c.pitch, size, THREADS);
    }

    Group group = Group::apart(p.k_lanes);
    u32 groups = THREADS / p.lanes;
    u32 output_lanes = p.lanes / p.k_lanes;
    u32 output_lane = thread_id() % p.lanes / p.k_lanes;
    u32 row_vectors = (u32)(p.n + 3) / 4;
    bool vectorized = p.b.mn_major && p.b.aligned && p.n % 4 == 0;
    for (u64 item = (u64)block_id() * groups + thread_id() / p.lanes; item < p.offsets.segments * p.heads * p.splits;
         item += (u64)block_count() * groups) {
        u64 segment = item;
        u64 split = pop_digit(segment, p.splits);
        u64 head = pop_digit(segment, p.heads);
        Range range = p.offsets[segment];
        u64 rows = p.jagged_k ? p.m : min(range.length, p.m);
        u64 height = p.c.jagged ? range.length : p.m;
        u32 k_len = (u32)(p.jagged_k ? min(range.length, p.k) : p.k);
        const u8* a = p.a.matrix(segment, range.start, head);
        const u8* b = p.b.matrix(segment, range.start, head);
        u8* c = p.c.matrix(segment, range.start, head);
        for (u64 vector = split * output_lanes + output_lane; vector < height * row_vectors;
             vector += p.splits * output_lanes) {
            u64 row = vector;
            u32 column = 4 * (u32)pop_digit(row, row_vectors);
            u32 live_k = row < rows ? k_len : 0;
            Floats<4> sums = vectorized ? partial_dot<true>(p, dtype, a, b, (u32)row, column, group.rank(), live_k)
                                        : partial_dot<false>(p, dtype, a, b, (u32)row, column, group.rank(), live_k);
#pragma unroll
            for (u32 i = 0; i < 4 && p.k_lanes > 1; ++i) {
                sums[i] = group.sum(sums[i]);
            }
            if (group.rank() == 0) {
                store_vector<4>(c + row * p.c.pitch + column * size, dtype, false, (i32)(p.n - column), sums);
            }
        }
    }
}
