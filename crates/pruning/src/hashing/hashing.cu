// Zero-collision hashing. `mod.rs` has the rule by which new ids take slots, and `cpu.rs` follows it one id at a time.
//
// A thread takes an id, and memory latency is the limit. `zch_look_up` settles the ids that have a slot and lists the
// others. In `zch_insert` each of those bids for its best slot in a scratch hash table. Whoever loses a slot, at once
// or later, bids for its next best, which ends as if the ids had come one by one. That kernel's steps are one launch,
// whose tasks are handed out in order of arrival, so that a task only waits for running ones.
#include "segments/checks.cuh"
#include "pdl.cuh"
#include "random.cuh"
#include "tasks.cuh"

// No slot.
constexpr i64 NONE = -1;
// In place of that: another position asks for a slot for the same id.
constexpr i64 REPEATED = -2;
// No position, or no entry.
constexpr u32 NOBODY = ~0u;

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
STRUCT(Progress);
STRUCT(Waiting);
STRUCT(Zch);

// One id of the batch, and its part of the table.
struct Query {
    u64 hash;
    u64 start;
    u64 capacity;  // the part's slots that are not reserved
    u64 home;      // where it starts to probe in the part
    i64 identity;  // what the table stores for the id

    DEVICE u64 steps(const HashTable& table) const {
        return min(table.max_probe, table.wraps ? capacity : capacity - home);
    }
    DEVICE u64 slot_at(u64 step) const { return start + home + step - (home + step < capacity ? 0 : capacity); }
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
    u64 hash = murmur(id, 0, 0);
    u64 capacity = size - table.reserved;
    return {hash, (u64)start, capacity, hash % capacity, identity};
}

DEVICE i64 identity_in(const HashTable& table, u64 slot) { return load_index(table.identities, table.wide, slot); }

// Calls `visit(step, slot, its identity)` for a query's probes from `step` on, until that is true. Returns that slot.
template <class Visit> DEVICE i64 probe(const HashTable& table, const Query& query, u64 step, Visit visit) {
    for (; step < query.steps(table); ++step) {
        u64 slot = query.slot_at(step);
        if (visit(step, slot, identity_in(table, slot))) {
            return slot;
        }
    }
    return NONE;
}

// The number of leading identities, of `count`, that are neither of two.
template <class Stored> DEVICE u32 count_others(const Stored* identities, u32 count, Stored a, Stored b) {
    u32 others = 0;
    while (others < count && identities[others] != a && identities[others] != b) {
        ++others;
    }
    return others;
}

// `passed` is a number of probes that are known to meet other ids. The search raises it. Every id comes here, so this
// goes through consecutive slots in a tighter loop than `probe`.
DEVICE i64 find(const HashTable& table, const Query& query, u64& passed) {
    // Ids take the first empty slot, so none lies beyond one.
    i64 stop = table.inserts ? EMPTY : query.identity;
    while (passed < query.steps(table)) {
        u64 slot = query.slot_at(passed);
        u32 count = (u32)min(min(query.steps(table) - passed, query.start + query.capacity - slot), 1ull << 31);
        u32 others = table.wide ? count_others<i64>((const i64*)table.identities + slot, count, query.identity, stop)
                                : count_others<i32>((const i32*)table.identities + slot, count, query.identity, stop);
        passed += others;
        if (others < count) {
            return identity_in(table, slot + others) == query.identity ? slot + others : NONE;
        }
    }
    return NONE;
}

DEVICE i32 input_timestamp(const Zch& p, u32 position) {
    return p.input_timestamps ? (i32)p.input_timestamps[min<u64>(position, p.input_timestamps.len - 1)] : 0;
}

DEVICE bool is_admitted(const Zch& p, u32 position) {
    return !p.admission_draws || p.admission_draws[position] < p.table.admission_bound;
}

// An id may take the slots whose timestamps are below this.
DEVICE i32 limit_of(const Zch& p, u32 position) { return min(p.table.threshold, input_timestamp(p, position)); }

// Counts an id's use of its slot, and raises the slot's timestamp to the id's.
DEVICE void use_slot(const Zch& p, u64 slot, u32 position) {
    if (p.table.counts) {
        atomic_add((u64*)p.table.counts + slot, 1ull);
    }
    if (!p.table.timestamps) {
        return;
    }
    i32 given = input_timestamp(p, position);
    for (i32 old = p.table.timestamps[slot]; old < given;) {
        i32 seen = atomic_compare_exchange((u32*)p.table.timestamps + slot, (u32)old, (u32)given);
        old = seen == old ? given : seen;
    }
}

// Writes an id's result, from a table that no longer changes.
DEVICE void settle(const Zch& p, u32 position, const Query& query, u64 passed) {
    const HashTable& table = p.table;
    i64 slot = find(table, query, passed);
    if (slot != NONE && table.inserts && query.identity != EMPTY) {
        use_slot(p, slot, position);
    }
    if (slot == NONE && (table.fallback || !is_admitted(p, position))) {
        slot = query.start + (table.reserved ? query.capacity + query.hash % table.reserved : query.home);
    }
    p.slots[position] = slot;
}

