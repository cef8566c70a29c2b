// Zero-collision hashing. `mod.rs` describes the rounds, and `cpu.rs` has the same steps.
//
// A thread takes an id, and memory latency is the limit. The first rounds take a launch for the bids and one for the
// insertions. Few ids are left after those, so one block does the rest between barriers and the host waits for nothing.
#include "segments/checks.cuh"
#include "random.cuh"

// No slot.
constexpr i64 NONE = -1;

DEVICE u64 rotate_left(u64 bits, u32 by) { return bits << by | bits >> (64 - by); }

// MurmurHash3 x64-128 of two words, with its halves joined by exclusive or.
DEVICE u64 murmur(u64 x, u64 y, u64 seed) {
    constexpr u64 C1 = 0x87C37B91114253D5ull;
    constexpr u64 C2 = 0x4CF5AD432745937Full;
    constexpr u64 LENGTH = 16;
    u64 k1 = rotate_left(x * C1, 31) * C2;
    u64 k2 = rotate_left(y * C2, 33) * C1;
    u64 h1 = (rotate_left(seed ^ k1, 27) + seed) * 5 + 0x52DCE729;
    u64 h2 = (rotate_left(seed ^ k2, 31) + h1) * 5 + 0x38495AB5;
    u64 sum = (h1 ^ LENGTH) + (h2 ^ LENGTH);
    u64 low = murmur_finish(sum);
    u64 high = murmur_finish(sum + (h2 ^ LENGTH));
    return (low + high) ^ (low + 2 * high);
}

STRUCT(Hashes);

KERNEL(hash_ids, 1) {
    for (u64 position = grid_thread(THREADS); position < p.ids.len; position += grid_size(THREADS)) {
        p.hashes[position] = murmur(p.ids[position], p.y, p.seed);
    }
}

STRUCT(HashTable);

STRUCT(Zch);

// One id of the batch, and its part of the table.
struct Query {
    u64 hash;
    u64 start;
    u64 capacity;  // the part's slots that are not reserved
    i64 identity;  // what the table stores for the id
};

// A `position` is that of an id in the batch.
DEVICE Query query_at(const Zch& p, u32 position) {
    const HashTable& table = p.table;
    i64 id = p.ids[position];
    i64 size = table.len;
    if (p.part_sizes) {
        size = p.checks.within(p.part_sizes, position, p.part_sizes[position], table.reserved + 1, table.len);
    }
    i64 start = 0;
    if (p.part_starts) {
        start = p.checks.within(p.part_starts, position, p.part_starts[position], 0, table.len - size);
    }
    i64 identity = id;
    if (table.identity == Identity::SecondHash) {
        identity = murmur(id, SECOND_HASH_SALT, 0) % IDENTITY_MODULUS;
    } else if (table.identity == Identity::Remainder) {
        identity = id % IDENTITY_MODULUS;
    }
    return {murmur(id, 0, 0), (u64)start, size - table.reserved, identity};
}

// Calls `visit` with each slot that a query probes and the identity in it, until that returns true. Returns that slot.
template <class Visit> DEVICE i64 probe(const HashTable& table, const Query& query, Visit visit) {
    u64 offset = query.hash % query.capacity;
    for (u64 left = min(table.max_probe, table.wraps ? query.capacity : query.capacity - offset); left; --left) {
        u64 slot = query.start + offset;
        if (visit(slot, load_index(table.identities, table.wide, slot))) {
            return slot;
        }
        offset = offset + 1 == query.capacity ? 0 : offset + 1;
    }
    return NONE;
}

DEVICE i64 find(const HashTable& table, const Query& query) {
    bool found = false;
    i64 slot = probe(table, query, [&](u64, i64 identity) {
        found = identity == query.identity;
        // Ids take the first empty slot, so none lies beyond one.
        return found || (identity == EMPTY && table.inserts);
    });
    return found ? slot : NONE;
}

DEVICE i32 input_timestamp(const Zch& p, u32 position) {
    return p.input_timestamps ? (i32)p.input_timestamps[min<u64>(position, p.input_timestamps.len - 1)] : 0;
}

DEVICE bool is_admitted(const Zch& p, u32 position) {
    return !p.admission_draws || p.admission_draws[position] < p.table.admission_bound;
}

// Raises a slot's timestamp to that of an id.
DEVICE void touch(const Zch& p, u64 slot, u32 position) {
    if (!p.table.timestamps) {
        return;
    }
    i32 old = p.table.timestamps[slot];
    i32 given = input_timestamp(p, position);
    while (old == LOCKED || old < given) {
        i32 seen = atomic_compare_exchange((u32*)p.table.timestamps + slot, (u32)old, (u32)given);
        if (seen == old) {
            break;
        }
        old = seen;
    }
}

