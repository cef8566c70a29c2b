// Reverses each block's values through shared memory. MISTAKE plants one bug.
#include "vectors.cuh"

constexpr u32 THREADS = 128;
enum {
    NONE,
    WRITE_PAST_END,
    READ_PAST_END,
    WRITE_BEFORE_START,
    NO_BARRIER,
    SHARED_PAST_END,
    MISALIGNED,
    UNWRITTEN,
    DIVERGENT_BARRIER
};

struct Reverse {
    const float* from;
    float* to;
    u32 count;
};

UNTYPED_KERNEL(reverse, THREADS, 1, Reverse) {
    SHARED float values[THREADS];
    u32 i = thread_id();
    if (i < p.count + (MISTAKE == READ_PAST_END)) {
        values[i] = p.from[i];
    }
    if (MISTAKE == SHARED_PAST_END) {
        values[i + 1] = 0;
    }
    if (MISTAKE == MISALIGNED && i == 0) {
        values[0] = load_floats<4>(p.from + 1, F32, true, 4)[0];
    }
    if (MISTAKE == DIVERGENT_BARRIER && i == 77) {
        return;
    }
    if (MISTAKE != NO_BARRIER) {
        sync_block();
    }
    if (i < p.count - (MISTAKE == UNWRITTEN)) {
        p.to[i] = values[p.count - 1 - i];
    }
    if (MISTAKE == WRITE_PAST_END && i == p.count) {
        p.to[i] = 1;
    }
    if (MISTAKE == WRITE_BEFORE_START && i == 0) {
        p.to[-1] = 1;
    }
}
