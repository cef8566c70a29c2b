// Adagrad: per element, per row, and per row with counts.
#pragma once
#include "row.cuh"

template <class Row> DEVICE void adagrad(const Step& step, Row& row) {
    row.update([&](Element& e) {
        e.moments[0] = fma(e.grad, e.grad, e.moments[0]);
        e.weight = fma(fast_div(e.grad, fast_sqrt(e.moments[0]) + step.settings.hyper.eps), -step.lr, e.weight);
    });
}

// The decoupled decay of the steps between a row's last one and this.
DEVICE float missed_decay(const Settings& settings, float lr, i64 step, float last_step) {
    if (step < settings.start_step || last_step == 0) {
        return 1;
    }
    double per_step = 1.0 - (double)lr * settings.hyper.weight_decay;
    return max((float)power(per_step, step - (i64)last_step - 1), settings.hyper.lower_bound);
}

// The gradient whose squares are summed.
DEVICE float regularized(const Step& step, Element e) {
    bool is_l2 = !PLAIN && step.settings.decay_mode == WeightDecayMode::L2;
    return is_l2 ? fma(e.weight, step.settings.hyper.weight_decay, e.grad) : e.grad;
}

// Adds to the row's sum of squares, and returns the denominator of its learning rate.
template <class Row> DEVICE float accumulate_squares(const Step& step, Row& row) {
    float squares = row.squares + row.mean_square([&](Element e) { return regularized(step, e); });
    row.set(Slot::Momentum1, squares);
    return fast_sqrt(squares) + step.settings.hyper.eps;
}

// What weight decay, at `strength` times its usual amount, multiplies a row by.
DEVICE float decay_factor(const Step& step, float strength, float row_lr) {
    u32 mode = PLAIN ? WeightDecayMode::None : step.settings.decay_mode;
    if (mode == WeightDecayMode::None) {
        return 1;
    }
    return 1 - strength * step.settings.hyper.weight_decay * (mode == WeightDecayMode::L2 ? row_lr : step.lr);
}

// A step of gradient descent on a decayed weight.
struct Descent {
    float decay;
    float lr;

    DEVICE float of(Element e) const { return fma(e.grad, -lr, e.weight * decay); }
    DEVICE Descent times(float factor) const { return {decay * factor, lr * factor}; }
};

template <class Row> DEVICE void rowwise_adagrad(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float lr = fast_div(step.lr, accumulate_squares(step, row));
    Descent descent = {decay_factor(step, 1, lr), lr};
    if (!PLAIN && step.state.slots[Slot::PrevIter].exists() && step.number >= settings.start_step) {
        descent.decay *= missed_decay(settings, step.lr, step.number, row.get(Slot::PrevIter));
        row.set(Slot::PrevIter, (float)step.number);
    }
    if (!PLAIN && settings.max_norm >= 0) {
        float norm = row.norm([&](Element e) { return descent.of(e); });
        if (norm > settings.max_norm) {
            descent = descent.times(fast_div(settings.max_norm, norm));
        }
    }
    row.update([&](Element& e) { e.weight = descent.of(e); });
}

// For a row with this count, which was last updated `gap` steps ago.
DEVICE Descent descent_by_count(const Step& step, float count, float gap, float denominator) {
    const Settings& settings = step.settings;
    float lr = fast_div(step.lr, denominator);
    float bound = settings.adjustment_bound;
    float adjusted_lr = lr;
    if (step.number <= settings.start_step) {
        return {1, lr};
    }
    if (settings.decay_mode == WeightDecayMode::AdagradW) {
        if (settings.half_life == -1) {
            adjusted_lr = lr * fast_sqrt(count);
        }
        if (settings.half_life == -2) {
            adjusted_lr = fast_div(min(step.lr * count, bound), denominator);
        }
        float decay = decay_factor(step, 1, lr);
        i64 missed_steps = min((i64)gap, step.number - settings.start_step) - 1;
        return Descent{decay, adjusted_lr}.times((float)power(decay, missed_steps));
    }
    float max_count = max(*step.state.max_counter, 1.0f);
    if (count > (settings.tail_is_ratio ? floor(settings.tail_threshold * max_count) : settings.tail_threshold)) {
        float rarity = clamp(exp2(bound * fast_log2(fast_div(max_count, count + 1))), 1.0f, 10.0f);
        if (settings.rate_mode == RateMode::FavorRare) {
            adjusted_lr = lr * rarity;
        }
        if (settings.rate_mode == RateMode::FavorFrequent) {
            adjusted_lr = fast_div(lr, rarity);
        }
        if (settings.rate_mode == RateMode::CountOnly) {
            adjusted_lr = fast_div(step.lr, fast_sqrt(bound * count) + settings.hyper.eps);
        }
    }
    return {decay_factor(step, fast_div(settings.half_life, count), lr), adjusted_lr};
}

template <class Row> DEVICE void counting_adagrad(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float last_step = row.get(Slot::PrevIter);
    float count = row.get(Slot::RowCounter);
    float half_life = settings.half_life;
    float gap = step.steps_since(last_step);
    count = half_life == 0 ? 1 : 1 + (half_life < 0 ? count : count * exp2(fast_div(-gap, half_life)));
    row.set(Slot::RowCounter, count);
    if (half_life != 0) {
        row.set(Slot::PrevIter, (float)step.number);
    }

    float denominator = accumulate_squares(step, row);
    Descent descent;
    if (settings.cow_clip) {
        float limit = count * max(settings.hyper.lower_bound,
                                  settings.clip_coefficient * row.norm([](Element e) { return e.weight; }));
        float norm = row.norm([&](Element e) { return regularized(step, e); });
        float lr = fast_div(step.lr, denominator) * (norm > limit ? fast_div(limit, norm) : 1);
        descent = {decay_factor(step, 1, lr), lr};
    } else {
        descent = descent_by_count(step, count, gap, denominator);
    }
    row.update([&](Element& e) { e.weight = descent.of(e); });
}
