// What is done with a batch's rows once they are on the GPU. In grid-stride loops, a thread takes a lookup, a distinct
// row or a line. Binary searches in the sorted keys are limited by memory latency, and copies to the host by PCIe.
#include "tbe-common/bounds.cuh"
#include "lines.cuh"

STRUCT(BatchKeys);

// The key of each lookup.
KERNEL(cache_keys, 1) {
    SHARED u32 warp_totals[THREADS / WARP];
    BatchParams batch = repair_offsets<THREADS>(p.batch, take_flags(p.batch), warp_totals);
    for_each_lookup<THREADS, KEYS_PER_THREAD, false>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        u64 key = lookup.row < 0 ? p.keys.invalid : batch.features[lookup.feature].table.first_row + lookup.row;
        p.keys.store(lookup.position, key);
    });
}

STRUCT(CachedBatch);

STRUCT(Addresses);

// The address of each wanted row. The pinned rows may be another batch's, or be stale. A row that they cannot give is
// used where it is: in a line, among the rows whose write-back is pending, or in its table. The host lets nothing else
// change the cache while such an address is in use.
KERNEL(cache_addresses, 1) {
    const PinnedRows& pinned = p.batch.pinned;
    const Lines& lines = p.batch.cache.lines;
    bool is_current = p.holds_pins || pinned.counts->epoch == *lines.epoch;
    if (!is_current && p.slots && grid_thread(THREADS) == 0) {
        pinned.counts->write_back_rounds = 0;
        pinned.counts->misses = 0;
    }
    for (u64 i = grid_thread(THREADS); i < p.wanted.count; i += grid_size(THREADS)) {
        u64 key = p.wanted[i];
        BackingRow backing = p.batch.cache.backing.row(key);
        u32 slot = IN_BACKING;
        u8* unpinned = backing.data;
        if (backing.location != Location::Device) {
            u32 found = is_current ? pinned.keys.find(key) : pinned.keys.count;
            if (found < pinned.keys.count) {
                slot = pinned.slots[found];
            } else if (u32 line = backing.location == Location::Cached ? lines.find(key) : NO_SLOT; line != NO_SLOT) {
                slot = line;
            } else if (u32 pending = p.pending.keys.find(key); pending < p.pending.keys.count) {
                unpinned = p.pending.row(lines, p.pending.slots[pending], backing.data);
            }
        }
        p.addresses[i] = (u64)pinned.row(lines, slot, unpinned);
        if (p.slots) {
            p.slots[i] = p.wanted.is_first(i) ? slot : NO_SLOT;
        }
    }
}

// After an update, whose keys and slots replace those of the pinned rows: marks its lines dirty. Where a later batch
// has given a line to one of its other rows, that line gets the new values and is dirty too.
KERNEL(cache_commit, 1) {
    const PinnedRows& pinned = p.pinned;
    const Lines& lines = p.cache.lines;
    if (grid_thread(THREADS) == 0) {
        ++*lines.epoch;
    }
    in_whole_warps(pinned.keys.count, [&](u64 i) {
        u32 slot = i < pinned.keys.count ? pinned.slots[i] : NO_SLOT;
        BackingRow backing = slot >= SPILLED && slot != NO_SLOT ? p.cache.backing.row(pinned.keys[i]) : BackingRow{};
        u32 line = slot;
        if (slot >= SPILLED) {
            line = backing.location == Location::Cached ? lines.find(pinned.keys[i]) : NO_SLOT;
        }
        if (line != NO_SLOT) {
            lines.dirty[line] = 1;
        }
        bool moves = line != NO_SLOT && line != slot;
        const u8* from = moves ? pinned.row(lines, slot, backing.data) : nullptr;
        copy_rows(from, lines.row(line), moves ? backing.bytes : 0, pinned.spill_row_bytes);
    });
}

STRUCT(Refresh);

// After an update: copies its rows over another batch's private copies of them.
KERNEL(cache_refresh, 1) {
    const Cache& cache = p.updated.cache;
    const PinnedRows& updated = p.updated.pinned;
    in_whole_warps(p.other.keys.count, [&](u64 i) {
        u32 slot = i < p.other.keys.count ? p.other.slots[i] : NO_SLOT;
        BackingRow backing = slot >= SPILLED && slot != NO_SLOT ? cache.backing.row(p.other.keys[i]) : BackingRow{};
        u32 found = backing.location != Location::Device ? updated.keys.find(p.other.keys[i]) : updated.keys.count;
        bool in_both = found < updated.keys.count;
        const u8* from = in_both ? updated.row(cache.lines, updated.slots[found], backing.data) : nullptr;
        u8* to = in_both ? p.other.row(cache.lines, slot, backing.data) : nullptr;
        copy_rows(from, to, in_both ? backing.bytes : 0, p.other.spill_row_bytes);
    });
}

KERNEL(cache_unpin, 1) {
    u32* pins = p.cache.lines.pins;
    for (u64 i = grid_thread(THREADS); i < p.pinned.keys.count; i += grid_size(THREADS)) {
        u32 slot = p.pinned.slots[i];
        if (slot < SPILLED && pins[slot]) {
            --pins[slot];
        }
    }
}

KERNEL(cache_flush, 1) { flush_lines(p); }

// Invalidates all lines.
KERNEL(cache_clear, 1) {
    if (grid_thread(THREADS) == 0) {
        ++*p.epoch;
    }
    for (u64 line = grid_thread(THREADS); line < (u64)p.sets * p.ways; line += grid_size(THREADS)) {
        p.tags[line] = -1;
        p.dirty[line] = 0;
    }
}
