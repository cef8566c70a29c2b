// Layer norm, gate, concatenation and dropout, and their gradients.
//
// A team of threads takes one group of columns, eight to a thread, and goes down its slot's rows. So a thread holds its
// weights, and its sums for their gradients, in registers, and each element crosses memory once. It loads the next row
// before it reduces this one, and then bandwidth is the limit. The slots' sums are added in a fixed order by a second
// kernel.
#include "random.cuh"
#include "softmax.cuh"
#include "vectors.cuh"

// The wide entries would double the time that every variant takes to compile.
constexpr bool HAS_WIDE_ENTRIES = TEAM == AT_RUN_TIME || TEAM > THREADS;

typedef Floats<VECTOR> Vector;

STRUCT(Pitched);
STRUCT(NormJob);
STRUCT(NormParams);
STRUCT(SumParams);

DEVICE u32 team_of(const NormParams& p) { return chosen(TEAM, p.team); }

// Where the warps of a team meet. A row has two reductions, which take turns, so each needs one barrier.
struct WarpSums {
    float of_values[1][32];
    float of_moments[3][32];
};

// Replaces each term by its mean over the team's columns. The whole block calls this.
template <u32 N> DEVICE void team_means(const NormParams& p, float (&terms)[N], float (*warp_sums)[32]) {
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        terms[i] = Group::together(min(team_of(p), 32u)).sum(terms[i]);
    }
    if (team_of(p) > 32) {
        u32 warps = team_of(p) / 32;
#pragma unroll
        for (u32 i = 0; i < N && thread_id() % 32 == 0; ++i) {
            warp_sums[i][thread_id() / 32] = terms[i];
        }
        sync_block();
        u32 warp = (thread_id() / 32 & ~(warps - 1)) + (thread_id() & (warps - 1));
#pragma unroll
        for (u32 i = 0; i < N; ++i) {
            terms[i] = Group::together(warps).sum(warp_sums[i][warp]);
        }
    }
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
        terms[i] *= p.column_share;
    }
}

// A thread's columns.
struct Strip {
    const NormJob& job;
    u64 slot;
    u32 column;
    // At most zero for a thread without any.
    i32 count;
    u32 dtype;
    bool is_gated;
    bool concat;
    bool has_dropout;
    u64 seed;

    DEVICE static Strip of_thread(const NormParams& p, u64 thread) {
        u32 groups = p.job.width / p.job.group_width;
        u64 team = div_u64(thread, team_of(p));
        u32 in_group = (u32)(thread & (team_of(p) - 1)) * VECTOR;
        Strip strip = {p.job};
        strip.slot = div_u64(team, groups);
        strip.column = (u32)(team - strip.slot * groups) * p.job.group_width + in_group;
        strip.count = strip.slot < p.slots ? (i32)(p.job.group_width - in_group) : 0;
        strip.dtype = chosen(DTYPE, p.job.dtype);
        strip.is_gated = chosen(GATED, p.job.gate.data != nullptr);
        strip.concat = chosen(CONCAT, p.job.concat);
        strip.has_dropout = chosen(DROPOUT, p.job.seed != nullptr);
        strip.seed = strip.has_dropout ? murmur_finish(*p.job.seed) : 0;
        return strip;
    }

    // Where the gated part starts in a row of the output.
    DEVICE u32 gated_column() const { return concat ? 2 * job.width : 0; }
    DEVICE i32 count_in(u64 row) const { return row < job.rows ? count : 0; }

    // `shift` is where the values' columns start in the matrix.
    DEVICE u8* address(const Pitched& matrix, u64 row, u32 shift) const {
        return matrix.data + row * matrix.pitch + (u64)(shift + column) * size_of(dtype);
    }
    DEVICE Raw<VECTOR> read(const Pitched& matrix, u64 row, u32 shift, bool is_there = true) const {
        return load_vector<VECTOR>(address(matrix, row, shift), dtype, ALIGNED, is_there ? count_in(row) : 0);
    }
    DEVICE void write(const Pitched& matrix, u64 row, u32 shift, const Vector& vector) const {
        store_vector(address(matrix, row, shift), dtype, ALIGNED, count_in(row), vector);
    }
    DEVICE Vector of_columns(const float* list) const { return load_floats<VECTOR>(list + column, F32, false, count); }

