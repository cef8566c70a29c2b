// Bad indices and offsets on the GPU.
//
// Putting offsets in order is a running maximum, which no thread can work out alone. So the first kernel on a batch
// only clamps, and raises a flag in the batch's guard if it has seen anything wrong; the next one looks at the flags
// and repairs, counts and reports only if they are up. A flag is up when it holds RAISED, so the guard needs no
// clearing beforehand: a flag that is up by chance costs time and changes no result.
#pragma once
#include "batch.cuh"
#include "faults.cuh"
#include "scan.cuh"

constexpr u64 RAISED = 0xB7E151628AED2A6Bull;

struct Findings {
    bool faulty = false;
    bool disordered = false;

    // The bag's offset, held between those that the caller has read before and after it.
    DEVICE u32 offset(const Batch& batch, u32 bag, u32 low, u32 high) {
        i64 given = batch.given_offset(bag);
        if (given >= low && given <= high && bag < batch.bags) {
            return (u32)given;
        }
        u32 in_range = batch.in_range(bag, given);
        u32 held = clamp(in_range, low, high);
        faulty |= held != given;
        disordered |= held != in_range;
        return held;
    }

    DEVICE void raise(const Batch& batch) const {
        if (faulty) {
            batch.guard->faulty = RAISED;
        }
        if (disordered) {
            batch.guard->disordered = RAISED;
        }
    }
};

// One thread of the first kernel calls this.
DEVICE void open_guard(const Batch& batch) { batch.guard->arrived = 0; }

// Looks at every offset, for a first kernel that would not otherwise.
template <u32 THREADS> DEVICE void inspect(const Batch& batch) {
    Findings findings;
    for (u64 bag = grid_thread(THREADS); bag <= batch.bags; bag += grid_size(THREADS)) {
        findings.offset(batch, (u32)bag, bag ? batch.offset((u32)bag - 1) : 0, batch.lookups);
    }
    findings.raise(batch);
}

// Reads the flags, and leaves them for a later kernel.
DEVICE Findings see_findings(const Batch& batch) {
    bool disordered = batch.guard->disordered == RAISED;
    return {batch.guard->faulty == RAISED || disordered, disordered};
}

// Addresses fit only the features that offsets in order give. A lookup's launcher then has the offsets inspected first,
// and a batch out of order is left to the kernel after the lookup.
template <u32 ADDRESSING> DEVICE bool must_wait(const Batch& batch, const Rows& rows) {
    return chosen(ADDRESSING, rows.addresses != nullptr) && see_findings(batch).disordered;
}

// Reads the flags in the last kernel. The whole grid calls this, and its last block lowers them for a graph's replay.
DEVICE Findings take_findings(const Batch& batch) {
    Guard* guard = batch.guard;
    Findings findings = see_findings(batch);
    if (findings.faulty) {
        sync_block();
        if (thread_id() == 0 && atomic_add(&guard->arrived, 1) == block_count() - 1) {
            guard->faulty = guard->disordered = 0;
        }
    }
    return findings;
}

// The batch with its offsets in order. If they are not, every block writes the same repaired list and reads its own.
template <u32 THREADS> DEVICE Batch in_order(const Batch& batch, Findings findings, u32 (&of_warp)[THREADS / WARP]) {
    Batch ordered = batch;
    if (!findings.disordered) {
        return ordered;
    }
    u32* repaired = batch.repaired;
    u32 lowest = 0;
    for (u32 first = 0; first <= batch.bags; first += THREADS) {
        u32 bag = first + thread_id();
        u32 own = bag <= batch.bags ? batch.offset(bag) : 0;
        Scanned<u32> largest = scan_block<THREADS>(own, of_warp, [](u32 a, u32 b) { return max(a, b); });
        if (bag <= batch.bags) {
            repaired[bag] = max(lowest, max(largest.before, own));
        }
        lowest = max(lowest, largest.all);
    }
    sync_block();
    ordered.offsets = repaired;
    ordered.wide_offsets = false;
    return ordered;
}

// Where repairs are counted and reported. `repairs.rs` words the reports.
struct Audit {
    u64* count;  // may be null
    FaultSink sink;
    u32 report;

    DEVICE void note(i64 feature, u32 position, i64 value, i64 limit) const {
        if (count) {
            atomic_add(count, 1ull);
        }
        if (report) {
            sink.report(feature, position, value, limit);
        }
    }

    template <u32 THREADS> DEVICE void note_offsets(const Batch& given, const Batch& ordered) const {
        for (u64 bag = grid_thread(THREADS); bag <= given.bags; bag += grid_size(THREADS)) {
            i64 value = given.given_offset((u32)bag);
            i64 repaired = ordered.offset((u32)bag);
            if (value != repaired) {
                note(-1, (u32)bag, value, repaired);
            }
        }
    }

    // Notes every repair, and calls `on_bad_index` for those of indices.
    template <u32 THREADS, class Visit>
    DEVICE void run(const Batch& given, const Batch& ordered, Visit on_bad_index) const {
        note_offsets<THREADS>(given, ordered);
        for_each_lookup<THREADS, 4, false>(ordered, [&](const Lookup& lookup) {
            if (!lookup.bad) {
                return;
            }
            note(lookup.feature, lookup.position, lookup.index, ordered.features[lookup.feature].table.rows);
            on_bad_index(lookup);
        });
    }

    // A lookup's kernel starts with this.
    template <u32 THREADS> DEVICE Findings open(const Batch& batch) const {
        Findings findings;
        if (grid_thread(THREADS) > 0) {
            return findings;
        }
        open_guard(batch);
        if (count) {
            *count = 0;
        }
        findings.offset(batch, 0, 0, batch.lookups);
        return findings;
    }

    // The kernel after it is this. If the lookup met anything bad, it counts and reports the repairs, and if offsets
    // were out of order it has `look_up` do the lookup again with repaired ones.
    template <u32 THREADS, class LookUp>
    DEVICE void close(const Batch& batch, u32 (&of_warp)[THREADS / WARP], LookUp look_up) const {
        Findings findings = take_findings(batch);
        Findings unused;
        if (!findings.faulty) {
            return;
        }
        Batch ordered = in_order<THREADS>(batch, findings, of_warp);
        if (findings.disordered) {
            look_up(ordered, unused);
        }
        if (count || report) {
            run<THREADS>(batch, ordered, [](const Lookup&) {});
        }
    }
};