KERNEL(zch_find, 1) {
    for (u64 position = grid_thread(THREADS); position < p.ids.len; position += grid_size(THREADS)) {
        settle(p, position, query_at(p, position), 0);
    }
}

// Uses the slot of an id that has one. Returns whether it has none, or may yet lose it.
DEVICE bool look_up(const Zch& p, u32 position, u64& passed) {
    Query query = query_at(p, position);
    i64 slot = query.identity == EMPTY ? NONE : find(p.table, query, passed);
    p.slots[position] = slot;
    if (slot == NONE) {
        return true;
    }
    use_slot(p, slot, position);
    return input_timestamp(p, position) < p.table.threshold;
}

// The entries that the bids of this many waiting ids use.
DEVICE u32 entries_for(const Zch& p, u32 waiting) {
    return (u32)min((u64)waiting * ENTRIES_PER_WAITING, p.max_entries);
}

struct ListMemory {
    u32 count;
    u32 start;
};

// A block looks up the ids from `first` on, lists those that must wait, and clears entries for them. One thread calls
// `reserve(count)`, which gives their start in the list. Returns their end.
template <class Reserve> DEVICE u32 list_waiting(const Zch& p, u32 first, ListMemory& memory, Reserve reserve) {
    if (thread_id() == 0) {
        memory.count = 0;
    }
    sync_block();
    u32 position = first + thread_id();
    u64 passed = 0;
    bool waits = position < p.ids.len && look_up(p, position, passed);
    u32 rank = waits ? atomic_add(&memory.count, 1) : 0;
    sync_block();
    u32 count = memory.count;
    if (thread_id() == 0) {
        memory.start = reserve(count);
    }
    sync_block();
    u32 start = memory.start;
    if (waits) {
        p.waiting[start + rank] = {position, p.table.timestamps ? 0 : (u32)passed, NOBODY};
    }
    for (u32 at = entries_for(p, start) + thread_id(); at < entries_for(p, start + count); at += THREADS) {
        p.entries[at] = 0;
    }
    return start + count;
}

KERNEL(zch_look_up, 8) {
    SHARED ListMemory memory;
    grid_dependency_wait();
    list_waiting(p, block_id() * THREADS, memory, [&](u32 count) {
        u64 before = atomic_add(p.listed, 1ull << 32 | count);
        if ((before >> 32) + 1 == block_count()) {
            store_relaxed(p.listed, 0);
            *p.progress = {{0, 0}, (u32)before + count, 0};
        }
        return (u32)before;
    });
}

// A hash table of contests, with linear probing. An entry has a key, and one more than the position that leads.
struct Contests {
    const Zch& p;
    u64* entries;
    u32 size;

    DEVICE u32 entry_for(u64 hash) const { return (u32)((hash >> 32) * size >> 32); }
    DEVICE u64 key_in(u64 entry) const { return entry >> p.position_bits; }
    DEVICE u32 leader_in(u64 entry) const { return ((u32)entry & ((1u << p.position_bits) - 1)) - 1; }

    DEVICE bool precedes(u32 position, u32 other) const {
        i32 own = limit_of(p, position);
        i32 others = limit_of(p, other);
        return own > others || (own == others && position < other);
    }

    // Enters the contest that has this key and whose leader `is_rival`, and moves `at` on to its entry. Returns who has
    // lost it: this position, the one that led, or NOBODY in a new contest. `seen` is what the entry has held.
    template <class IsRival> DEVICE u32 enter(u32& at, u64 seen, u64 key, u32 position, IsRival is_rival) const {
        for (;;) {
            if (seen != 0 && (key_in(seen) != key || !is_rival(leader_in(seen)))) {
                at = at + 1 == size ? 0 : at + 1;
                seen = load_relaxed(entries + at);
                continue;
            }
            if (seen != 0 && !precedes(position, leader_in(seen))) {
                return position;
            }
            u64 expected = seen;
            seen = atomic_compare_exchange(entries + at, expected, key << p.position_bits | (position + 1));
            if (seen == expected) {
                return leader_in(seen);
            }
        }
    }
};

DEVICE bool wants_slot(const Zch& p, u32 position, const Query& query) {
    return p.slots[position] == NONE && query.identity != EMPTY && is_admitted(p, position);
}

// Of the positions that want a slot for one id in one part, all but the first in the order of insertion withdraw.
DEVICE void withdraw_repeats(const Zch& p, const Contests& contests, u32 position) {
    Query query = query_at(p, position);
    if (!wants_slot(p, position, query)) {
        return;
    }
    u32 at = contests.entry_for(query.hash + (query.start << 32));
    u64 key = query.hash & ~0ull >> p.position_bits;
    u32 loser = contests.enter(at, load_relaxed(contests.entries + at), key, position, [&](u32 other) {
        auto is_same = [&](const Ints& list) { return !list || list[position] == list[other]; };
        return is_same(p.ids) && is_same(p.part_starts) && is_same(p.part_sizes);
    });
    if (loser != NOBODY) {
        p.slots[loser] = REPEATED;
    }
}