    DEVICE Vector widened(const Raw<VECTOR>& raw) const {
        Vector vector;
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            vector[i] = raw.get(dtype, i);
        }
        return vector;
    }

    // Applies dropout to the part of a row of the output that starts at `shift`. `cpu.rs` makes the same draws.
    DEVICE Vector dropped(u64 row, u32 shift, Vector vector) const {
        if (!has_dropout) {
            return vector;
        }
        u64 key = mix_bits(seed, row);
        u32 first = (shift + column) * 0x9E3779B9u + (u32)key;
        // The bits of the highest draw that is dropped.
        u32 last_dropped = (job.threshold << (32 - DRAW_BITS)) - 1;
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            u32 bits = first + i * 0x9E3779B9u;
            bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
            bits = (bits ^ bits >> 13 ^ (u32)(key >> 32)) * 0xC2B2AE35u;
            vector[i] *= bits > last_dropped ? job.kept_scale : 0.0f;
        }
        return vector;
    }

    // The values less their group's mean, and zero beyond the group. The whole block calls this.
    DEVICE Vector centered(const NormParams& p, Vector values, WarpSums& warp_sums) const {
        float mean[1] = {};
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            mean[0] += values[i];
        }
        team_means(p, mean, warp_sums.of_values);
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            values[i] = (ALIGNED ? 0 : (i32)i) < count ? values[i] - mean[0] : 0.0f;
        }
        return values;
    }

    DEVICE float over_deviation(float variance) const { return fast_div(1.0f, fast_sqrt(variance + job.epsilon)); }
};

// Calls `each` with this thread's strips. All threads of a block make equally many calls.
template <class Each> DEVICE void for_each_strip(const NormParams& p, u32 threads, Each each) {
    u64 strips = p.slots * (p.job.width / p.job.group_width) * team_of(p);
    for (u64 first = (u64)block_id() * threads; first < strips; first += grid_size(threads)) {
        each(Strip::of_thread(p, first + thread_id()));
    }
}

DEVICE void forward(const NormParams& p, const Strip& strip, WarpSums& warp_sums) {
    const NormJob& job = p.job;
    Vector weight = strip.of_columns(job.weight);
    Vector bias = strip.of_columns(job.bias);
    Raw<VECTOR> next_values = strip.read(job.values, strip.slot, 0);
    Raw<VECTOR> next_gate = strip.read(job.gate, strip.slot, 0, strip.is_gated);
    for (u64 first = 0; first < job.rows; first += p.slots) {
        u64 row = first + strip.slot;
        Raw<VECTOR> raw_values = next_values;
        Raw<VECTOR> gate = next_gate;
        next_values = strip.read(job.values, row + p.slots, 0);
        next_gate = strip.read(job.gate, row + p.slots, 0, strip.is_gated);
        Vector values = strip.widened(raw_values);
        if (strip.concat) {
            strip.write(job.output, row, job.width, strip.dropped(row, job.width, values));
        }

        Vector centered = strip.centered(p, values, warp_sums);
        float variance[1] = {};
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            variance[0] = fma(centered[i], centered[i], variance[0]);
        }
        team_means(p, variance, warp_sums.of_moments);
        float scale = strip.over_deviation(variance[0]);

        Vector silu;
        Vector gated;
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            silu[i] = strip.is_gated ? gate.get(strip.dtype, i) * sigmoid(gate.get(strip.dtype, i)) : 1.0f;
            gated[i] = silu[i] * fma(centered[i] * scale, weight[i], bias[i]);
        }
        if (strip.concat) {
            strip.write(job.output, row, 0, strip.dropped(row, 0, silu));
        }
        strip.write(job.output, row, strip.gated_column(), strip.dropped(row, strip.gated_column(), gated));
    }
}

KERNEL(gated_norm, 8) {
    SHARED WarpSums warp_sums;
    for_each_strip(p, THREADS, [&](const Strip& strip) { forward(p, strip, warp_sums); });
}

KERNEL(gated_norm_wide, 2) {
    SHARED WarpSums warp_sums;
    if constexpr (HAS_WIDE_ENTRIES) {
        for_each_strip(p, WIDE_THREADS, [&](const Strip& strip) { forward(p, strip, warp_sums); });
    }
}

// What the backward pass reads of a row: the inputs, and the gradients of the output's parts.
struct Loaded {
    Raw<VECTOR> values;
    Raw<VECTOR> gate;
    Raw<VECTOR> of_silu;
    Raw<VECTOR> of_values;
    Raw<VECTOR> of_gated;

    DEVICE static Loaded at(const Strip& strip, u64 row) {
        const NormJob& job = strip.job;
        return {strip.read(job.values, row, 0), strip.read(job.gate, row, 0, strip.is_gated),
                strip.read(job.output, row, 0, strip.concat), strip.read(job.output, row, job.width, strip.concat),
                strip.read(job.output, row, strip.gated_column())};
    }
};

