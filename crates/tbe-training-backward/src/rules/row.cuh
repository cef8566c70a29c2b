// One row, as the GPU's rules see it. A group of lanes has the row, each lane every `lanes`th run of four columns.
#pragma once
#include "random.cuh"
#include "rows.cuh"
#include "vectors.cuh"

// A variant may say that all tables have one width, and that the optimizer has none of its rule's options.
#ifndef WIDTH
#define WIDTH 0
#endif
#ifndef PLAIN
#define PLAIN 0
#endif

struct Hyper {
    float eps;
    float beta1;
    float beta2;
    float weight_decay;
    float lower_bound;
};

struct Settings {
    i64 start_step;
    Hyper hyper;
    float momentum;
    float eta;
    float max_norm;
    float half_life;
    float adjustment_bound;
    float tail_threshold;
    float clip_coefficient;
    u32 decay_mode;
    u32 rate_mode;
    u32 tail_is_ratio;
    u32 cow_clip;

    // These with the hyper-parameters in device memory, if there are any.
    DEVICE Settings current(const Hyper* changed) const {
        Settings settings = *this;
        if (changed) {
            settings.hyper = *changed;
        }
        return settings;
    }
};

// The mark of a counter: see `progress.rs`.
constexpr u32 AVERAGED = 1;

struct Counter {
    u32 updates;
    u32 marks;
};

// Any of these may be null.
struct Progress {
    i64* step;
    const u64* seed;
    Counter* counter;
    i64* skipped;
    const Hyper* hyper;
};

// The numbers of `Slot`.
constexpr u32 MOMENTUM1 = 0;
constexpr u32 MOMENTUM2 = 1;
constexpr u32 PREV_ITER = 2;
constexpr u32 ROW_COUNTER = 3;
constexpr u32 ROW_SLOTS = 4;

// What the optimizer does not use is null.
struct State {
    Rows rows;
    Rows slots[ROW_SLOTS];
    float* max_counter;
    const float* learning_rate;
    const u64* row_ids;  // what rounding noise depends on, if not on the keys
    Progress progress;
    u32 rounds;
};

// `base` to a whole power, where one below zero counts as zero. In double precision, since 1 - beta^n cancels.
DEVICE double power(double base, i64 exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) {
        if (exponent % 2) {
            result *= base;
        }
    }
    return result;
}

// What Adam multiplies a moment by after this many updates.
DEVICE float correction(float beta, i64 updates) { return fast_div(1, (float)(1 - power(beta, max<i64>(updates, 1)))); }

// What is the same for all rows of an update.
struct Step {
    const Settings& settings;
    const State& state;
    u32 type;
    u32 element_states;
    bool has_row_state;
    bool aligned;
    bool plain;  // promises that the optimizer has none of its rule's options
    i64 number;
    float rate;
    float corrections[2];
};

// Where a row and its state are. A group with nothing to update goes along with its warp on a place of no width.
struct alignas(16) Place {
    static constexpr u32 SLOTS = PLAIN ? 2 : ROW_SLOTS;

    u8* weights;
    float* slots[SLOTS];
    u32 dim;
    u32 noise;

    // A plain variant never asks for the slots that it lacks.
    DEVICE float* slot(u32 number) const { return in_global(slots[number % SLOTS]); }
};

// The columns from `column` on of a row that has `dim`, which is its width or zero. With a known width that fills
// the lanes, no run needs a test of its own.
DEVICE i32 remaining(u32 dim, u32 column) {
    constexpr bool FILLS_LANES = WIDTH >= 64 && (WIDTH & (WIDTH - 1)) == 0;
    return FILLS_LANES ? (dim ? 4 : 0) : (i32)(dim - column);
}

// One element's gradient, weight and moments.
struct Cell {
    float g;
    float w;
    float m[2];
};

// The weights and moments of one run.
struct Stored {
    Raw<4> w;
    Floats<4> m[2];

    DEVICE void load(const Step& step, const Place& place, u32 column) {
        i32 count = remaining(place.dim, column);
        w = load_vector<4>(in_global(place.weights) + column * size_of(step.type), step.type, step.aligned, count);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            m[i] = i < step.element_states ? load_floats<4>(place.slot(i) + column, F32, step.aligned, count)
                                           : Floats<4>{};
        }
    }
};

