// Fetches one batch's misses from host memory while it writes an earlier batch's back. Either may be absent.
//
// Address translation is the limit before PCIe's bandwidth is: on an H100, rows in a random order take 26 ns each
// whatever their size, and rows in order a third of that if few are in flight. So a small grid passes once over the
// host's memory, a group of lanes per row. Fetches and write-backs keep pace, which uses both directions of PCIe and
// each translation twice.
#pragma once
#include "lines.cuh"

STRUCT(Transfer);

// The misses of one direction, spread evenly over the rounds. A round is one iteration of one warp.
struct Schedule {
    static constexpr u32 FRACTION_BITS = 26;

    const Miss* misses;
    u32 count;
    u64 rows_per_round;  // in fixed point, rounded up

    DEVICE static Schedule over(u32 rounds, const Miss* misses, u32 count) {
        return {misses, count, ((u64)count << FRACTION_BITS) / rounds + 1};
    }

    DEVICE Miss miss(u32 round, u32 group) const {
        u64 i = (round * rows_per_round >> FRACTION_BITS) + group;
        u64 end = min((round + 1) * rows_per_round >> FRACTION_BITS, (u64)count);
        return i < end ? misses[i] : Miss{nullptr, IN_BACKING, 0};
    }
};

KERNEL(cache_transfer, 1) {
    u32 lanes = lanes_per_row(max(p.fetched.spill_row_bytes, p.written.spill_row_bytes));
    u32 rank = thread_id() & (lanes - 1);
    u32 group = lane_id() / lanes;
    u32 groups = WARP / lanes;
    u32 warps = grid_size(THREADS) / WARP;
    u32 fetch_count = p.fetched.counts ? p.fetched.counts->misses : 0;
    u32 write_count = p.written.counts ? p.written.counts->misses : 0;
    u32* claimed = p.fetched.counts ? &p.fetched.counts->fetch_rounds : &p.written.counts->write_back_rounds;
    u32 rounds = max(fetch_count, write_count) / groups + 1;
    Schedule fetches = Schedule::over(rounds, p.fetched.misses, fetch_count);
    Schedule writes = Schedule::over(rounds, p.written.misses, write_count);
    // Warps claim rounds from a counter, so that none drifts away from the others, and two ahead, to hide its latency.
    u32 round = grid_thread(THREADS) / WARP;
    u32 next = round + warps;
    Miss next_fetch = fetches.miss(round, group);
    Miss next_write = writes.miss(round, group);
    while (round < rounds) {
        Miss fetch = next_fetch;
        Miss write = next_write;
        u32 ticket = lane_id() == 0 ? atomic_add(claimed, 1u) : 0;
        next_fetch = fetches.miss(next, group);
        next_write = writes.miss(next, group);
        u32 fetch_bytes = fetch.slot == IN_BACKING || fetch.bytes & FORWARDED ? 0 : fetch.bytes;
        u32 write_bytes = write.slot == IN_BACKING ? 0 : write.bytes & ~FORWARDED;
        u8* to = p.fetched.row(p.lines, fetch.slot, nullptr);
        u8* from = p.written.row(p.lines, write.slot, nullptr);
        u32 vector = min(vector_bytes(fetch.backing, to, fetch_bytes), vector_bytes(from, write.backing, write_bytes));
        for (u32 offset = rank * vector; offset < max(fetch_bytes, write_bytes); offset += lanes * vector) {
            Vec128 arriving = {};
            if (offset < fetch_bytes) {
                arriving = load_vec128(in_global(fetch.backing) + offset, vector);
            }
            if (offset < write_bytes) {
                store_vec128(in_global(write.backing) + offset, vector, load_vec128(from + offset, vector));
            }
            if (offset < fetch_bytes) {
                store_vec128(to + offset, vector, arriving);
            }
        }
        if (write.slot < SPILLED && rank == 0) {
            p.lines.dirty[write.slot] = 0;
        }
        round = next;
        next = 2 * warps + shuffle(ticket, 0);
    }
}
