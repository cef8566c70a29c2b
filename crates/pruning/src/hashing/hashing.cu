// Zero-collision hashing. `mod.rs` describes the rounds, and `cpu.rs` has the same steps.
//
// A thread takes an id, and memory latency is the limit. The first rounds take a launch for the bids and one for the
// results. Few ids are left after those, so one block does the rest between barriers and the host waits for nothing.
#include "checks.cuh"
#include "random.cuh"

constexpr u32 THREADS = 256;
constexpr i64 EMPTY = -1;
constexpr i64 NONE = -1;
constexpr i32 HELD = 0x7FFFFFFF;

DEVICE u64 turned(u64 bits, u32 by) { return bits << by | bits >> (64 - by); }

DEVICE u64 murmur(u64 x, u64 y, u64 seed) {
    constexpr u64 FIRST = 0x87C37B91114253D5ull;
    constexpr u64 SECOND = 0x4CF5AD432745937Full;
    u64 a = (turned(seed ^ turned(x * FIRST, 31) * SECOND, 27) + seed) * 5 + 0x52DCE729;
    u64 b = (turned(seed ^ turned(y * SECOND, 33) * FIRST, 31) + a) * 5 + 0x38495AB5;
    u64 sum = (a ^ 16) + (b ^ 16);
    u64 low = murmur_finish(sum);
    u64 high = murmur_finish(sum + (b ^ 16));
    return (low + high) ^ (low + 2 * high);
}

struct Hashes {
    Ints ids;
    u64* hashes;
    u64 y;
    u64 seed;
};

UNTYPED_KERNEL(hash_ids, THREADS, 1, Hashes) {
    for (u64 at = grid_thread(THREADS); at < p.ids.len; at += grid_size(THREADS)) {
        p.hashes[at] = murmur(p.ids[at], p.y, p.seed);
    }
}

struct Table {
    void* identities;
    i32* stamps;
    u64* counts;
    u64 len;
    u64 reach;
    u64 reserved;
    i64 bound;
    i32 threshold;
    u32 wide;
    u32 naming;
    u32 wraps;
    u32 fallback;
    u32 oldest;
    u32 taking;
    u32 bid_mask;
};

struct Seeker {
    u64 hash;
    u64 start;
    u64 open;
    i64 name;
};

struct Zch {
    Checks checks;
    Ints ids;
    Ints starts;
    Ints sizes;
    Ints given;
    Ints draws;
    Table table;
    i64* slots;  // an id's slot after `zch_find`, then its bid, and in the end the result
    // `lengths` are those of `waiting` and of `evicted`
    u32* bids;
    u32* waiting;
    u32* lengths;
    u64* evicted;

    DEVICE Seeker seeker(u32 at) const {
        i64 id = ids[at];
        i64 size = sizes ? checks.within(sizes, at, sizes[at], table.reserved + 1, table.len) : table.len;
        i64 start = starts ? checks.within(starts, at, starts[at], 0, table.len - size) : 0;
        i64 name = table.naming == 0 ? id : table.naming == 1 ? (i64)(murmur(id, 0x17, 0) % HELD) : id % HELD;
        return {murmur(id, 0, 0), (u64)start, size - table.reserved, name};
    }

    // Calls `visit` with each slot within reach and the id in it, until that returns true. Gives that slot.
    template <class Visit> DEVICE i64 probe(const Seeker& own, Visit visit) const {
        u64 slot = own.hash % own.open;
        u64 steps = min(table.reach, table.wraps ? own.open : own.open - slot);
        for (; steps; --steps, slot = slot + 1 == own.open ? 0 : slot + 1) {
            if (visit(own.start + slot, load_index(table.identities, table.wide, own.start + slot))) {
                return own.start + slot;
            }
        }
        return NONE;
    }

    DEVICE i64 find(const Seeker& own) const {
        bool found = false;
        i64 slot =
            probe(own, [&](u64, i64 name) { return (found = name == own.name) || (name == EMPTY && table.taking); });
        return found ? slot : NONE;
    }

    DEVICE i32 given_stamp(u32 at) const { return given ? (i32)given[min<u64>(at, given.len - 1)] : 0; }
    DEVICE bool is_admitted(u32 at) const { return !draws || draws[at] < table.bound; }

    DEVICE void stamp(u64 slot, u32 at) const {
        for (i32 old = table.stamps ? table.stamps[slot] : 0, own = given_stamp(at);
             table.stamps && (old == HELD || old < own);) {
            i32 seen = atomic_compare_exchange((u32*)table.stamps + slot, (u32)old, (u32)own);
            if (seen == old) {
                break;
            }
            old = seen;
        }
    }

