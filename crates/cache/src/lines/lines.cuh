// What the cache's kernels share. `params.rs` is the host's side, and `mod.rs` describes the method.
#pragma once
#include "random.cuh"
#include "units.cuh"

constexpr u32 THREADS = 256;

// A key is a row's number among the rows of all tables. Anything else reads as `no_row`, which sorts last.
struct Keys {
    void* data;
    u64 no_row;
    // 0: u32, 1: 64 bits, 2: i32
    u32 count;
    u32 kind;

    DEVICE u64 operator[](u32 at) const {
        return min(kind ? (u64)load_index(data, kind == 1, at) : load_key(data, false, at), no_row);
    }

    // In a sorted list: whether this is the first place of a row.
    DEVICE bool leads(u64 at) const {
        return at < count && (*this)[at] != no_row && (at == 0 || (*this)[at - 1] != (*this)[at]);
    }

    // In a sorted list: the first place of the row, or `count`.
    DEVICE u32 find(u64 key) const {
        u32 at = last_where(0, count, [&](u32 end) { return (*this)[end - 1] < key; });
        return at < count && (*this)[at] == key ? at : count;
    }

    // In a sorted list: how many places from `at` on have its key.
    DEVICE u32 run(u32 at) const {
        u64 key = (*this)[at];
        u64 reach = 1;
        auto holds = [&](u32 length) { return (*this)[at + length - 1] == key; };
        while (2 * reach <= count - at && holds(2 * reach)) {
            reach *= 2;
        }
        return last_where(reach, min<u64>(2 * reach - 1, count - at), holds);
    }
};

// The numbers of `Location`.
constexpr u32 ON_DEVICE = 0;
constexpr u32 MAPPED = 1;
constexpr u32 CACHED = 2;

// Where a row is while it is not cached. A key that means no row has no bytes.
struct Home {
    u8* row;
    u32 bytes;
    u32 location;
    u32 table;
};

struct HomeTable {
    u64 first_key;
    u64 start;
    u32 row_bytes;
    u32 location;
};

// FBGEMM's description of tables, which is on the device and may hold anything.
struct Foreign {
    const i64* first_keys;
    const i64* starts;
    const i32* table_of_key;
    const i32* columns;
    const u8* types;  // null for tables of one floating-point type
    u64 host_bytes;
    u32 element;
    u32 alignment;
};

struct Homes {
    const HomeTable* tables;  // null if they are foreign
    u8* device;
    u8* host;
    Foreign foreign;
    u64 no_row;
    u32 count;
    u32 line_bytes;

    DEVICE Home of(u64 key) const {
        if (key >= no_row) {
            return {};
        }
        if (!tables) {
            return of_foreign(key);
        }
        u32 t = last_where(0, count - 1, [&](u32 i) { return tables[i].first_key <= key; });
        HomeTable table = tables[t];
        u8* buffer = table.location == ON_DEVICE ? device : host;
        return {buffer + table.start + (key - table.first_key) * table.row_bytes, table.row_bytes, table.location, t};
    }

    DEVICE Home of_foreign(u64 key) const {
        u32 t = foreign.table_of_key[key];
        if (t >= count) {
            return {};
        }
        u64 dim = (u32)foreign.columns[t + 1] - (u32)foreign.columns[t];
        u64 bytes = dim * foreign.element;
        if (foreign.types) {
            // By `SparseType`: FP32, FP16, INT8, INT4, INT2, BF16, FP8. Integer rows start with a scale and a bias.
            u32 type = foreign.types[t];
            u32 bits = type == 0 ? 32 : type == 1 || type == 5 ? 16 : type == 3 ? 4 : type == 4 ? 2 : 8;
            bytes = ((dim * bits + 7) / 8 + (type >= 2 && type <= 4 ? 4 : 0) + foreign.alignment - 1) /
                    foreign.alignment * foreign.alignment;
        }
        u64 row = key - foreign.first_keys[t];
        u64 start = foreign.starts[t];
        if (!bytes || bytes > line_bytes || start > foreign.host_bytes / foreign.element) {
            return {};
        }
        start *= foreign.element;
        if (row >= (foreign.host_bytes - start) / bytes) {
            return {};
        }
        return {host + start + row * bytes, (u32)bytes, CACHED, t};
    }
};

// A place is a line's number, or SPILLED plus a row of the lease's own memory, or one of the last three.
constexpr u32 SPILLED = 1u << 31;
constexpr u32 AT_HOME = ~0u;
constexpr u32 NOWHERE = ~0u - 1;
constexpr u32 MISSED = ~0u - 2;

struct Lines {
    u8* rows;
    i64* tags;    // the key of each line, or -1
    i64* scores;  // each line's last use, or with `by_count` each key's number of uses
    u32* pins;    // how many leases hold each line; may be null
    u8* dirty;    // if this is null, `always_dirty` stands for every line
    u32* epoch;   // counts the changes to which rows are where, and to their values; may be null
    u32 sets;
    u32 ways;
    u32 line_bytes;
    u32 by_count;
    u32 always_dirty;

