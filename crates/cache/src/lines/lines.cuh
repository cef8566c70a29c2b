// What the cache's kernels share: lists of keys, backing rows, cache lines and a batch's pinned rows. `mod.rs`
// describes the method.
#pragma once
#include "random.cuh"
#include "vec128.cuh"

struct Keys {
    FIELDS(Keys);

    DEVICE u64 operator[](u32 i) const {
        u64 key = kind == KeyType::U32 ? load_key(data, false, i) : (u64)load_index(data, kind == KeyType::U64, i);
        return min(key, invalid);
    }

    DEVICE void store(u32 i, u64 key) const { store_key(data, kind == KeyType::U64, i, key); }

    // In a sorted list: whether this is the first position of a valid key.
    DEVICE bool is_first(u64 i) const {
        return i < count && (*this)[i] != invalid && (i == 0 || (*this)[i - 1] != (*this)[i]);
    }

    // In a sorted list: the first position of the key, or `count`.
    DEVICE u32 find(u64 key) const {
        u32 i = last_where(0, count, [&](u32 end) { return (*this)[end - 1] < key; });
        return i < count && (*this)[i] == key ? i : count;
    }

    // In a sorted list: how many positions from `first` on have its key. Most runs are short, so the search gallops.
    DEVICE u32 run_length(u32 first) const {
        u64 key = (*this)[first];
        u64 known = 1;
        auto holds = [&](u32 length) { return (*this)[first + length - 1] == key; };
        while (2 * known <= count - first && holds(2 * known)) {
            known *= 2;
        }
        return last_where(known, min<u64>(2 * known - 1, count - first), holds);
    }
};

// A row in its table, in device or host memory. That of an invalid key has no bytes.
struct BackingRow {
    u8* data;
    u32 bytes;
    u32 location;
    u32 table;
};

STRUCT(BackingTable);

STRUCT(FbgemmTables);

// The numbers of FBGEMM's `SparseType`. FP8 is 6.
enum SparseType : u32 { SPARSE_FP32, SPARSE_FP16, SPARSE_INT8, SPARSE_INT4, SPARSE_INT2, SPARSE_BF16 };

DEVICE u32 element_bits(u32 type) {
    switch (type) {
    case SPARSE_FP32:
        return 32;
    case SPARSE_FP16:
    case SPARSE_BF16:
        return 16;
    case SPARSE_INT4:
        return 4;
    case SPARSE_INT2:
        return 2;
    default:
        return 8;
    }
}

struct Backing {
    FIELDS(Backing);

    DEVICE BackingRow row(u64 key) const {
        if (key >= total_rows) {
            return {};
        }
        if (!tables) {
            return fbgemm_row(key);
        }
        u32 t = last_where(0, table_count - 1, [&](u32 i) { return tables[i].first_key <= key; });
        BackingTable table = tables[t];
        u8* buffer = table.location == Location::Device ? device : host;
        return {buffer + table.start + (key - table.first_key) * table.row_bytes, table.row_bytes, table.location, t};
    }

    DEVICE BackingRow fbgemm_row(u64 key) const {
        u32 t = fbgemm.table_of_key[key];
        if (t >= table_count) {
            return {};
        }
        u64 dim = (u32)fbgemm.dim_offsets[t + 1] - (u32)fbgemm.dim_offsets[t];
        u64 bytes = dim * fbgemm.element_bytes;
        if (fbgemm.types) {
            u32 type = fbgemm.types[t];
            // Integer rows start with a scale and a bias.
            u32 header = type >= SPARSE_INT8 && type <= SPARSE_INT2 ? 4 : 0;
            u64 unpadded = header + (dim * element_bits(type) + 7) / 8;
            bytes = (unpadded + fbgemm.row_alignment - 1) / fbgemm.row_alignment * fbgemm.row_alignment;
        }
        u64 index = key - fbgemm.first_keys[t];
        u64 start = fbgemm.starts[t];
        if (!bytes || bytes > line_bytes || start > fbgemm.host_bytes / fbgemm.element_bytes) {
            return {};
        }
        start *= fbgemm.element_bytes;
        if (index >= (fbgemm.host_bytes - start) / bytes) {
            return {};
        }
        return {host + start + index * bytes, (u32)bytes, Location::Cached, t};
    }
};