    // `waiting` has positions in any order. One whose id is done stays, and has no bid from then on.
    DEVICE bool bid(u32 i) const {
        u32 at = waiting[i];
        if (slots[at] == NONE) {
            return false;
        }
        Seeker own = seeker(at);
        i64 slot = NONE;
        i64 oldest = NONE;
        i32 limit = min(table.threshold, given_stamp(at));
        if (find(own) == NONE) {
            slot = probe(own, [&](u64 slot, i64 name) {
                i32 stamp = table.stamps ? table.stamps[slot] : HELD;
                if (stamp < limit && table.oldest) {
                    oldest = slot;
                    limit = stamp;
                }
                return name == EMPTY || (stamp < limit && !table.oldest);
            });
        }
        slot = slots[at] = slot == NONE ? oldest : slot;
        if (slot != NONE) {
            atomic_max(bids + (slot & table.bid_mask), ~at);
        }
        return slot != NONE;
    }

    DEVICE void settle(u32 i) const {
        u32 at = waiting[i];
        i64 slot = slots[at];
        if (slot == NONE || !has_won(bids + (slot & table.bid_mask), ~at)) {
            return;
        }
        if (load_index(table.identities, table.wide, slot) != EMPTY) {
            evicted[atomic_add(lengths + 1, 1)] = slot;
        }
        store_key(table.identities, table.wide, slot, seeker(at).name);
        if (table.stamps) {
            table.stamps[slot] = HELD;
        }
        if (table.counts) {
            table.counts[slot] = 0;
        }
        slots[at] = NONE;
    }

    // The winner of a bid clears it for the next round.
    DEVICE static bool has_won(u32* bid, u32 own) { return atomic_compare_exchange(bid, own, 0u) == own; }
};

UNTYPED_KERNEL(zch_find, THREADS, 1, Zch) {
    for (u64 at = grid_thread(THREADS); at < p.ids.len; at += grid_size(THREADS)) {
        Seeker own = p.seeker(at);
        i64 slot = p.find(own);
        if (own.name == EMPTY) {
            continue;
        }
        if (slot != NONE) {
            p.stamp(slot, at);
        } else if (p.is_admitted(at)) {
            p.waiting[atomic_add(p.lengths, 1)] = at;
            p.slots[at] = 0;
        }
    }
}

UNTYPED_KERNEL(zch_bid, THREADS, 1, Zch) {
    for (u64 i = grid_thread(THREADS); i < *p.lengths; i += grid_size(THREADS)) {
        p.bid(i);
    }
}

UNTYPED_KERNEL(zch_settle, THREADS, 1, Zch) {
    for (u64 i = grid_thread(THREADS); i < *p.lengths; i += grid_size(THREADS)) {
        p.settle(i);
    }
}

UNTYPED_KERNEL(zch_last_rounds, THREADS, 1, Zch) {
    SHARED u32 last_bid;
    if (thread_id() == 0) {
        last_bid = 0;
    }
    // Each thread keeps the ids that are not done at the front of its own stride of the list.
    u32 end = *p.lengths;
    for (u32 round = 1;; ++round) {
        sync_block();
        u32 kept = thread_id();
        for (u32 i = kept; i < end; i += THREADS) {
            if (p.bid(i)) {
                p.waiting[kept] = p.waiting[i];
                kept += THREADS;
                last_bid = round;
            }
        }
        end = kept;
        sync_block();
        if (last_bid != round) {
            return;
        }
        for (u32 i = thread_id(); i < end; i += THREADS) {
            p.settle(i);
        }
    }
}

UNTYPED_KERNEL(zch_finish, THREADS, 1, Zch) {
    const Table& table = p.table;
    for (u64 at = grid_thread(THREADS); at < p.ids.len; at += grid_size(THREADS)) {
        Seeker own = p.seeker(at);
        i64 slot = p.find(own);
        if (slot != NONE && table.taking && own.name != EMPTY) {
            p.stamp(slot, at);
            if (table.counts) {
                atomic_add(table.counts + slot, 1ull);
            }
        }
        if (slot == NONE && (table.fallback || !p.is_admitted(at))) {
            slot = own.start + (table.reserved ? own.open + own.hash % table.reserved : own.hash % own.open);
        }
        p.slots[at] = slot;
    }
}
