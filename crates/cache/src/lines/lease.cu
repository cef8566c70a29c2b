// What is done with a lease once its rows are on the GPU. A thread takes a lookup, a distinct row or a line. Searches
// in the sorted keys are limited by latency, and copies to the host by its link.
#include "tbe-common/bounds.cuh"
#include "lines.cuh"

struct BatchKeys {
    BatchParams batch;
    Keys keys;
};

UNTYPED_KERNEL(cache_keys, THREADS, 1, BatchKeys) {
    SHARED u32 of_warp[THREADS / WARP];
    BatchParams batch = repair_offsets<THREADS>(p.batch, take_flags(p.batch), of_warp);
    for_each_lookup<THREADS, 4, false>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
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
    Lease unwritten;  // may have no keys
    Keys wanted;
    u64* addresses;
    u32* places;  // for an update, whose keys are sorted and which no lease is unwritten before; else null
    u32 pinned;
};

// The lease may be another batch's, or be out of date. A row that it cannot give is used where it is: in a line, in the
// last update's lease, or at home. The host lets nothing else change the cache while such an address is in use.
UNTYPED_KERNEL(cache_addresses, THREADS, 1, Addresses) {
    const Lease& lease = p.held.lease;
    const Lines& lines = p.held.lines;
    bool is_current = p.pinned || lease.counts->epoch == *lines.epoch;
    if (!is_current && p.places && grid_thread(THREADS) == 0) {
        lease.counts->misses = lease.counts->written = 0;
    }
    for (u64 at = grid_thread(THREADS); at < p.wanted.count; at += grid_size(THREADS)) {
        u64 key = p.wanted[at];
        Home home = p.held.homes.of(key);
        u32 place = AT_HOME;
        u8* row = home.row;
        if (home.location != ON_DEVICE) {
            u32 found = is_current ? lease.keys.find(key) : lease.keys.count;
            if (found < lease.keys.count) {
                place = lease.places[found];
            } else if (u32 line = home.location == CACHED ? lines.find(key) : NOWHERE; line != NOWHERE) {
                place = line;
            } else if (u32 last = p.unwritten.keys.find(key); last < p.unwritten.keys.count) {
                row = p.unwritten.row(lines, p.unwritten.places[last], home.row);
            }
        }
        p.addresses[at] = (u64)lease.row(lines, place, row);
        if (p.places) {
            p.places[at] = p.wanted.leads(at) ? place : NOWHERE;
        }
    }
}

// After an update, whose keys and places stand in for the lease's: its lines are dirty, and so are those that a later
// lease has given to its other rows.
UNTYPED_KERNEL(cache_commit, THREADS, 1, Held) {
    if (grid_thread(THREADS) == 0) {
        ++*p.lines.epoch;
    }
    in_whole_warps(p.lease.keys.count, [&](u64 at) {
        u32 place = at < p.lease.keys.count ? p.lease.places[at] : NOWHERE;
        Home home = place >= SPILLED && place != NOWHERE ? p.homes.of(p.lease.keys[at]) : Home{};
        u32 line = place < SPILLED ? place : home.location == CACHED ? p.lines.find(p.lease.keys[at]) : NOWHERE;
        if (line != NOWHERE) {
            p.lines.dirty[line] = 1;
        }
        bool moves = line != NOWHERE && line != place;
        copy_rows(moves ? p.lease.row(p.lines, place, home.row) : nullptr, p.lines.row(line), moves ? home.bytes : 0,
                  p.lease.spill_bytes);
    });
}

struct Refresh {
    Held updated;
    Lease other;
};

// After an update: another lease's own copies of the same rows follow.
UNTYPED_KERNEL(cache_refresh, THREADS, 1, Refresh) {
    const Held& held = p.updated;
    in_whole_warps(p.other.keys.count, [&](u64 at) {
        u32 place = at < p.other.keys.count ? p.other.places[at] : NOWHERE;
        Home home = place >= SPILLED && place != NOWHERE ? held.homes.of(p.other.keys[at]) : Home{};
        u32 found = home.location != ON_DEVICE ? held.lease.keys.find(p.other.keys[at]) : held.lease.keys.count;
        bool shared = found < held.lease.keys.count;
        const u8* from = shared ? held.lease.row(held.lines, held.lease.places[found], home.row) : nullptr;
        copy_rows(from, shared ? p.other.row(held.lines, place, home.row) : nullptr, shared ? home.bytes : 0,
                  p.other.spill_bytes);
    });
}

UNTYPED_KERNEL(cache_release, THREADS, 1, Held) {
    for (u64 at = grid_thread(THREADS); at < p.lease.keys.count; at += grid_size(THREADS)) {
        u32 place = p.lease.places[at];
        if (place < SPILLED && p.lines.pins[place]) {
            --p.lines.pins[place];
        }
    }
}

struct Flush {
    Homes homes;
    Lines lines;
};

UNTYPED_KERNEL(cache_flush, THREADS, 1, Flush) {
    u64 count = (u64)p.lines.sets * p.lines.ways;
    in_whole_warps(count, [&](u64 line) {
        Home home = line < count && p.lines.is_dirty(line) ? p.homes.of(p.lines.tags[line]) : Home{};
        if (home.bytes && p.lines.dirty) {
            p.lines.dirty[line] = 0;
        }
        copy_rows(p.lines.row(line), home.row, home.location == CACHED ? home.bytes : 0, p.lines.line_bytes);
    });
}

UNTYPED_KERNEL(cache_clear, THREADS, 1, Lines) {
    if (grid_thread(THREADS) == 0) {
        ++*p.epoch;
    }
    for (u64 line = grid_thread(THREADS); line < (u64)p.sets * p.ways; line += grid_size(THREADS)) {
        p.tags[line] = -1;
        p.dirty[line] = 0;
    }
}