// A slot says where a batch finds a row. It is a line's index, or SPILLED plus the index of one of the batch's spill
// rows, or one of the three constants after that.
constexpr u32 SPILLED = 1u << 31;
constexpr u32 IN_BACKING = ~0u;
constexpr u32 NO_SLOT = ~0u - 1;
constexpr u32 MISSED = ~0u - 2;  // until `cache_list` has given the row a slot

struct Lines {
    FIELDS(Lines);

    DEVICE u8* row(u32 line) const { return rows + (u64)line * line_bytes; }
    DEVICE bool is_dirty(u32 line) const { return dirty ? dirty[line] : always_dirty; }

    // The hash that `lxu_cache_slot` promises.
    DEVICE u32 set_of(u64 key) const { return murmur_finish(key) % sets; }

    // The line with this key, or NO_SLOT.
    DEVICE u32 find(u64 key) const {
        if (!sets) {
            return NO_SLOT;
        }
        u32 first = set_of(key) * ways;
        u32 found = NO_SLOT;
#pragma unroll 8
        for (u32 way = 0; way < ways; ++way) {
            if (tags[first + way] == (i64)key) {
                found = first + way;
            }
        }
        return found;
    }
};

STRUCT(Cache);
STRUCT(Miss);

// In a miss's bytes: the row was copied from the batch whose write-back is pending, and needs no fetch.
constexpr u32 FORWARDED = 1u << 31;

STRUCT(PinnedCounts);

struct PinnedRows {
    FIELDS(PinnedRows);

    DEVICE u8* row(const Lines& lines, u32 slot, u8* backing) const {
        if (slot < SPILLED) {
            return lines.row(slot);
        }
        return slot == IN_BACKING ? backing : spill + (u64)(slot - SPILLED) * spill_row_bytes;
    }
};

struct Counters {
    FIELDS(Counters);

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

// The lanes that copy a row together, 16 bytes each.
DEVICE u32 lanes_per_row(u32 max_row_bytes) {
    u32 lanes = 1;
    while (lanes < 32 && 16 * lanes < max_row_bytes) {
        lanes *= 2;
    }
    return lanes;
}

// The bytes of the widest vector access that a copy's alignment allows.
DEVICE u32 vector_bytes(const u8* from, const u8* to, u32 bytes) {
    u32 low_bits = (u32)((u64)from | (u64)to) | bytes | 16;
    return low_bits & (0 - low_bits);
}

// Each lane names one copy, and its group of lanes does those one after another, coalesced. The results are visible to
// the warp on return. The whole warp calls this.
DEVICE void copy_rows(const u8* own_from, u8* own_to, u32 own_bytes, u32 max_row_bytes) {
    u32 lanes = lanes_per_row(max_row_bytes);
    u32 rank = lane_id() & (lanes - 1);
    if (own_from == own_to) {
        own_bytes = 0;
    }
    if (!warp_ballot(own_bytes)) {
        return;
    }
    for (u32 i = 0; i < lanes; ++i) {
        u32 owner = lane_id() - rank + i;
        u32 bytes = shuffle(own_bytes, owner);
        if (!warp_ballot(bytes)) {
            continue;
        }
        u8* from = (u8*)shuffle((u64)own_from, owner);
        u8* to = (u8*)shuffle((u64)own_to, owner);
        u32 vector = vector_bytes(from, to, bytes);
        for (u32 offset = rank * vector; offset < bytes; offset += lanes * vector) {
            store_vec128(in_global(to) + offset, vector, load_vec128(in_global(from) + offset, vector));
        }
    }
    sync_warp(ALL_LANES);
}

// A grid-stride loop over `count` items that keeps warps converged: past the end, lanes get larger numbers.
template <class Visit> DEVICE void in_whole_warps(u64 count, Visit visit) {
    for (u64 i = grid_thread(THREADS); i - lane_id() < count; i += grid_size(THREADS)) {
        visit(i);
    }
}

// Writes the dirty lines back.
DEVICE void flush_lines(const Cache& cache) {
    u64 count = (u64)cache.lines.sets * cache.lines.ways;
    in_whole_warps(count, [&](u64 line) {
        BackingRow backing =
            line < count && cache.lines.is_dirty(line) ? cache.backing.row(cache.lines.tags[line]) : BackingRow{};
        if (backing.bytes && cache.lines.dirty) {
            cache.lines.dirty[line] = 0;
        }
        copy_rows(cache.lines.row(line), backing.data, backing.location == Location::Cached ? backing.bytes : 0,
                  cache.lines.line_bytes);
    });
}
