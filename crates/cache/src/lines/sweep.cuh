// Reads one lease's misses from host memory while it writes an earlier lease's back. Either may be missing.
//
// Translating addresses is the limit before the link is: on an H100, rows in a random order take 26 ns each whatever
// their size, and rows in order a third of that if few are in flight. So a small grid passes once over the host's
// memory, a group of lanes per row, and both directions keep pace, which uses both halves of the link and each
// translation twice.
#pragma once
#include "lines.cuh"

struct Sweep {
    Lines lines;
    Lease read;
    Lease written;
};

// One direction's share of each round, which is a turn of one warp.
struct Side {
    const Miss* misses;
    u32 count;
    u64 step;  // In units of 2^-26 rows, rounded up.

    DEVICE Miss of(u32 round, u32 group) const {
        u64 at = (round * step >> 26) + group;
        return at < min((round + 1) * step >> 26, (u64)count) ? misses[at] : Miss{nullptr, AT_HOME, 0};
    }
};

UNTYPED_KERNEL(cache_sweep, THREADS, 1, Sweep) {
    u32 lanes = lanes_for(max(p.read.spill_bytes, p.written.spill_bytes));
    u32 rank = thread_id() & (lanes - 1);
    u32 group = lane_id() / lanes;
    u32 groups = WARP / lanes;
    u32 warps = grid_size(THREADS) / WARP;
    u32 reads = p.read.counts ? p.read.counts->misses : 0;
    u32 writes = p.written.counts ? p.written.counts->misses : 0;
    u32* taken = p.read.counts ? &p.read.counts->read : &p.written.counts->written;
    u32 rounds = max(reads, writes) / groups + 1;
    Side in = {p.read.misses, reads, ((u64)reads << 26) / rounds + 1};
    Side out = {p.written.misses, writes, ((u64)writes << 26) / rounds + 1};
    // Rounds are dealt as they are asked for, so that no warp drifts away, and two ahead, to hide the asking.
    u32 round = grid_thread(THREADS) / WARP;
    u32 next = round + warps;
    Miss next_read = in.of(round, group);
    Miss next_write = out.of(round, group);
    while (round < rounds) {
        Miss read = next_read;
        Miss write = next_write;
        u32 ticket = lane_id() == 0 ? atomic_add(taken, 1u) : 0;
        next_read = in.of(next, group);
        next_write = out.of(next, group);
        u32 read_bytes = read.place == AT_HOME || read.bytes & NEARBY ? 0 : read.bytes;
        u32 write_bytes = write.place == AT_HOME ? 0 : write.bytes & ~NEARBY;
        u8* to = p.read.row(p.lines, read.place, nullptr);
        u8* from = p.written.row(p.lines, write.place, nullptr);
        u32 unit = min(unit_of(read.home, to, read_bytes), unit_of(from, write.home, write_bytes));
        for (u32 at = rank * unit; at < max(read_bytes, write_bytes); at += lanes * unit) {
            Unit arriving = {};
            if (at < read_bytes) {
                arriving = load_unit(in_global(read.home) + at, unit);
            }
            if (at < write_bytes) {
                store_unit(in_global(write.home) + at, unit, load_unit(from + at, unit));
            }
            if (at < read_bytes) {
                store_unit(to + at, unit, arriving);
            }
        }
        if (write.place < SPILLED && rank == 0) {
            p.lines.dirty[write.place] = 0;
        }
        round = next;
        next = 2 * warps + shuffle(ticket, 0);
    }
}
