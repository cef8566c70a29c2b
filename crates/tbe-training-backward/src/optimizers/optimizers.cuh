// Chooses among the optimizers. `mod.rs` explains them.
#pragma once
#include "adagrad.cuh"
#include "adam.cuh"
#include "rmsprop.cuh"
#include "sgd.cuh"

CONSTEXPR bool is_partial_rowwise(u32 kind) {
    return kind == OptimizerKind::PartialRowwiseAdam || kind == OptimizerKind::PartialRowwiseLamb;
}
CONSTEXPR bool has_row_state(u32 kind) {
    return kind == OptimizerKind::RowwiseAdagrad || kind == OptimizerKind::CountingAdagrad ||
           kind == OptimizerKind::RowwiseRmsprop || is_partial_rowwise(kind);
}
CONSTEXPR u32 element_states(u32 kind) {
    if (kind == OptimizerKind::Adam || kind == OptimizerKind::Lamb) {
        return 2;
    }
    return kind == OptimizerKind::LarsSgd || kind == OptimizerKind::Adagrad || is_partial_rowwise(kind) ? 1 : 0;
}

// The whole group calls this.
template <class Vectors>
DEVICE void apply_optimizer(u32 kind, const Step& step, const RowRef& ref, Group group, RowScalars scalars,
                            Vectors vectors) {
    Row<Vectors> row = {step, ref, group, scalars.squares, scalars.affine, vectors};
    switch (kind) {
    case OptimizerKind::StoreGradient:
        return store_gradient(row);
    case OptimizerKind::Sgd:
        return sgd(step, row);
    case OptimizerKind::LarsSgd:
        return lars(step, row);
    case OptimizerKind::Adagrad:
        return adagrad(step, row);
    case OptimizerKind::RowwiseAdagrad:
        return rowwise_adagrad(step, row);
    case OptimizerKind::CountingAdagrad:
        return counting_adagrad(step, row);
    case OptimizerKind::RowwiseRmsprop:
        return rowwise_rmsprop(step, row);
    default:
        return adam(step, row, is_partial_rowwise(kind),
                    kind == OptimizerKind::Lamb || kind == OptimizerKind::PartialRowwiseLamb);
    }
}
