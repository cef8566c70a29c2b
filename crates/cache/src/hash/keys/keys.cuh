// The rows of a batch by table and id, and what the kernels on them share.
#pragma once
#include "lanes.cuh"
#include "random.cuh"
#include "vec128.cuh"

DEVICE u64 hash_of(u32 table, i64 id) { return mix_bits((u64)table << 32, id); }

// A number below `count`, from the high half of a hash.
DEVICE u32 cell_of(u64 hash, u32 count) { return (u32)((hash >> 32) * count >> 32); }

struct alignas(16) Key {
    FIELDS(Key);

    DEVICE bool is_before(const Key& other) const {
        return table < other.table || (table == other.table && id < other.id);
    }
};

// These take one access. The compiler would make one for each field, and a scattered access costs the same at any size.
DEVICE Key read_key(const void* at) {
    Vec128 vector = *(const Vec128*)at;
    return {(i64)((u64)vector.words[1] << 32 | vector.words[0]), vector.words[2], vector.words[3]};
}

DEVICE void write_key(void* at, const Key& key) {
    *(Vec128*)at = {{(u32)key.id, (u32)((u64)key.id >> 32), key.table, key.tag}};
}

STRUCT(KeyCount);
STRUCT(KeyList);

// A grid-stride loop in which warps stay whole: `visit` also gets the numbers from `count` to the end of their warp.
template <class Visit> DEVICE void for_whole_warps(u32 count, Visit visit) {
    for (u64 i = grid_thread(THREADS); i - lane_id() < count; i += grid_size(THREADS)) {
        visit((u32)i);
    }
}

DEVICE u32 first_lane(Lanes lanes) { return popc(~lanes & (lanes - 1)); }

// Gives each lane that wants one the next number of `counters[which]`, with one atomic for each counter that the warp
// names. The whole warp calls this.
template <class Counter> DEVICE u32 take_ticket(Counter* counters, u32 which, bool wants) {
    u32 ticket = 0;
    for (Lanes waiting = warp_ballot(wants); waiting;) {
        u32 leader = first_lane(waiting);
        bool is_served = shuffle(which, leader) == which && wants;
        Lanes served = warp_ballot(is_served);
        u32 first = lane_id() == leader ? (u32)atomic_add(counters + which, (Counter)popc(served)) : 0;
        first = shuffle(first, leader);
        if (is_served) {
            ticket = first + lanes_below(served);
        }
        waiting &= ~served;
    }
    return ticket;
}