    DEVICE u8* row(u32 line) const { return rows + (u64)line * line_bytes; }
    DEVICE bool is_dirty(u32 line) const { return dirty ? dirty[line] : always_dirty; }

    // The hash that `lxu_cache_slot` promises.
    DEVICE u32 set_of(u64 key) const { return murmur_finish(key) % sets; }

    // The line with this key, or NOWHERE.
    DEVICE u32 find(u64 key) const {
        if (!sets) {
            return NOWHERE;
        }
        u32 first = set_of(key) * ways;
        u32 found = NOWHERE;
#pragma unroll 8
        for (u32 way = 0; way < ways; ++way) {
            if (tags[first + way] == (i64)key) {
                found = first + way;
            }
        }
        return found;
    }
};

// A row that was not in the cache. With NEARBY in its bytes, it came from another lease instead of from its home.
struct alignas(16) Miss {
    u8* home;
    u32 place;
    u32 bytes;
};

constexpr u32 NEARBY = 1u << 31;

// The rows of one batch. Only the first place of each key has a place. The misses are in the order of their keys.
struct Lease {
    // The misses, the rounds dealt by the sweep that reads them and by one that only writes them, and the cache's epoch
    // when the lease began.
    struct Counts {
        u32 misses;
        u32 read;
        u32 written;
        u32 epoch;
    };

    Keys keys;
    u32* places;
    Counts* counts;
    Miss* misses;
    u8* spill;
    u32 spill_rows;
    u32 spill_bytes;

    DEVICE u8* row(const Lines& lines, u32 place, u8* home) const {
        return place < SPILLED    ? lines.row(place)
               : place == AT_HOME ? home
                                  : spill + (u64)(place - SPILLED) * spill_bytes;
    }
};

// Counters of either width. The pointer may be null.
struct Counters {
    void* data;
    u32 count;
    u32 wide;

    DEVICE void add(u32 counter, u64 amount) const {
        if (counter >= count || !amount) {
            return;
        }
        if (wide) {
            atomic_add((u64*)data + counter, amount);
        } else {
            atomic_add((u32*)data + counter, (u32)amount);
        }
    }
};

// The numbers of FBGEMM's `UVMCacheStatsIndex`, and then ours. Each table's misses come last.
constexpr u32 CALLS = 0;
constexpr u32 LOOKUPS = 1;
constexpr u32 DISTINCT_ROWS = 2;
constexpr u32 MISSED_ROWS = 3;
constexpr u32 UNCACHED_ROWS = 4;
constexpr u32 UNCACHED_LOOKUPS = 5;
constexpr u32 CALLS_WITH_MISSES = 6;
constexpr u32 BY_TABLE = 7;

// The lanes that copy a row together. `widest` is the bytes of the longest row.
DEVICE u32 lanes_for(u32 widest) {
    u32 lanes = 1;
    while (lanes < 32 && 16 * lanes < widest) {
        lanes *= 2;
    }
    return lanes;
}

// The widest access that a copy allows.
DEVICE u32 unit_of(const u8* from, const u8* to, u32 bytes) {
    u32 low = (u32)((u64)from | (u64)to) | bytes | 16;
    return low & (0 - low);
}

// Does each lane's copy with the lanes around it, and makes the results visible to them. The whole warp calls this.
DEVICE void copy_rows(const u8* own_from, u8* own_to, u32 own_bytes, u32 widest) {
    u32 lanes = lanes_for(widest);
    u32 rank = lane_id() & (lanes - 1);
    if (own_from == own_to) {
        own_bytes = 0;
    }
    if (!warp_ballot(own_bytes)) {
        return;
    }
    for (u32 turn = 0; turn < lanes; ++turn) {
        u32 owner = lane_id() - rank + turn;
        u32 bytes = shuffle(own_bytes, owner);
        if (!warp_ballot(bytes)) {
            continue;
        }
        u8* from = (u8*)shuffle((u64)own_from, owner);
        u8* to = (u8*)shuffle((u64)own_to, owner);
        u32 unit = unit_of(from, to, bytes);
        for (u32 at = rank * unit; at < bytes; at += lanes * unit) {
            store_unit(in_global(to) + at, unit, load_unit(in_global(from) + at, unit));
        }
    }
    sync_warp(ALL_LANES);
}

// Calls `visit` with each number below `count`, in whole warps: past the end, lanes get larger numbers.
template <class Visit> DEVICE void in_whole_warps(u64 count, Visit visit) {
    for (u64 at = grid_thread(THREADS); at - lane_id() < count; at += grid_size(THREADS)) {
        visit(at);
    }
}
