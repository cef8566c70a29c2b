// RMSprop with a mean square per row, and a decay that grows with the steps since the row's last.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void rowwise_rmsprop(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float beta = settings.momentum;
    float alpha = settings.eta;
    float gap = max(step.steps_since(row.get(Slot::PrevIter)), 1.0f);
    row.set(Slot::PrevIter, (float)step.number);
    float shrinkage = max(1 - step.lr * alpha * gap, settings.hyper.lower_bound);

    float squares = beta * row.squares + (1 - beta) * row.mean_square([](Element e) { return e.grad; });
    row.set(Slot::Momentum1, squares);
    float lr = fast_div(step.lr, fast_sqrt(squares) + settings.hyper.eps);
    row.update([&](Element& e) { e.weight = fma(e.grad, -lr, e.weight * shrinkage); });
}