DEVICE void backward(const NormParams& p, const Strip& strip, WarpSums& warp_sums) {
    const NormJob& job = p.job;
    Vector weight = strip.of_columns(job.weight);
    Vector bias = strip.of_columns(job.bias);
    Vector of_weight = {};
    Vector of_bias = {};
    Loaded next = Loaded::at(strip, strip.slot);
    for (u64 first = 0; first < job.rows; first += p.slots) {
        u64 row = first + strip.slot;
        Loaded loaded = next;
        next = Loaded::at(strip, row + p.slots);
        Vector centered = strip.centered(p, strip.widened(loaded.values), warp_sums);
        Vector of_gated = strip.dropped(row, strip.gated_column(), strip.widened(loaded.of_gated));
        Vector of_normed;
        Vector derivative;
        // The variance, and the unit values' gradient along a row of ones and along the centered values.
        float moments[3] = {};
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            float gate = loaded.gate.get(strip.dtype, i);
            float opening = sigmoid(gate);
            of_normed[i] = strip.is_gated ? of_gated[i] * (gate * opening) : of_gated[i];
            derivative[i] = fma(gate * opening, 1.0f - opening, opening);
            moments[0] = fma(centered[i], centered[i], moments[0]);
            moments[1] = fma(of_normed[i], weight[i], moments[1]);
            moments[2] = fma(of_normed[i] * weight[i], centered[i], moments[2]);
        }
        team_means(p, moments, warp_sums.of_moments);
        if (strip.count_in(row) <= 0) {
            continue;
        }

        float scale = strip.over_deviation(moments[0]);
        Vector of_gate = strip.concat ? strip.dropped(row, 0, strip.widened(loaded.of_silu)) : Vector{};
        Vector of_values = strip.concat ? strip.dropped(row, job.width, strip.widened(loaded.of_values)) : Vector{};
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i) {
            float unit = centered[i] * scale;
            of_weight[i] = fma(of_normed[i], unit, of_weight[i]);
            of_bias[i] += of_normed[i];
            of_gate[i] = fma(of_gated[i], fma(unit, weight[i], bias[i]), of_gate[i]) * derivative[i];
            float projection = fma(unit, moments[2] * scale, moments[1]);
            of_values[i] = fma(fma(of_normed[i], weight[i], -projection), scale, of_values[i]);
        }
        strip.write(job.values_gradient, row, 0, of_values);
        if (strip.is_gated) {
            strip.write(job.gate_gradient, row, 0, of_gate);
        }
    }
    float* sums = p.partial_sums + strip.slot * 2 * job.width + strip.column;
    store_vector(sums, F32, ALIGNED, strip.count, of_weight);
    store_vector(sums + job.width, F32, ALIGNED, strip.count, of_bias);
}

KERNEL(gated_norm_backward, GATED ? GATED_BACKWARD_BLOCKS : PLAIN_BACKWARD_BLOCKS) {
    SHARED WarpSums warp_sums;
    for_each_strip(p, THREADS, [&](const Strip& strip) { backward(p, strip, warp_sums); });
}

KERNEL(gated_norm_backward_wide, GATED ? 1 : 2) {
    SHARED WarpSums warp_sums;
    if constexpr (HAS_WIDE_ENTRIES) {
        for_each_strip(p, WIDE_THREADS, [&](const Strip& strip) { backward(p, strip, warp_sums); });
    }
}

KERNEL(add_partial_sums, 1) {
    SHARED float shares[SUMMED_COLUMNS][32];
    for (u64 first = (u64)block_id() * SUMMED_COLUMNS; first < 2 * p.width;
         first += (u64)block_count() * SUMMED_COLUMNS) {
        u64 column = first + thread_id() % SUMMED_COLUMNS;
        float share = 0;
#pragma unroll 8
        for (u64 slot = thread_id() / SUMMED_COLUMNS; slot < p.slots && column < 2 * p.width; slot += 32) {
            share += p.partial_sums[slot * 2 * p.width + column];
        }
        shares[thread_id() % SUMMED_COLUMNS][thread_id() / SUMMED_COLUMNS] = share;
        sync_block();
        float total = Group::together(32).sum(shares[thread_id() / 32][thread_id() % 32]);
        column = first + thread_id() / 32;
        if (thread_id() % 32 == 0 && column < 2 * p.width) {
            (column < p.width ? p.weight + column : p.bias + (column - p.width))[0] = total;
        }
        sync_block();
    }
}
