// What `attend.cu` leaves for `combine.cu`.
#pragma once
#include "vectors.cuh"

constexpr float LOWEST = -0x1.FFFFFEp127f;

// The parts of one sequence.
struct alignas(8) Parts {
    u32 first, count;
};

// In units of log2, and the sum of the weights if that score has weight one.
struct alignas(8) Tally {
    float highest, total;
};

// Each part has a tally and a row of weighted sums for each query head.
struct Partials {
    Parts* of_sequence;
    Tally* tallies;
    float* sums;
};
