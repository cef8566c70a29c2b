// The sigmoid, and what every online softmax needs. Scores are in log2 units.
#pragma once
#include "prelude.cuh"

constexpr float LOG2_E = 1.44269504f;

DEVICE float sigmoid(float x) { return fast_div(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

DEVICE float minus_infinity() { return as_float(0xFF800000); }

// What to subtract in the exponent. A query that sees no key must not make infinity minus infinity.
DEVICE float finite_or_zero(float maximum) { return maximum == minus_infinity() ? 0.0f : maximum; }

// The natural logarithm of `sum * 2^maximum`.
DEVICE float log_sum_of(float maximum, float sum) { return (maximum + fast_log2(sum)) * (1.0f / LOG2_E); }
