// One row, as the GPU's optimizers see it. A group of lanes has the row, each lane every `lanes`th vector of four
// columns.
#pragma once
#include "state.cuh"

// Where a row and its state are. A group with nothing to update goes along with its warp, with a `dim` of zero.
struct RowRef {
    // A tile has one for each lookup in shared memory, which is taken from L1.
    static constexpr u32 SLOTS = !PLAIN ? ROW_SLOTS : ELEMENT_STATES == 0 ? 1 : 2;

    u8* weights;
    float* slots[SLOTS];  // those of BF16 too
    u32 dim;
    u32 rounding_seed;

    // A plain variant never asks for the slots that it lacks.
    DEVICE float* slot(u32 index) const { return in_global(slots[index % SLOTS]); }
};

constexpr bool FILLS_LANES = DIM >= 64 && (DIM & (DIM - 1)) == 0;

// The columns from `column` on of a row, where `dim` is its embedding dim or zero. With a known dim that fills the
// lanes, no vector needs a test of its own.
DEVICE i32 columns_left(u32 dim, u32 column) { return FILLS_LANES ? (dim ? 4 : 0) : (i32)(dim - column); }

// One column of a row.
struct Element {
    float grad;
    float weight;
    float moments[2];
};

// One vector of a row's weights and moments.
struct RowVector {
    Raw<4> weights;
    Floats<4> moments[2];

    DEVICE void load(const Step& step, const RowRef& row, u32 column) {
        i32 count = columns_left(row.dim, column);
        const u8* from = in_global(row.weights) + column * element_size(step.table_type);
        weights = load_elements<4>(from, step.table_type, step.aligned, count);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            if (i < step.element_states && step.slot_type(i) == BF16) {
                moments[i] = load_floats<4>((u16*)row.slot(i) + column, BF16, step.aligned, count);
                continue;
            }
            moments[i] =
                i < step.element_states ? load_floats<4>(row.slot(i) + column, F32, step.aligned, count) : Floats<4>{};
        }
    }
};

// The value of a slot that has one per row.
DEVICE float load_row_state(const Step& step, const RowRef& row, u32 slot) {
    return step.slot_type(slot) == F32 ? *row.slot(slot) : as_float((u32) * (u16*)row.slot(slot) << 16);
}

// What a row has once, and is loaded with its vectors.
struct RowScalars {
    float squares;  // from the momentum slot after those that have a value per element
    Affine affine;

    // The row must exist.
    DEVICE static RowScalars load(const Step& step, const RowRef& row) {
        RowScalars scalars = {};
        if (step.has_row_state) {
            scalars.squares = step.element_states ? load_row_state(step, row, Slot::Momentum2)
                                                  : load_row_state(step, row, Slot::Momentum1);
        }
        if (step.table_type == U8) {
            scalars.affine = Affine::load(in_global(row.weights) + row.dim, U8, step.aligned, true);
        }
        return scalars;
    }
};

