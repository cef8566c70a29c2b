// The block's shared memory. `config.rs` adds up the same sizes.
//
// A tile of an operand is a panel for each 64 of its elements: rows of 128 bytes, with TMA's swizzle.
#pragma once
#include "task.cuh"

constexpr u32 ROW_BYTES = 128;
constexpr u32 BOX_BYTES = BOX * ROW_BYTES;
CONSTEXPR u32 panels_of(u32 dim) { return (dim + BOX - 1) / BOX; }

DEVICE u32 shared_base() { return shared_address(shared_memory()); }

// The stage that a ring of buffers has for its `turn`th use. The buffers start at byte `START`, and their barriers
// are the pairs from `FIRST_PAIR` on. With `BY_LANE`, each lane of a reading warp releases a stage for itself.
template <u32 STAGES, u32 BYTES, u32 START, u32 FIRST_PAIR, bool BY_LANE = false> struct Ring {
    static constexpr u32 END = START + STAGES * BYTES;
    static constexpr u32 END_PAIR = FIRST_PAIR + STAGES;
    u32 turn;

    // The whole block calls this, and must then synchronize.
    DEVICE static void init(u32 writers, u32 readers) {
        if (thread_id() < STAGES) {
            Ring{thread_id()}.full().init(writers);
            Ring{thread_id()}.empty().init(BY_LANE ? readers * WARP : readers);
        }
    }

    DEVICE u32 stage() const { return turn % STAGES; }
    DEVICE u32 address() const { return shared_base() + START + BYTES * stage(); }
    DEVICE u8* data() const { return shared_memory() + START + BYTES * stage(); }
    DEVICE Mbarrier full() const { return {shared_base() + SHARED_BYTES - 16 * (FIRST_PAIR + stage() + 1)}; }
    DEVICE Mbarrier empty() const { return {full().address + 8}; }
    DEVICE void wait_until_full() const { full().wait(turn / STAGES % 2); }
    // In the first round this returns at once.
    DEVICE void wait_until_empty() const { empty().wait(turn / STAGES % 2 ^ 1); }
    // A whole warp calls this, and counts as one reader.
    DEVICE void release() const {
        if (BY_LANE || elect_one()) {
            empty().arrive();
        }
    }
};

// A box of queries or keys is a first operand, and one of values or output gradients a second.
constexpr u32 FIRST_BYTES = panels_of(DIM) * BOX_BYTES;
constexpr u32 SECOND_BYTES = panels_of(VALUE_DIM) * BOX_BYTES;

// One consumer's rows. Only a backward pass has their second operand.
using RowRing = Ring<ROW_STAGES * CONSUMERS, FIRST_BYTES + (BACKWARD ? SECOND_BYTES : 0), 0, 0>;

// A step's columns. Their first operand is followed by a box of the bias for each consumer.
constexpr u32 BIAS_BYTES = HAS_BIAS ? CONSUMERS * BOX_BYTES : 0;
// Every lane reads the statistics below. Racecheck does not see one lane's release as that of a converged warp.
constexpr bool HAS_STATISTICS = SOFTMAX && BACKWARD;
using FirstRing = Ring<FIRST_STAGES, FIRST_BYTES + BIAS_BYTES, RowRing::END, RowRing::END_PAIR, HAS_STATISTICS>;
using SecondRing = Ring<SECOND_STAGES, SECOND_BYTES, FirstRing::END, FirstRing::END_PAIR>;

// Each consumer's results leave through `STAGING_PANELS` boxes.
constexpr u32 STAGING_START = SecondRing::END;

// For a softmax whose columns are queries. These belong to the stages of `FirstRing`.
struct ColumnStatistics {
    float log_sums[STEP];
    float deltas[STEP];
};
constexpr u32 STATISTICS_START = STAGING_START + CONSUMERS * STAGING_PANELS * BOX_BYTES;
constexpr u32 STATISTICS_BYTES = HAS_STATISTICS ? FIRST_STAGES * sizeof(ColumnStatistics) : 0;
DEVICE ColumnStatistics& statistics_in(FirstRing stage) {
    return ((ColumnStatistics*)(shared_memory() + STATISTICS_START))[stage.stage()];
}

using TaskRing = Ring<4, sizeof(Task), STATISTICS_START + STATISTICS_BYTES, SecondRing::END_PAIR>;
DEVICE Task& task_in(TaskRing stage) { return *(Task*)stage.data(); }

// A phase ends when a task is nearly loaded. Drawing the next one any earlier would unbalance the blocks.
DEVICE Mbarrier next_task_is_due() { return {shared_base() + SHARED_BYTES - 16 * (TaskRing::END_PAIR + 1)}; }
static_assert(TaskRing::END + 16 * (TaskRing::END_PAIR + 1) <= SHARED_BYTES);

// The first of this warp's 16 rows, within its consumer's.
DEVICE u32 warp_row() { return thread_id() % WARPGROUP / WARP * WARP_ROWS; }

// This lane's address for `ldmatrix_x4` or `stmatrix_x4` of the warp's rows, at the 16 elements from `16 * k` on.
DEVICE u32 fragment_address(u32 boxes, u32 k) {
    u32 row = warp_row() + lane_id() % 16;
    u32 chunk = k % 4 * 2 + lane_id() / 16;
    return boxes + k / 4 * BOX_BYTES + row * ROW_BYTES + (chunk ^ row % 8) * 16;
}

// Tells the compiler that all lanes have the same value.
DEVICE i32 uniform(i32 value) { return shuffle((u32)value, 0); }
