// Chooses among the optimizers. `mod.rs` explains them.
#pragma once
#include "adagrad.cuh"
#include "adam.cuh"
#include "rmsprop.cuh"
#include "sgd.cuh"

// Whether a variant has code for this optimizer. Leaving the others out by a constant halves the time to compile it.
template <u32 KIND> constexpr bool IS_COMPILED = OPTIMIZER == AT_RUN_TIME || OPTIMIZER == KIND;

// The whole group calls this.
template <class Vectors>
DEVICE void apply_optimizer(u32 kind, const Step& step, const RowRef& ref, Group group, RowScalars scalars,
                            Vectors vectors) {
    using namespace OptimizerKind;
    constexpr bool HAS_ADAM = OPTIMIZER == AT_RUN_TIME || OPTIMIZER >= Adam;
    Row<Vectors> row = {step, ref, group, scalars.squares, scalars.affine, vectors};
    if (IS_COMPILED<StoreGradient> && kind == StoreGradient) {
        store_gradient(row);
    } else if (IS_COMPILED<Sgd> && kind == Sgd) {
        sgd(step, row);
    } else if (IS_COMPILED<LarsSgd> && kind == LarsSgd) {
        lars(step, row);
    } else if (IS_COMPILED<Adagrad> && kind == Adagrad) {
        adagrad(step, row);
    } else if (IS_COMPILED<RowwiseAdagrad> && kind == RowwiseAdagrad) {
        rowwise_adagrad(step, row);
    } else if (IS_COMPILED<CountingAdagrad> && kind == CountingAdagrad) {
        counting_adagrad(step, row);
    } else if (IS_COMPILED<RowwiseRmsprop> && kind == RowwiseRmsprop) {
        rowwise_rmsprop(step, row);
    } else if (HAS_ADAM) {
        adam(step, row, is_partial_rowwise(kind), kind == Lamb || kind == PartialRowwiseLamb);
    }
}
