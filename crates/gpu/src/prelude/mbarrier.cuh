// Hopper's barriers in shared memory, and the pipeline between producers and consumers that is made of them.
#pragma once
#include "hopper.cuh"

// Eight bytes of shared memory. A phase ends when all have arrived and the bytes that they announced have come.
struct Mbarrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;" ::"r"(address),
                     "r"(arrivals)
                     : "memory");
    }
    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    // At the same barrier of the cluster's block of this rank.
    DEVICE void arrive_remote(u32 rank) const { arrive_at_cluster_address(cluster_address(address, rank)); }
    DEVICE static void arrive_at_cluster_address(u32 address) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
    }
    // Also announces the bytes that TMA loads will bring.
    DEVICE void arrive_expect_tx(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives once this thread's `cp.async` copies so far are done.
    DEVICE void arrive_after_cp_async() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }
    // Waits for the end of a phase of this parity.
    DEVICE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                address),
            "r"(parity)
            : "memory");
    }
};

// Starts to copy a word to shared memory, for data whose strides TMA cannot follow. A thread that has used this calls
// `cp_async_wait_all` before it returns.
DEVICE void cp_async_word(u32 to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One thread's position in a ring of stages, each with a "full" and an "empty" barrier.
//
//     producer: wait_until_empty, start the loads that arrive at full(), advance
//     consumer: wait_until_full, read the stage, release_stage(empty()), advance
struct Pipeline {
    static constexpr u32 BARRIER_BYTES_PER_STAGE = 16;
    u32 stages;
    // The address of the barriers.
    u32 barriers;
    u32 stage = 0;
    u32 parity = 0;

    DEVICE Pipeline(u32 stages, u32 barriers) : stages(stages), barriers(barriers) {}

    // One thread calls this for each stage. The block, or a cluster that multicasts, must then synchronize.
    DEVICE void init_stage(u32 index, u32 producer_arrivals, u32 consumer_arrivals) const {
        Mbarrier{barriers + BARRIER_BYTES_PER_STAGE * index}.init(producer_arrivals);
        Mbarrier{barriers + BARRIER_BYTES_PER_STAGE * index + 8}.init(consumer_arrivals);
    }

    DEVICE Mbarrier full() const { return {barriers + BARRIER_BYTES_PER_STAGE * stage}; }
    DEVICE Mbarrier empty() const { return {barriers + BARRIER_BYTES_PER_STAGE * stage + 8}; }
    DEVICE void wait_until_full() const { full().wait(parity); }
    // In the first round this returns at once.
    DEVICE void wait_until_empty() const { empty().wait(parity ^ 1); }
    DEVICE void advance() {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// A consumer warp arrives once at a stage's `empty` barrier, in each of the cluster's blocks that fill the stage.
template <u32 PRODUCER_BLOCKS> DEVICE void release_stage(Mbarrier empty) {
    if (PRODUCER_BLOCKS > 1 && lane_id() < PRODUCER_BLOCKS) {
        empty.arrive_remote(lane_id());
    }
    if (PRODUCER_BLOCKS == 1 && lane_id() == 0) {
        empty.arrive();
    }
}

// As `release_stage`, for loops in which each instruction counts. The whole warp makes one.
template <u32 PRODUCER_BLOCKS> struct StageReleaser {
    // The shuffles keep the compiler from working these out again in each step.
    u32 lane = shuffle(lane_id(), lane_id());
    u32 first_empty;

    DEVICE StageReleaser(const Pipeline& pipeline) : first_empty(pipeline.barriers + 8) {
        if (PRODUCER_BLOCKS > 1) {
            first_empty = shuffle(cluster_address(first_empty, lane % PRODUCER_BLOCKS), lane);
        }
    }

    DEVICE void release(u32 stage) const {
        u32 empty = first_empty + Pipeline::BARRIER_BYTES_PER_STAGE * stage;
        if (PRODUCER_BLOCKS > 1 && lane < PRODUCER_BLOCKS) {
            Mbarrier::arrive_at_cluster_address(empty);
        }
        if (PRODUCER_BLOCKS == 1 && lane == 0) {
            Mbarrier{empty}.arrive();
        }
    }
};