// `Vectors::for_each(visit)` calls `visit(column, grad, vector)` on this lane's vectors, in order.
template <class Vectors> struct Row {
    const Step& step;
    RowRef ref;
    Group group;
    float squares;
    Affine affine;
    Vectors vectors;

    DEVICE Element element(const Floats<4>& grad, const RowVector& vector, u32 i) const {
        float weight = value_of(vector.weights, step.table_type, affine, i);
        return {grad[i], weight, {vector.moments[0][i], vector.moments[1][i]}};
    }

    DEVICE Rounding slot_rounding(u32 slot) const {
        return {step.state.stochastic_rounding != 0, ref.rounding_seed + (slot + 1) * SLOT_NOISE_STEP};
    }

    template <class Value> DEVICE float sum_squares(Value term_of) const {
        float sum = 0;
        vectors.for_each([&](u32 column, const Floats<4>& grad, const RowVector& vector) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                float value = term_of(element(grad, vector, i));
                if (step.aligned || column + i < ref.dim) {
                    sum = fma(value, value, sum);
                }
            }
        });
        return group.sum(sum);
    }
    template <class Value> DEVICE float mean_square(Value term_of) const {
        return fast_div(sum_squares(term_of), (float)ref.dim);
    }
    template <class Value> DEVICE float norm(Value term_of) const { return fast_sqrt(sum_squares(term_of)); }

    // The parameters that a row of U8 needs after `change`.
    template <class Change> DEVICE Affine new_affine(Change change) const {
        ValueRange range = ValueRange::empty();
        vectors.for_each([&](u32 column, const Floats<4>& grad, const RowVector& vector) {
            Floats<4> weights;
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                Element changed = element(grad, vector, i);
                change(changed);
                weights[i] = changed.weight;
            }
            range.add(weights, step.aligned ? 4 : (i32)(ref.dim - column));
        });
        return range.join(group);
    }

    // Stores the weight and moments that `change` leaves in each element. The whole group calls this.
    template <class Change> DEVICE void update(Change change) const {
        Affine changed_affine = step.table_type == U8 ? new_affine(change) : Affine{};
        vectors.for_each([&](u32 column, const Floats<4>& grad, const RowVector& vector) {
            Floats<4> weights;
            Floats<4> moments[2];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                Element changed = element(grad, vector, i);
                change(changed);
                weights[i] = changed.weight;
                moments[0][i] = changed.moments[0];
                moments[1][i] = changed.moments[1];
            }
            i32 count = step.aligned ? 4 : (i32)(ref.dim - column);
            Rounding rounding = {step.state.stochastic_rounding != 0, ref.rounding_seed};
            store_values(in_global(ref.weights), column, step.table_type, changed_affine, rounding, step.aligned, count,
                         weights);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                if (i < step.element_states && step.slot_type(i) == BF16) {
                    store_values((u8*)ref.slot(i), column, BF16, {}, slot_rounding(i), step.aligned, count, moments[i]);
                } else if (i < step.element_states) {
                    store_vector(ref.slot(i) + column, F32, step.aligned, count, moments[i]);
                }
            }
        });
        if (step.table_type == U8) {
            changed_affine.store(in_global(ref.weights) + ref.dim, step.aligned, ref.dim != 0, group);
        }
    }

    // State with one value per row. The whole group sets it, after all its lanes have read the old value.
    DEVICE float get(u32 slot) const { return ref.dim ? load_row_state(step, ref, slot) : 0; }
    DEVICE void set(u32 slot, float value) const {
        group.sync();
        if (group.rank() != 0 || !ref.dim) {
            return;
        }
        if (step.slot_type(slot) == F32) {
            *ref.slot(slot) = value;
        } else {
            store_values((u8*)ref.slot(slot), 0, BF16, {}, slot_rounding(slot), false, 1, {{value}});
        }
    }
};

// Whether all of a row's gradient is finite. The whole group calls this.
template <class Vectors> DEVICE bool is_finite(const Vectors& vectors, Group group) {
    u32 not_finite = 0;
    vectors.for_each([&](u32, const Floats<4>& grad, const RowVector&) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            not_finite |= !is_finite(grad[i]);
        }
    });
    return group.sum((float)not_finite) == 0;
}

// COUNT vectors for each lane, which are in registers already.
template <u32 COUNT> struct RegisterVectors {
    const Floats<4> (&grad)[COUNT];
    const RowVector (&vectors)[COUNT];
    Group group;
    u32 dim;

    template <class Visit> DEVICE void for_each(Visit visit) const {
#pragma unroll
        for (u32 v = 0; v < COUNT; ++v) {
            u32 column = 4 * (v * group.lanes + group.rank());
            if (columns_left(dim, column) > 0) {
                visit(column, grad[v], vectors[v]);
            }
        }
    }
};

// Vectors that each pass reads from memory, for rows of any dim. `grad_at(column)` gives a vector's gradient.
template <class GradAt> struct MemoryVectors {
    const Step& step;
    const RowRef& row;
    Group group;
    GradAt grad_at;

    template <class Visit> DEVICE void for_each(Visit visit) const {
        for (u32 column = 4 * group.rank(); column < row.dim; column += 4 * group.lanes) {
            RowVector vector;
            vector.load(step, row, column);
            visit(column, grad_at(column), vector);
        }
    }
};