// Makes the bid of the `i`th waiting id, if it has one. An id that is done stays in the list, with NONE as its slot.
DEVICE bool bid(const Zch& p, u32 i) {
    const HashTable& table = p.table;
    u32 position = p.waiting[i];
    if (p.slots[position] == NONE) {
        return false;
    }
    Query query = query_at(p, position);
    i64 slot = NONE;
    i64 oldest = NONE;
    i32 limit = min(table.threshold, input_timestamp(p, position));
    if (find(table, query) == NONE) {
        slot = probe(table, query, [&](u64 slot, i64 identity) {
            i32 timestamp = table.timestamps ? table.timestamps[slot] : LOCKED;
            if (timestamp < limit && table.evicts_oldest) {
                oldest = slot;
                limit = timestamp;
            }
            return identity == EMPTY || (timestamp < limit && !table.evicts_oldest);
        });
    }
    if (slot == NONE) {
        slot = oldest;
    }
    p.slots[position] = slot;
    if (slot != NONE) {
        // The largest complement is the earliest position.
        atomic_max(p.bids + (slot & table.bid_mask), ~position);
    }
    return slot != NONE;
}

// Inserts the `i`th waiting id if its bid has won, and clears that bid for the next round.
DEVICE void insert_if_won(const Zch& p, u32 i) {
    const HashTable& table = p.table;
    u32 position = p.waiting[i];
    i64 slot = p.slots[position];
    if (slot == NONE || atomic_compare_exchange(p.bids + (slot & table.bid_mask), ~position, 0u) != ~position) {
        return;
    }
    if (load_index(table.identities, table.wide, slot) != EMPTY) {
        p.evicted[atomic_add(p.lengths + 1, 1)] = slot;
    }
    store_key(table.identities, table.wide, slot, query_at(p, position).identity);
    if (table.timestamps) {
        table.timestamps[slot] = LOCKED;
    }
    if (table.counts) {
        table.counts[slot] = 0;
    }
    p.slots[position] = NONE;
}

// Touches the slots of known ids, and lists the new ones.
KERNEL(zch_find, 1) {
    for (u64 position = grid_thread(THREADS); position < p.ids.len; position += grid_size(THREADS)) {
        Query query = query_at(p, position);
        i64 slot = find(p.table, query);
        if (query.identity == EMPTY) {
            continue;
        }
        if (slot != NONE) {
            touch(p, slot, position);
        } else if (is_admitted(p, position)) {
            p.waiting[atomic_add(p.lengths, 1)] = position;
            p.slots[position] = 0;
        }
    }
}

KERNEL(zch_bid, 1) {
    for (u64 i = grid_thread(THREADS); i < *p.lengths; i += grid_size(THREADS)) {
        bid(p, i);
    }
}

KERNEL(zch_insert, 1) {
    for (u64 i = grid_thread(THREADS); i < *p.lengths; i += grid_size(THREADS)) {
        insert_if_won(p, i);
    }
}

KERNEL(zch_last_rounds, 1) {
    SHARED u32 last_round_with_bids;
    if (thread_id() == 0) {
        last_round_with_bids = 0;
    }
    // Each thread keeps the ids that are not done position the front of its own stride of the list.
    u32 end = *p.lengths;
    for (u32 round = 1;; ++round) {
        sync_block();
        u32 kept = thread_id();
        for (u32 i = kept; i < end; i += THREADS) {
            if (bid(p, i)) {
                p.waiting[kept] = p.waiting[i];
                kept += THREADS;
                last_round_with_bids = round;
            }
        }
        end = kept;
        sync_block();
        if (last_round_with_bids != round) {
            return;
        }
        for (u32 i = thread_id(); i < end; i += THREADS) {
            insert_if_won(p, i);
        }
    }
}

// Writes each id's slot, and counts its use.
KERNEL(zch_finish, 1) {
    const HashTable& table = p.table;
    for (u64 position = grid_thread(THREADS); position < p.ids.len; position += grid_size(THREADS)) {
        Query query = query_at(p, position);
        i64 slot = find(p.table, query);
        if (slot != NONE && table.inserts && query.identity != EMPTY) {
            touch(p, slot, position);
            if (table.counts) {
                atomic_add((u64*)table.counts + slot, 1ull);
            }
        }
        if (slot == NONE && (table.fallback || !is_admitted(p, position))) {
            u64 offset = table.reserved ? query.capacity + query.hash % table.reserved : query.hash % query.capacity;
            slot = query.start + offset;
        }
        p.slots[position] = slot;
    }
}
