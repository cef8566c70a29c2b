// Calibration by histogram. A thread takes one logit, and works in doubles so that it picks the CPU's bin. Batches are
// small, so the launch is the limit.
#include "reals.cuh"

STRUCT(Binning);
STRUCT(CalibrationParams);

// Kernels link no mathematics library. This is a power of two times a Taylor series, good to about 1e-14.
DEVICE double exponential(double x) {
    if (x != x) {
        return x;
    }
    x = clamp(x, -700.0, 700.0);
    i64 power = (i64)(x * 1.4426950408889634 + (x < 0 ? -0.5 : 0.5));
    double rest = x - power * 0.6931471805599453;
    double sum = 1;
#pragma unroll
    for (u32 term = 13; term > 0; --term) {
        sum = 1 + sum * rest * (1.0 / term);
    }
    union {
        u64 bits;
        double value;
    } scale = {(u64)(power + 1023) << 52};
    return sum * scale.value;
}

DEVICE u64 bin_of(const CalibrationParams& p, double probability) {
    u64 low = 0;
    u64 high = p.binning.bins - 1;
    if (p.binning.bin_width > 0) {
        double position = probability / p.binning.bin_width;
        if (!(position > 1)) {
            return 0;
        }
        return position > (double)high ? high : (u64)position - ((double)(u64)position == position);
    }
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (load_real(p.borders, p.border_type, middle) < probability) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

KERNEL(calibrate, 1) {
    for (u64 at = grid_thread(THREADS); at < p.count; at += grid_size(THREADS)) {
        double prediction = 1 / (1 + exponential(-(load_real(p.logits, p.logit_type, at) + p.binning.logit_shift)));
        u64 bin = bin_of(p, prediction);
        if (p.offsets && (u64)p.offsets[at] < min((u64)p.offsets[at + 1], p.values.len)) {
            u64 value = p.values[p.offsets[at]];
            if (value < p.binning.segments) {
                bin += (value + 1) * p.binning.bins;
            }
        }
        double seen = load_real(p.examples, p.example_type, bin);
        if (seen > p.binning.threshold) {
            prediction = load_real(p.positives, p.positive_type, bin) / seen * p.binning.trust +
                         prediction * (1 - p.binning.trust);
        }
        store_real(p.predictions, p.logit_type, at, prediction);
        p.bins[at] = (i64)bin;
    }
}
