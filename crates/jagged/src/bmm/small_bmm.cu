// The GEMMs that would leave most of a tile of `tiled_bmm.cu` empty: short segments, narrow rows and vectors.
//
// A group of up to 32 lanes takes a segment and head. A lane computes four neighbouring elements of C straight from the
// cache, and where those are few, `k_lanes` lanes split K. The latency of the loads is the limit.
#include "operands.cuh"
#include "vectors.cuh"

DEVICE float element(const u8* at, u32 dtype) { return load_floats<4>(at, dtype, false, 1)[0]; }

// This lane's part of K, for the four elements of C from `column` on. VECTORIZED if B's four take one load.
template <bool VECTORIZED>
DEVICE Floats<4> partial_dot(const BmmParams& p, u32 dtype, const u8* a, const u8* b, u32 row, u32 column, u32 k_lane,
                             u32 k_len) {
    u64 size = size_of(dtype);
    u64 a_k_stride = p.a.mn_major ? p.a.pitch : size;
    u64 b_k_stride = p.b.mn_major ? p.b.pitch : size;
    u64 b_n_stride = p.b.mn_major ? size : p.b.pitch;
    a += row * (p.a.mn_major ? size : p.a.pitch);
    b += column * b_n_stride;
    Floats<4> sums = {};
#pragma unroll 8
    for (u32 k = k_lane; k < k_len; k += p.k_lanes) {
        float a_value = element(a + k * a_k_stride, dtype);
        Floats<4> b_values = load_floats<4>(b + k * b_k_stride, dtype, true, VECTORIZED ? 4 : 0);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            if (!VECTORIZED && column + i < p.n) {
                b_values[i] = element(b + k * b_k_stride + i * b_n_stride, dtype);
            }
            sums[i] = fma(a_value, b_values[i], sums[i]);
        }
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
            for (u32 i = 0; i < 4; ++i) {
                sums[i] = group.sum(sums[i]);
            }
            if (group.rank() == 0) {
                store_vector<4>(c + row * p.c.pitch + column * size, dtype, false, (i32)(p.n - column), sums);
            }
        }
    }
}
