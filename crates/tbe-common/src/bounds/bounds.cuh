// Bad indices and offsets on the GPU.
//
// Repairing offsets is a prefix maximum, which no thread can work out alone. So the first kernel on a batch only
// clamps, and raises a flag in the batch's flag buffer if it has seen anything wrong; the next one looks at the flags
// and repairs, counts and reports only if they are up. A flag is up when it holds RAISED, so the buffer needs no
// clearing beforehand: a flag that is up by chance costs time and changes no result.
#pragma once
#include "batch.cuh"
#include "faults.cuh"
#include "scan.cuh"

constexpr u64 RAISED = 0xB7E151628AED2A6Bull;

// What one thread has seen, or has read from the flag buffer.
struct BoundsFlags {
    bool out_of_bounds = false;  // an index or an offset needs a repair
    bool unsorted = false;       // an offset is below an earlier one

    // The bag's offset, clamped between those that the caller has read before and after it.
    DEVICE u32 checked_offset(const BatchParams& batch, u32 bag, u32 low, u32 high) {
        i64 given = batch.given_offset(bag);
        if (given >= low && given <= high && bag < batch.bags) {
            return (u32)given;
        }
        u32 in_range = batch.clamp_offset(bag, given);
        u32 clamped = clamp(in_range, low, high);
        out_of_bounds |= clamped != given;
        unsorted |= clamped != in_range;
        return clamped;
    }

    DEVICE void publish(const BatchParams& batch) const {
        if (out_of_bounds) {
            batch.flag_buffer->out_of_bounds = RAISED;
        }
        if (unsorted) {
            batch.flag_buffer->unsorted = RAISED;
        }
    }
};

// One thread of the first kernel calls this.
DEVICE void init_flag_buffer(const BatchParams& batch) { batch.flag_buffer->arrived_blocks = 0; }

// Looks at every offset, for a first kernel that would not otherwise.
template <u32 THREADS> DEVICE void check_offsets(const BatchParams& batch) {
    BoundsFlags flags;
    for (u64 bag = grid_thread(THREADS); bag <= batch.bags; bag += grid_size(THREADS)) {
        flags.checked_offset(batch, (u32)bag, bag ? batch.offset((u32)bag - 1) : 0, batch.lookups);
    }
    flags.publish(batch);
}

// Reads the flags, and leaves them for a later kernel.
DEVICE BoundsFlags peek_flags(const BatchParams& batch) {
    bool unsorted = batch.flag_buffer->unsorted == RAISED;
    return {batch.flag_buffer->out_of_bounds == RAISED || unsorted, unsorted};
}

// Row addresses fit only the features that sorted offsets give. So with addresses a lookup's launcher has the offsets
// checked first, and leaves an unsorted batch to the kernel after the lookup.
template <u32 ADDRESSING> DEVICE bool is_left_to_recheck(const BatchParams& batch, const Resolver& rows) {
    return chosen(ADDRESSING, rows.addresses != nullptr) && peek_flags(batch).unsorted;
}

// For a graph's replay, once every thread has read them.
DEVICE void lower_flags(const BatchParams& batch) {
    batch.flag_buffer->unsorted = 0;
    batch.flag_buffer->out_of_bounds = 0;
}

// One thread of each block of the last kernel calls this if the flags are up, once its block has read them.
DEVICE bool lower_flags_if_last(const BatchParams& batch) {
    if (atomic_add(&batch.flag_buffer->arrived_blocks, 1) != block_count() - 1) {
        return false;
    }
    lower_flags(batch);
    return true;
}

// Reads the flags in the last kernel. The whole grid calls this.
DEVICE BoundsFlags take_flags(const BatchParams& batch) {
    BoundsFlags flags = peek_flags(batch);
    if (flags.out_of_bounds) {
        sync_block();
        if (thread_id() == 0) {
            lower_flags_if_last(batch);
        }
    }
    return flags;
}

// The batch with sorted offsets. If they are not, every block writes the same repaired list and reads its own.
template <u32 THREADS>
DEVICE BatchParams repair_offsets(const BatchParams& batch, BoundsFlags flags, u32 (&scan_storage)[THREADS / WARP]) {
    BatchParams repaired = batch;
    if (!flags.unsorted) {
        return repaired;
    }
    u32* offsets = batch.repaired_offsets;
    u32 carry = 0;
    for (u32 first = 0; first <= batch.bags; first += THREADS) {
        u32 bag = first + thread_id();
        u32 own = bag <= batch.bags ? batch.offset(bag) : 0;
        BlockScan<u32> largest = scan_block<THREADS>(own, scan_storage, [](u32 a, u32 b) { return max(a, b); });
        if (bag <= batch.bags) {
            offsets[bag] = max(carry, max(largest.exclusive, own));
        }
        carry = max(carry, largest.total);
    }
    sync_block();
    repaired.offsets = offsets;
    repaired.wide_offsets = false;
    return repaired;
}

struct BoundsReport {
    FIELDS(BoundsReport);

    // `describe_fault` in `errors.rs` explains the arguments.
    DEVICE void record(i64 feature, u32 position, i64 value, i64 limit) const {
        if (count) {
            atomic_add(count, 1ull);
        }
        if (uses_sink) {
            sink.report(feature, position, value, limit);
        }
    }

    template <u32 THREADS> DEVICE void record_offsets(const BatchParams& given, const BatchParams& repaired) const {
        for (u64 bag = grid_thread(THREADS); bag <= given.bags; bag += grid_size(THREADS)) {
            i64 value = given.given_offset((u32)bag);
            i64 offset = repaired.offset((u32)bag);
            if (value != offset) {
                record(-1, (u32)bag, value, offset);
            }
        }
    }

    // Records every bad offset and index, and calls `on_bad_index` for the latter.
    template <u32 THREADS, class Visit>
    DEVICE void record_all(const BatchParams& given, const BatchParams& repaired, Visit on_bad_index) const {
        record_offsets<THREADS>(given, repaired);
        for_each_lookup<THREADS, CHECKED_PER_THREAD, false>(repaired, [&](const Lookup& lookup) {
            if (!lookup.out_of_bounds) {
                return;
            }
            record(lookup.feature, lookup.position, lookup.index, repaired.features[lookup.feature].table.rows);
            on_bad_index(lookup);
        });
    }

    // A lookup's kernel starts with this.
    template <u32 THREADS> DEVICE BoundsFlags begin(const BatchParams& batch) const {
        BoundsFlags flags;
        if (grid_thread(THREADS) > 0) {
            return flags;
        }
        init_flag_buffer(batch);
        if (count) {
            *count = 0;
        }
        flags.checked_offset(batch, 0, 0, batch.lookups);
        return flags;
    }

    // The kernel after it is this. If the lookup met anything bad, it counts and reports that, and if the offsets were
    // unsorted it has `look_up` do the lookup again with repaired ones.
    template <u32 THREADS, class LookUp>
    DEVICE void recheck(const BatchParams& batch, u32 (&scan_storage)[THREADS / WARP], LookUp look_up) const {
        BoundsFlags flags = take_flags(batch);
        BoundsFlags unused;
        if (!flags.out_of_bounds) {
            return;
        }
        BatchParams repaired = repair_offsets<THREADS>(batch, flags, scan_storage);
        if (flags.unsorted) {
            look_up(repaired, unused);
        }
        if (count || uses_sink) {
            record_all<THREADS>(batch, repaired, [](const Lookup&) {});
        }
    }
};
