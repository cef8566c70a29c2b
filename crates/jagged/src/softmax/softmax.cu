// Softmax down the columns of each segment, and its gradient.
//
// A team of threads takes a strip of columns of one segment, `team_width` of them to a row. It reads the strip twice:
// first for the running maximum and sum of an online softmax and then, from the last row up, for the result. Few strips
// are open at a time, so the second read hits the caches and memory bandwidth is the limit.
#include "offsets.cuh"
#include "vectors.cuh"

constexpr u32 IN_FLIGHT = 4;
// The columns of a thread.
constexpr u32 VECTOR = !VECTORIZED ? 1 : DTYPE == F32 ? 4 : 8;
// The elements of a load, of which a scalar variant uses one.
constexpr u32 LOADED = VECTORIZED ? VECTOR : 4;
constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST = -3.40282347e38f;

STRUCT(SoftmaxParams);

// Combines the values of the team's threads that have the same columns. The whole block calls this.
template <class Combine>
DEVICE void reduce(const SoftmaxParams& p, float (&values)[VECTOR], float (&warp_partials)[THREADS / 32][VECTOR][32],
                   Combine combine) {
    for (u32 distance = p.team_width; distance < min(p.team, 32u); distance *= 2) {
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            values[i] = combine(values[i], as_float(shfl_xor(ALL_LANES, as_bits(values[i]), distance)));
        }
    }
    if (p.team <= 32) {
        return;
    }
#pragma unroll
    for (u32 i = 0; i < VECTOR; ++i) {
        warp_partials[thread_id() / 32][i][thread_id() % 32] = values[i];
    }
    sync_block();
#pragma unroll
    for (u32 i = 0; i < VECTOR; ++i) {
        values[i] = warp_partials[0][i][thread_id() % 32];
#pragma unroll
        for (u32 warp = 1; warp < THREADS / 32; ++warp) {
            values[i] = combine(values[i], warp_partials[warp][i][thread_id() % 32]);
        }
    }
    sync_block();
}

// Loads those of IN_FLIGHT rows that are among the first `count`. The others get the word `filler`.
DEVICE void load_rows(Raw<LOADED> (&rows)[IN_FLIGHT], const u8* from, i64 step, u64 count, u32 dtype, u32 filler) {
#pragma unroll
    for (u32 r = 0; r < IN_FLIGHT; ++r) {
#pragma unroll
        for (u32 i = 0; i < LOADED; ++i) {
            rows[r].words[i] = filler;
        }
        if (r < count) {
            rows[r] = load_vector<LOADED>(from + r * step, dtype, VECTORIZED, VECTOR);
        }
    }
}

// `maximum` is never minus infinity, so that such a value gives zero.
DEVICE float weight(float value, float maximum) { return fast_exp2((value - maximum) * LOG2_E); }

KERNEL(jagged_softmax, 6) {
    SHARED float warp_partials[THREADS / 32][VECTOR][32];
    u32 dtype = chosen(DTYPE, p.dtype);
    u32 size = size_of(dtype);
    bool backward = chosen(BACKWARD, p.backward);
    u32 minus_infinity = dtype == F32 ? 0xFF800000 : dtype == F16 ? 0xFC00FC00 : 0xFF80FF80;
    u64 pitch = p.width * size;
    u64 strips = (p.width + p.team_width * VECTOR - 1) / (p.team_width * VECTOR);
    u64 items = p.offsets.segments * strips;
    u32 teams = THREADS / p.team;
    u32 team_height = p.team / p.team_width;
    u32 shift = popc(team_height - 1);
    u32 first_row = thread_id() % p.team / p.team_width;
    i64 step = team_height * pitch;

    p.offsets.check(p.checks, THREADS);
    p.offsets.zero_outside(p.result, pitch, size, THREADS);

    for (u64 base = (u64)block_id() * teams; base < items; base += (u64)block_count() * teams) {
        u64 segment = base + thread_id() / p.team;
        u64 column = (pop_digit(segment, strips) * p.team_width + thread_id() % p.team_width) * VECTOR;
        Range range = segment < p.offsets.segments && column < p.width ? p.offsets[segment] : Range{};
        // This thread's rows of the segment, and those of them that count.
        u64 rows = (range.length + team_height - 1 - first_row) >> shift;
        u64 live = (min(range.length, p.max_length) + team_height - 1 - first_row) >> shift;
        u64 at = (range.start + first_row) * pitch + column * size;

        Raw<LOADED> x[IN_FLIGHT];
        Raw<LOADED> g[IN_FLIGHT];
        float maximum[VECTOR];
        float sum[VECTOR];
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            maximum[i] = LOWEST;
            sum[i] = 0;
        }
        for (u64 row = 0; row < live; row += IN_FLIGHT) {
            load_rows(x, p.values + at + row * step, step, live - row, dtype, backward ? 0 : minus_infinity);
            if (backward) {
                load_rows(g, p.gradient + at + row * step, step, live - row, dtype, 0);
            }
#pragma unroll
            for (u32 i = 0; i < VECTOR; ++i) {
                if (!backward) {
                    float before = maximum[i];
#pragma unroll
                    for (u32 r = 0; r < IN_FLIGHT; ++r) {
                        maximum[i] = fmax(maximum[i], x[r].get(dtype, i));
                    }
                    sum[i] *= weight(before, maximum[i]);
                }
#pragma unroll
                for (u32 r = 0; r < IN_FLIGHT; ++r) {
                    sum[i] = backward ? fma(x[r].get(dtype, i), g[r].get(dtype, i), sum[i])
                                      : sum[i] + weight(x[r].get(dtype, i), maximum[i]);
                }
            }
        }

        if (!backward) {
            float lane_maximum[VECTOR];
#pragma unroll
            for (u32 i = 0; i < VECTOR; ++i) {
                lane_maximum[i] = maximum[i];
            }
            reduce(p, maximum, warp_partials, [](float a, float b) { return fmax(a, b); });
#pragma unroll
            for (u32 i = 0; i < VECTOR; ++i) {
                sum[i] *= weight(lane_maximum[i], maximum[i]);
            }
        }
        reduce(p, sum, warp_partials, [](float a, float b) { return a + b; });
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            sum[i] = backward ? sum[i] : fast_div(1.0f, sum[i]);
        }

        for (u64 left = live; left > 0; left -= min(left, (u64)IN_FLIGHT)) {
            u64 last = at + (left - 1) * step;
            load_rows(x, p.values + last, -step, left, dtype, 0);
            if (backward) {
                load_rows(g, p.gradient + last, -step, left, dtype, 0);
            }
#pragma unroll
            for (u32 r = 0; r < IN_FLIGHT; ++r) {
                if (r >= left) {
                    break;
                }
                Floats<LOADED> result = {};
#pragma unroll
                for (u32 i = 0; i < VECTOR; ++i) {
                    result[i] = backward ? x[r].get(dtype, i) * (g[r].get(dtype, i) - sum[i])
                                         : weight(x[r].get(dtype, i), maximum[i]) * sum[i];
                }
                store_vector(p.result + last - r * step, dtype, VECTORIZED, VECTOR, result);
            }
        }
        for (u64 row = live; row < rows; ++row) {
            store_vector(p.result + at + row * step, dtype, VECTORIZED, VECTOR, Floats<LOADED>{});
        }
    }
}
