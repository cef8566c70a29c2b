// Adagrad: per element, per row, and per row with counts.
#pragma once
#include "row.cuh"

// The numbers of `WeightDecayMode` and of `RateMode`.
constexpr u32 L2 = 1;
constexpr u32 DECOUPLED = 2;
constexpr u32 ADAGRADW = 3;
constexpr u32 FAVOR_RARE = 1;
constexpr u32 FAVOR_FREQUENT = 2;
constexpr u32 COUNT_ONLY = 3;

template <class Row> DEVICE void adagrad(const Step& step, Row& row) {
    row.update([&](Cell& cell) {
        cell.m[0] = fma(cell.g, cell.g, cell.m[0]);
        cell.w = fma(fast_div(cell.g, fast_sqrt(cell.m[0]) + step.settings.hyper.eps), -step.rate, cell.w);
    });
}

// The decoupled decay of the steps between a row's last one and this.
DEVICE float missed_decay(const Settings& settings, float rate, i64 number, float last) {
    if (number < settings.start_step || last == 0) {
        return 1;
    }
    return max((float)power(1.0 - (double)rate * settings.hyper.weight_decay, number - (i64)last - 1),
               settings.hyper.lower_bound);
}

// The gradient whose squares are summed.
DEVICE float regularized(const Step& step, Cell cell) {
    return !step.plain && step.settings.decay_mode == L2 ? fma(cell.w, step.settings.hyper.weight_decay, cell.g)
                                                         : cell.g;
}

// Adds to the row's sum of squares, and returns the root that divides the rate.
template <class Row> DEVICE float accumulate(const Step& step, Row& row) {
    float squares = row.squares + row.mean_square([&](Cell cell) { return regularized(step, cell); });
    row.set(MOMENTUM1, squares);
    return fast_sqrt(squares) + step.settings.hyper.eps;
}

// What weight decay, at `strength` times its usual amount, multiplies a row by.
DEVICE float kept(const Step& step, float strength, float row_rate) {
    u32 mode = step.plain ? 0 : step.settings.decay_mode;
    return mode ? 1 - strength * step.settings.hyper.weight_decay * (mode == L2 ? row_rate : step.rate) : 1;
}

struct Descent {
    float keep;
    float rate;

    DEVICE float of(Cell cell) const { return fma(cell.g, -rate, cell.w * keep); }
    DEVICE Descent times(float factor) const { return {keep * factor, rate * factor}; }
};

template <class Row> DEVICE void rowwise_adagrad(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float rate = fast_div(step.rate, accumulate(step, row));
    Descent descent = {kept(step, 1, rate), rate};
    if (!step.plain && step.state.slots[PREV_ITER].exists() && step.number >= settings.start_step) {
        descent.keep *= missed_decay(settings, step.rate, step.number, row.get(PREV_ITER));
        row.set(PREV_ITER, (float)step.number);
    }
    if (!step.plain && settings.max_norm >= 0) {
        float norm = row.norm([&](Cell cell) { return descent.of(cell); });
        if (norm > settings.max_norm) {
            descent = descent.times(fast_div(settings.max_norm, norm));
        }
    }
    row.update([&](Cell& cell) { cell.w = descent.of(cell); });
}

DEVICE Descent by_count(const Step& step, float count, float gap, float root) {
    const Settings& settings = step.settings;
    float rate = fast_div(step.rate, root);
    float bound = settings.adjustment_bound;
    float adjusted = rate;
    if (step.number <= settings.start_step) {
        return {1, rate};
    }
    if (settings.decay_mode == ADAGRADW) {
        if (settings.half_life == -1) {
            adjusted = rate * fast_sqrt(count);
        }
        if (settings.half_life == -2) {
            adjusted = fast_div(min(step.rate * count, bound), root);
        }
        float keep = kept(step, 1, rate);
        return Descent{keep, adjusted}.times((float)power(keep, min((i64)gap, step.number - settings.start_step) - 1));
    }
    float max_count = max(*step.state.max_counter, 1.0f);
    if (count > (settings.tail_is_ratio ? floor(settings.tail_threshold * max_count) : settings.tail_threshold)) {
        float rarity = clamp(exp2(bound * fast_log2(fast_div(max_count, count + 1))), 1.0f, 10.0f);
        if (settings.rate_mode == FAVOR_RARE) {
            adjusted = rate * rarity;
        }
        if (settings.rate_mode == FAVOR_FREQUENT) {
            adjusted = fast_div(rate, rarity);
        }
        if (settings.rate_mode == COUNT_ONLY) {
            adjusted = fast_div(step.rate, fast_sqrt(bound * count) + settings.hyper.eps);
        }
    }
    return {kept(step, fast_div(settings.half_life, count), rate), adjusted};
}

template <class Row> DEVICE void counting_adagrad(const Step& step, Row& row) {
    const Settings& settings = step.settings;
    float last = row.get(PREV_ITER);
    float count = row.get(ROW_COUNTER);
    float half_life = settings.half_life;
    float gap = last == 0 ? 1 : (float)(step.number - (i64)last);
    count = half_life == 0 ? 1 : 1 + (half_life < 0 ? count : count * exp2(fast_div(-gap, half_life)));
    row.set(ROW_COUNTER, count);
    if (half_life != 0) {
        row.set(PREV_ITER, (float)step.number);
    }

    float root = accumulate(step, row);
    Descent descent;
    if (settings.cow_clip) {
        float limit = count * max(settings.hyper.lower_bound,
                                  settings.clip_coefficient * row.norm([](Cell cell) { return cell.w; }));
        float norm = row.norm([&](Cell cell) { return regularized(step, cell); });
        float rate = fast_div(step.rate, root) * (norm > limit ? fast_div(limit, norm) : 1);
        descent = {kept(step, 1, rate), rate};
    } else {
        descent = by_count(step, count, gap, root);
    }
    row.update([&](Cell& cell) { cell.w = descent.of(cell); });
}