// The best slot for an id among those that are worse than the one that it has `lost`, if any. Before its first bid, the
// slots of `passed` probes are known to be taken.
DEVICE i64 next_best(const HashTable& table, const Query& query, i32 limit, i64 lost, u64 passed) {
    if (lost != NONE) {
        u64 offset = lost - query.start;
        passed = offset + 1 - query.home + (offset < query.home ? query.capacity : 0);
    }
    if (table.timestamps && !table.evicts_oldest) {
        return probe(table, query, passed,
                     [&](u64, u64 slot, i64 identity) { return identity == EMPTY || table.timestamps[slot] < limit; });
    }
    i32 least = -(1ll << 31);
    if (lost != NONE && table.evicts_oldest && identity_in(table, lost) != EMPTY) {
        least = table.timestamps[lost];
    } else {
        Query vacancy = query;
        vacancy.identity = EMPTY;
        i64 first = find(table, vacancy, passed);
        if (first != NONE || !table.evicts_oldest) {
            return first;
        }
        passed = 0;
    }
    i64 oldest = NONE;
    probe(table, query, 0, [&](u64 step, u64 slot, i64 identity) {
        i32 timestamp = table.timestamps[slot];
        if (identity != EMPTY && timestamp < limit && (timestamp > least || (timestamp == least && step >= passed))) {
            oldest = slot;
            limit = timestamp;
        }
        return false;
    });
    return oldest;
}

// Bids for an id, and then for each that loses. Returns the entry of the slot that had no bid yet, or NOBODY.
DEVICE u32 bid(const Zch& p, const Contests& contests, u32 position, u32 passed) {
    Query query = query_at(p, position);
    if (!wants_slot(p, position, query)) {
        return NOBODY;
    }
    for (i64 slot = NONE;;) {
        bool has_lost = slot != NONE;
        slot = next_best(p.table, query, limit_of(p, position), slot, passed);
        if (slot == NONE) {
            return NOBODY;
        }
        u32 at = p.table.len <= contests.size ? (u32)slot : contests.entry_for(murmur_finish(slot));
        // Most first bids meet no other, and most later ones lose.
        u64 seen = has_lost ? load_relaxed(contests.entries + at) : 0;
        u32 loser = contests.enter(at, seen, slot, position, [](u32) { return true; });
        if (loser == NOBODY) {
            return at;
        }
        if (loser != position) {
            position = loser;
            query = query_at(p, position);
        }
    }
}

// Gives a slot to the id that has won it.
DEVICE void award(const Zch& p, const Contests& contests, u64 entry) {
    const HashTable& table = p.table;
    u64 slot = contests.key_in(entry);
    u32 position = contests.leader_in(entry);
    if (table.timestamps) {
        if (identity_in(table, slot) != EMPTY) {
            p.evicted[atomic_add(&p.progress->evicted, 1)] = slot;
        }
        table.timestamps[slot] = input_timestamp(p, position);
    }
    if (table.counts) {
        table.counts[slot] = 0;
    }
    store_key(table.identities, table.wide, slot, query_at(p, position).identity);
}

enum Step : u32 { WITHDRAW, BID, AWARD, SETTLE, STEPS };

// Does a step for a waiting id. The ids and the slots have `size` entries each.
DEVICE void take_step(const Zch& p, u32 step, u32 size, Waiting& waiting) {
    Contests for_slots = {p, p.entries + size, size};
    u32 position = waiting.position;
    if (step == WITHDRAW) {
        withdraw_repeats(p, {p, p.entries, size}, position);
    } else if (step == BID) {
        waiting.opened = bid(p, for_slots, position, waiting.passed);
    } else if (step == AWARD && waiting.opened != NOBODY) {
        award(p, for_slots, for_slots.entries[waiting.opened]);
    } else if (step == SETTLE) {
        Query query = query_at(p, position);
        i64 slot = p.slots[position];
        if (slot < 0 || identity_in(p.table, slot) != query.identity) {
            settle(p, position, query, waiting.passed);
        }
    }
}

// A grid of one block does the lookups too.
KERNEL(zch_insert, BLOCKS_PER_SM) {
    SHARED ListMemory memory;
    SHARED u32 task;
    grid_dependency_wait();
    u32 waiting = 0;
    if (block_count() > 1) {
        waiting = p.progress->waiting;
    } else {
        if (thread_id() == 0) {
            p.progress->evicted = 0;
        }
        for (u32 first = 0; first < p.ids.len; first += THREADS) {
            waiting = list_waiting(p, first, memory, [&](u32) { return waiting; });
        }
    }
    u32 tasks = min((waiting + THREADS - 1) / THREADS, block_count());
    for (u32 turn = 0; block_id() < tasks; ++turn) {
        sync_block();
        if (thread_id() == 0) {
            task = tasks == 1 ? turn : next_task(p.progress->tasks, STEPS, tasks, turn > 0 && task < SETTLE * tasks);
        }
        sync_block();
        if (task >= STEPS * tasks) {
            return;
        }
        for (u32 i = task % tasks * THREADS + thread_id(); i < waiting; i += tasks * THREADS) {
            take_step(p, task / tasks, entries_for(p, waiting) / 2, p.waiting[i]);
        }
    }
}
