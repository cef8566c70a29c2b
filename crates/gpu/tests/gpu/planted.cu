// Reverses each block's values through shared memory. MISTAKE plants one bug.
#include "vectors.cuh"

STRUCT(Reverse);

KERNEL(reverse, 1) {
    SHARED float values[THREADS];
    u32 i = thread_id();
    if (i < p.count + (MISTAKE == Mistake::ReadPastEnd)) {
        values[i] = p.from[i];
    }
    if (MISTAKE == Mistake::SharedPastEnd) {
        values[i + 1] = 0;
    }
    if (MISTAKE == Mistake::Misaligned && i == 0) {
        values[0] = load_floats<4>(p.from + 1, F32, true, 4)[0];
    }
    if (MISTAKE == Mistake::DivergentBarrier && i == 77) {
        return;
    }
    if (MISTAKE != Mistake::NoBarrier) {
        sync_block();
    }
    if (i < p.count - (MISTAKE == Mistake::Unwritten)) {
        p.to[i] = values[p.count - 1 - i];
    }
    if (MISTAKE == Mistake::WritePastEnd && i == p.count) {
        p.to[i] = 1;
    }
    if (MISTAKE == Mistake::WriteBeforeStart && i == 0) {
        p.to[-1] = 1;
    }
}
