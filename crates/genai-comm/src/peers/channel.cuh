// A channel joins the blocks of the same index on all ranks: double-buffered slots, and a barrier with a timeout.
//
// Each rank has one buffer, which all can write. After its `Signals`, it holds `[channel][step % 2][sender]` slots. In
// a step, a block writes its slot in every rank's buffer, passes the barrier, and reads its own buffer. So data crosses
// a link only by stores, which do not wait for it.
//
// Whoever has arrived at a step's barrier has read the step before, so a slot is free again two steps later without a
// second barrier. The step counter lives in the buffer, where a graph's replay advances it.
#pragma once
#include "faults.cuh"

struct Signals {
    // The sender's latest step in the upper half of the word, and the signature of its call in the lower.
    u64 arrivals[CHANNELS][2][MAX_RANKS];
    u64 steps[CHANNELS];
    // Zero while the group is healthy. Else a byte each for the reason, the rank at fault and the rank that saw it.
    u64 failure;
};
static_assert(sizeof(Signals) <= SIGNAL_BYTES, "the slots follow the signals");

struct Peers {
    FIELDS(Peers);

    DEVICE Signals* signals(u32 owner) const { return (Signals*)in_global(buffers[owner]); }
};

// The whole block makes every call.
struct Channel {
    const Peers& peers;
    // In shared memory.
    u64* failure;
    u32 step;
    bool is_healthy;

    DEVICE static Channel open(const Peers& peers, u64* failure) {
        Signals* own = peers.signals(peers.rank);
        if (thread_id() == 0) {
            *failure = load_acquire(&own->failure);
        }
        u32 step = (u32)own->steps[block_id()];
        sync_block();
        return {peers, failure, step, *failure == 0};
    }

    // Where this step's data for `receiver` goes.
    DEVICE u8* outbox(u32 receiver) const { return slot(receiver, step + 1, peers.rank); }
    // Where the data from `sender` is, after `barrier`.
    DEVICE const u8* inbox(u32 sender) const { return slot(peers.rank, step, sender); }

    // Ends the step: signals this rank's arrival to all ranks, and waits for theirs.
    DEVICE void barrier() {
        if (!is_healthy) {
            return;
        }
        ++step;
        u32 other = thread_id();
        u64 word = (u64)step << 32 | peers.signature;
        sync_block();
        if (other < peers.ranks) {
            store_release(arrival(other, peers.rank), word);
        }
        // No thread may start to wait while another still has to signal its arrival.
        sync_block();
        u64 failed = other < peers.ranks ? wait_for(other, word) : 0;
        if (failed) {
            atomic_compare_exchange(failure, (u64)0, failed);
        }
        sync_block();
        is_healthy = *failure == 0;
    }

    DEVICE void close() const {
        if (thread_id() != 0) {
            return;
        }
        peers.signals(peers.rank)->steps[block_id()] = step;
        if (!is_healthy) {
            peers.faults.report(*failure & 255, *failure >> 8 & 255, *failure >> 16, peers.timeout_nanoseconds);
        }
    }

    DEVICE u8* slot(u32 owner, u32 of_step, u32 sender) const {
        u32 index = (block_id() * 2 + of_step % 2) * peers.ranks + sender;
        return in_global(peers.buffers[owner]) + SIGNAL_BYTES + mul_wide(index, peers.slot_bytes);
    }

    DEVICE u64* arrival(u32 owner, u32 sender) const {
        return &peers.signals(owner)->arrivals[block_id()][step % 2][sender];
    }

    // Zero, or the group's failure.
    DEVICE u64 wait_for(u32 sender, u64 word) const {
        u64 start = waiting_nanoseconds();
        while (true) {
            // The clock is read first, so that the time which this block spends preempted counts against nobody.
            bool timed_out = (i64)(waiting_nanoseconds() - start) > (i64)peers.timeout_nanoseconds;
            u64 seen = load_acquire(arrival(peers.rank, sender));
            if (seen == word) {
                return 0;
            }
            if (u64 known = load_acquire(&peers.signals(peers.rank)->failure)) {
                return known;
            }
            if (seen >> 32 == word >> 32) {
                return fail(FailureReason::MismatchedCall, sender);
            }
            if (timed_out) {
                return fail(FailureReason::TimedOut, sender);
            }
        }
    }

    // Tells every rank, so that none waits for its own timeout, in this call or a later one.
    DEVICE u64 fail(u64 reason, u32 culprit) const {
        u64 failed = reason | culprit << 8 | peers.rank << 16;
        for (u32 owner = 0; owner < peers.ranks; ++owner) {
            store_release(&peers.signals(owner)->failure, failed);
        }
        return failed;
    }
};
