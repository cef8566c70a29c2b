// What the lanes of a warp find out by votes: which of them hold the same digit, and the result of a search.
#pragma once
#include "prelude.cuh"

// How many of these lanes are below this one.
DEVICE u32 lanes_below(Lanes lanes) { return popc(lanes & ~(ALL_LANES << lane_id())); }

// The lanes whose `value & mask` is zero if this lane's is, and else the others. The whole warp calls this.
DEVICE Lanes lanes_alike(u32 value, u32 mask) {
#ifdef __CUDA_ARCH__
    // Written in C++, this takes twice the instructions.
    u32 same;
    asm volatile("{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
                 "vote.sync.ballot.b32 %0, set, 0xFFFFFFFF; @!set not.b32 %0, %0; }"
                 : "=r"(same)
                 : "r"(value), "r"(mask));
    return same;
#else
    Lanes votes = warp_ballot(value & mask);
    return value & mask ? votes : ~votes;
#endif
}

// The lanes whose digit of BITS bits equals this lane's. The whole warp calls this.
template <u32 BITS> DEVICE Lanes lanes_with(u32 digit) {
    // ptxas moves a word's bits into predicates at once. If they take all seven, its register allocation can fail.
    constexpr u32 AT_ONCE = 6;
    Lanes same = ALL_LANES;
#pragma unroll
    for (u32 bit = 0; bit < BITS; ++bit) {
        same &= lanes_alike(digit >> (bit - bit % AT_ONCE), 1 << bit % AT_ONCE);
    }
    return same;
}

// As `last_where`, but each lane tests an index, so that there are fewer steps. The whole warp calls this.
template <class Predicate> DEVICE u32 last_where_in_warp(u32 low, u32 high, Predicate holds) {
    while (low < high) {
        u32 step = (high - low) / WARP + 1;
        u32 tested = low + lane_id() * step;
        low += popc(warp_ballot(lane_id() > 0 && tested <= high && holds(tested))) * step;
        high = min(low + step - 1, high);
    }
    return low;
}