// The value per row of the momentum slot after those that have one per element.
DEVICE float load_squares(const Step& step, const Place& place) {
    return !step.has_row_state ? 0 : step.element_states ? *place.slot(MOMENTUM2) : *place.slot(MOMENTUM1);
}

// `Runs::each(visit)` calls `visit(column, gradient, stored)` on this lane's runs, in order.
template <class Runs> struct Row {
    const Step& step;
    Place place;
    Group group;
    float squares;
    Runs runs;

    DEVICE Cell cell(const Floats<4>& g, const Stored& stored, u32 i) const {
        return {g[i], stored.w.get(step.type, i), {stored.m[0][i], stored.m[1][i]}};
    }

    template <class Value> DEVICE float sum_squares(Value value_of) const {
        float sum = 0;
        runs.each([&](u32 column, const Floats<4>& g, const Stored& stored) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                float value = value_of(cell(g, stored, i));
                if (step.aligned || column + i < place.dim)
                    sum = fma(value, value, sum);
            }
        });
        return group.sum(sum);
    }
    template <class Value> DEVICE float mean_square(Value value_of) const {
        return fast_div(sum_squares(value_of), (float)place.dim);
    }
    template <class Value> DEVICE float norm(Value value_of) const { return fast_sqrt(sum_squares(value_of)); }

    // Stores the weights and moments that `change` leaves in each cell.
    template <class Change> DEVICE void update(Change change) const {
        runs.each([&](u32 column, const Floats<4>& g, const Stored& stored) {
            Floats<4> w;
            Floats<4> m[2];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                Cell changed = cell(g, stored, i);
                change(changed);
                w[i] = changed.w;
                m[0][i] = changed.m[0];
                m[1][i] = changed.m[1];
            }
            if (step.type != F32 && step.state.rounds) {
#pragma unroll
                for (u32 i = 0; i < 4; ++i)
                    w[i] = round_stochastically(w[i], step.type, place.noise, column + i);
            }
            i32 count = step.aligned ? 4 : (i32)(place.dim - column);
            store_vector(in_global(place.weights) + column * size_of(step.type), step.type, step.aligned, count, w);
#pragma unroll
            for (u32 i = 0; i < 2; ++i)
                if (i < step.element_states)
                    store_vector(place.slot(i) + column, F32, step.aligned, count, m[i]);
        });
    }

    // State with one value per row. The whole group sets it, after all its lanes have read the old value.
    DEVICE float get(u32 slot) const { return place.dim ? *place.slot(slot) : 0; }
    DEVICE void set(u32 slot, float value) const {
        group.sync();
        if (group.rank() == 0 && place.dim) {
            *place.slot(slot) = value;
        }
    }
};

// Whether all of a row's gradient is finite. The whole group calls this.
template <class Runs> DEVICE bool is_finite(const Runs& runs, Group group) {
    u32 bad = 0;
    runs.each([&](u32, const Floats<4>& g, const Stored&) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            bad |= !is_finite(g[i]);
    });
    return group.sum((float)bad) == 0;
}

// Runs that are in registers already: RUNS for each lane.
template <u32 RUNS> struct Held {
    const Floats<4> (&gradient)[RUNS];
    const Stored (&stored)[RUNS];
    Group group;
    u32 dim;

    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            u32 column = 4 * (r * group.lanes + group.rank());
            if (remaining(dim, column) > 0) {
                visit(column, gradient[r], stored[r]);
            }
        }
    }
};

// Runs that each pass reads from memory, for rows of any width. `gradient_at(column)` gives a run's gradient.
template <class Gradient> struct Streamed {
    const Step& step;
    const Place& place;
    Group group;
    Gradient gradient_at;

    template <class Visit> DEVICE void each(Visit visit) const {
        for (u32 column = 4 * group.rank(); column < place.dim; column += 4 * group.lanes) {
            Stored stored;
            stored.load(step, place, column);
            visit(column, gradient_at(column), stored);
        }
    }
};
