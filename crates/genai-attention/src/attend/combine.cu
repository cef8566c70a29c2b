// Joins the parts of each sequence. Its few loads wait for L2, so up to 16 lanes share four columns' parts.
#include "share.cuh"

struct Combine {
    Partials partials;
    u16* output;
    // `Splits`, or null.
    float *sums, *statistics;
    u32 sequences, heads, width, splits, lanes;
};

constexpr u32 THREADS = 256, IN_FLIGHT = 4;

struct Joined {
    Tally tally;
    Floats<4> sums;

    DEVICE void add(const Joined& other) {
        float highest = maximum(tally.highest, other.tally.highest);
        float mine = quick_power_of_two(tally.highest - highest), theirs = quick_power_of_two(other.tally.highest - highest);
        tally = {highest, mul_add(mine, tally.total, theirs * other.tally.total)};
#pragma unroll
        for (u32 i = 0; i < 4; ++i) sums[i] = mul_add(mine, sums[i], theirs * other.sums[i]);
    }

    DEVICE Joined across(u32 distance) const {
        auto from = [=](float value) { return as_float(shuffle_across(ALL_LANES, as_bits(value), distance)); };
        return {{from(tally.highest), from(tally.total)}, {{from(sums[0]), from(sums[1]), from(sums[2]), from(sums[3])}}};
    }
};

KERNEL(combine, THREADS, 4, Combine) {
    constexpr Joined NOTHING = {{LOWEST, 0}, {}};
    // Neighbouring lanes take neighbouring columns.
    u32 side_by_side = 32 / p.lanes, lane = thread_id() % 32 / side_by_side;
    u64 item = grid_thread(THREADS) / 32 * side_by_side + thread_id() % side_by_side;
    u32 row = item / (p.width / 4), column = (item - (u64)row * (p.width / 4)) * 4, sequence = row / p.heads, head = row % p.heads;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    Parts parts = sequence < p.sequences ? p.partials.of_sequence[sequence] : Parts{};
    Joined all = NOTHING;
    for (u32 first = lane; first < parts.count; first += IN_FLIGHT * p.lanes) {
        Joined loaded[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0, part = first; i < IN_FLIGHT; ++i, part += p.lanes) {
            u64 at = wide_product(parts.first + part, p.heads) + head;
            loaded[i] = part < parts.count ? Joined{p.partials.tallies[at], load_floats<4>(p.partials.sums + at * p.width + column, F32, true, 4)} : NOTHING;
        }
#pragma unroll
        for (u32 i = 0; i < IN_FLIGHT; ++i) all.add(loaded[i]);
    }
    for (u32 distance = side_by_side; distance < 32; distance *= 2) all.add(all.across(distance));
    if (sequence >= p.sequences) return;
    if (lane == 0) {
        Floats<4> mean;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) mean[i] = all.tally.total == 0 ? 0 : all.sums[i] / all.tally.total;
        store_run<4>(p.output + wide_product(row, p.width) + column, BF16, true, 4, mean);
    }
    for (u32 split = lane; split < p.splits; split += p.lanes) {
        if (split) all = NOTHING;
        store_run<4>(p.sums + ((wide_product(sequence, p.splits) + split) * p.heads + head) * p.width + column, F32, true, 4, all.sums);
        if (column) continue;
        float* to = p.statistics + (2 * wide_product(sequence, p.splits) + split) * p.heads + head;
        to[0] = all.tally.total == 0 ? LOWEST : all.tally.highest * 0.69314718f, to[wide_product(p.splits, p.heads)] = all.tally.total;
    }
}
