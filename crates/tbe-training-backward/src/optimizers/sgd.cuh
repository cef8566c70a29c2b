// Gradient descent: plain, and with LARS's learning rate per row.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void store_gradient(Row& row) {
    row.update([](Element& e) { e.weight = e.grad; });
}

template <class Row> DEVICE void sgd(const Step& step, Row& row) {
    row.update([&](Element& e) { e.weight = fma(e.grad, -step.lr, e.weight); });
}

template <class Row> DEVICE void lars(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float weight_norm = row.norm([](Element e) { return e.weight; });
    float denominator = row.norm([](Element e) { return e.grad; }) + settings.hyper.weight_decay * weight_norm;
    float lr = denominator == 0 ? 0 : fast_div(step.lr * settings.eta * weight_norm, denominator);
    row.update([&](Element& e) {
        e.moments[0] = fma(fma(e.weight, settings.hyper.weight_decay, e.grad), lr, e.moments[0] * settings.momentum);
        e.weight -= e.moments[0];
    });
}
