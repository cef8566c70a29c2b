// Kernels that generate requests, for benchmarks and tests. A thread draws one number, or goes through one row.
// Double-precision arithmetic limits the first, and the latency of its loads the second.
#include "segments/checks.cuh"
#include "numbers.cuh"
#include "random.cuh"

constexpr double LN_2 = 0.6931471805599453;

// Kernels have no library of double-precision functions. These series are good to a few units in the last place.
// ln(1 + x), for x above -1.
DEVICE double log_1p(double x) {
    i32 exponent = (i32)(bit_cast<u64>((1 + x) * 1.4142135623730951) >> 52) - 1023;
    if (exponent) {
        x = (1 + x) * bit_cast<double>((u64)(1023 - exponent) << 52) - 1;
    }
    double ratio = x / (2 + x);
    double sum = 0;
    for (i32 odd = 23; odd > 0; odd -= 2) {
        sum = sum * ratio * ratio + 1.0 / odd;
    }
    return exponent * LN_2 + 2 * ratio * sum;
}

// e^x - 1, for x from 0 to 700.
DEVICE double exp_m1(double x) {
    i32 exponent = (i32)(x / LN_2 + 0.5);
    double rest = x - exponent * LN_2;
    double sum = 0;
    for (i32 n = 14; n > 0; --n) {
        sum = (1 + sum) * rest * (1.0 / n);
    }
    return exponent ? (1 + sum) * bit_cast<double>((u64)(1023 + exponent) << 52) - 1 : sum;
}

STRUCT(Zipf);
STRUCT(ZipfParams);

DEVICE double uniform(u64 key, u64 counter) { return (double)(mix_bits(key, counter) >> 11) * 0x1p-53; }

// Over two in three tries are accepted.
DEVICE i64 draw(const Zipf& law, u64 key) {
    for (u64 counter = 1; counter < 128; counter += 2) {
        i64 number = 1 + (i64)exp_m1(-log_1p(-uniform(key, counter) * law.reach) / law.tail);
        double growth = exp_m1(law.tail * log_1p(1 / (double)number));
        if (uniform(key, counter + 1) * (double)number * growth * law.ratio <= (1 + growth) * (law.ratio - 1)) {
            return number;
        }
    }
    return 1;
}

KERNEL(draw_zipf, 1) {
    for (u64 at = grid_thread(THREADS); at < p.count; at += grid_size(THREADS)) {
        p.numbers[at] = draw(p.law, mix_bits(mix_bits(p.law.seed, 1), at));
    }
}

STRUCT(FirstsParams);

// Distinct elements are inserted in order, which suits the tens or hundreds of a bag.
KERNEL(first_of_rows, 1) {
    for (u64 row = grid_thread(THREADS); row < p.count; row += grid_size(THREADS)) {
        Span part = p.offsets ? p.checks.span(p.offsets, row, p.total) : Span{row * p.each, (row + 1) * p.each};
        i64* kept = p.result + part.begin;
        u64 count = 0;
        for (u64 at = 0; at < p.width && count < part.size(); ++at) {
            i64 value = p.rows[row * p.width + at];
            u64 slot = count;
            while (p.distinct && slot > 0 && kept[slot - 1] > value) {
                --slot;
            }
            if (p.distinct && slot > 0 && kept[slot - 1] == value) {
                continue;
            }
            for (u64 moved = count; moved > slot; --moved) {
                kept[moved] = kept[moved - 1];
            }
            kept[slot] = value;
            ++count;
        }
        if (count < part.size()) {
            p.checks.report(Violation::AtLeast, p.name, row, (i64)count, (i64)part.size());
        }
    }
}
