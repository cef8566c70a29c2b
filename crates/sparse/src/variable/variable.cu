// A thread takes a bag, and searches for its feature and rank in lists that stay in cache. The launch is the limit.
#include "segments/checks.cuh"
#include "numbers.cuh"

STRUCT(VariableParams);

KERNEL(describe_bags, 1) {
    for (u64 bag = grid_thread(THREADS); bag < p.bags; bag += grid_size(THREADS)) {
        u32 feature = last_where(0, p.features - 1, [&](u32 feature) { return (u64)p.first_bags[feature] <= bag; });
        u64 sample = bag - p.first_bags[feature];
        p.checks.is_index(p.first_bags, feature, (i64)sample, 1ull << p.sample_bits);
        u64 row = feature * (p.ranks + 1);
        u64 rank = 0;
        while (rank + 1 < p.ranks && p.first_samples[row + rank + 1] <= (i64)sample) {
            ++rank;
        }
        u64 width = p.first_columns ? (u64)p.first_columns[feature + 1] - p.first_columns[feature] : (u64)p.width;
        p.outputs[bag] = p.first_outputs[rank * p.features + feature] + (sample - p.first_samples[row + rank]) * width;
        p.words[bag] = feature << p.sample_bits | (u32)sample;
    }
}
