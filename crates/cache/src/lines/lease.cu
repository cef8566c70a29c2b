// What is done with a lease once its rows are on the GPU. A thread takes a lookup, a distinct row or a line. Searches in
// the sorted keys are limited by latency, and copies to the host by its link.
#include "bounds.cuh"
#include "lines.cuh"

struct BatchKeys {
    Batch batch;
    Keys keys;
};

KERNEL(cache_keys, THREADS, 1, BatchKeys) {
    SHARED u32 of_warp[THREADS / WARP];
    Batch batch = in_order<THREADS>(p.batch, take_findings(p.batch), of_warp);
    for_each_lookup<THREADS, 4, false>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) return;
        u64 key = lookup.row < 0 ? p.keys.no_row : batch.features[lookup.feature].table.first_row + lookup.row;
        store_key(p.keys.data, p.keys.kind, lookup.position, key);
    });
}

struct Held {
    Homes homes;
    Lines lines;
    Lease lease;
};

struct Addresses {
    Held held;
    Keys wanted;
    u64* addresses;
    u64* refused;  // stops the update that the addresses are for; may be null
    FaultSink sink;
};

KERNEL(cache_addresses, THREADS, 1, Addresses) {
    const Lease& lease = p.held.lease;
    for (u64 at = grid_thread(THREADS); at < p.wanted.count; at += grid_size(THREADS)) {
        u64 key = p.wanted[at];
        Home home = p.held.homes.of(key);
        u32 place = AT_HOME;
        if (home.location != ON_DEVICE) {
            u32 found = lease.keys.find(key);
            if (found < lease.keys.count) place = lease.places[found];
            else p.sink.report(home.table, key - p.held.homes.tables[home.table].first_key, 0, 0);
            if (found == lease.keys.count && p.refused) *p.refused = 1;
        }
        p.addresses[at] = (u64)lease.row(p.held.lines, place, home.row);
    }
}

// After an update: its lines are dirty, and so are those that a later lease has given to its other rows.
KERNEL(cache_commit, THREADS, 1, Held) {
    in_whole_warps(p.lease.keys.count, [&](u64 at) {
        u32 place = at < p.lease.keys.count ? p.lease.places[at] : NOWHERE;
        Home home = place >= SPILLED && place != NOWHERE ? p.homes.of(p.lease.keys[at]) : Home{};
        u32 line = place < SPILLED ? place : home.location == CACHED ? p.lines.find(p.lease.keys[at]) : NOWHERE;
        if (line != NOWHERE) p.lines.dirty[line] = 1;
        bool moves = line != NOWHERE && line != place;
        copy_rows(moves ? p.lease.row(p.lines, place, home.row) : nullptr, p.lines.row(line), moves ? home.bytes : 0, p.lease.spill_bytes);
    });
}

struct Refresh {
    Held updated;
    Lease other;
};

// After an update: another lease's own copies of the same rows follow.
KERNEL(cache_refresh, THREADS, 1, Refresh) {
    const Held& held = p.updated;
    in_whole_warps(p.other.keys.count, [&](u64 at) {
        u32 place = at < p.other.keys.count ? p.other.places[at] : NOWHERE;
        Home home = place >= SPILLED && place != NOWHERE ? held.homes.of(p.other.keys[at]) : Home{};
        u32 found = home.location != ON_DEVICE ? held.lease.keys.find(p.other.keys[at]) : held.lease.keys.count;
        bool shared = found < held.lease.keys.count;
        const u8* from = shared ? held.lease.row(held.lines, held.lease.places[found], home.row) : nullptr;
        copy_rows(from, shared ? p.other.row(held.lines, place, home.row) : nullptr, shared ? home.bytes : 0, p.other.spill_bytes);
    });
}

KERNEL(cache_release, THREADS, 1, Held) {
    for (u64 at = grid_thread(THREADS); at < p.lease.keys.count; at += grid_size(THREADS)) {
        u32 place = p.lease.places[at];
        if (place < SPILLED && p.lines.pins[place]) --p.lines.pins[place];
    }
}

struct Flush {
    Homes homes;
    Lines lines;
};

KERNEL(cache_flush, THREADS, 1, Flush) {
    u64 count = (u64)p.lines.sets * p.lines.ways;
    in_whole_warps(count, [&](u64 line) {
        Home home = line < count && p.lines.is_dirty(line) ? p.homes.of(p.lines.tags[line]) : Home{};
        if (home.bytes && p.lines.dirty) p.lines.dirty[line] = 0;
        copy_rows(p.lines.row(line), home.row, home.location == CACHED ? home.bytes : 0, p.lines.line_bytes);
    });
}

struct Tags {
    i64* tags;
    u64 count;
};

KERNEL(cache_clear, THREADS, 1, Tags) {
    for (u64 line = grid_thread(THREADS); line < p.count; line += grid_size(THREADS)) p.tags[line] = -1;
}
