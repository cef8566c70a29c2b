// The hash table of rows. `params.rs` explains the fields, and `cpu.rs` is the twin of each kernel.
//
// A thread takes a distinct key in a grid-stride loop, and DRAM's latency is the limit: a search reads a cell of the
// index and then one sector, the slot's entry. A whole warp initialises or copies a row. Keys are distinct, and no
// kernel both searches and inserts, so an insertion is one compare-and-swap and no thread waits for another. Which slot
// a row gets depends on the order of arrival, and no result depends on that.
#include "faults.cuh"
#include "keys.cuh"
#include "scan.cuh"
#include "tbe-common/table_types.cuh"
#include "vec128.cuh"

// Its halves are read and written as keys are.
struct alignas(16) SlotEntry {
    FIELDS(SlotEntry);

    DEVICE static SlotEntry read(const SlotEntry* at) {
        Key front = read_key(at);
        Key back = read_key(&at->time);
        return {front.id, front.table, front.tag, (u64)back.id, as_float(back.table), back.tag};
    }

    DEVICE void write(SlotEntry* at) const {
        write_key(at, {id, table, stamp});
        write_key(&at->time, {(i64)time, as_bits(count), flags});
    }
};

STRUCT(TableInfo);
STRUCT(PartRows);
STRUCT(Totals);
STRUCT(GraphLimits);
STRUCT(Tally);
STRUCT(Mailbox);

DEVICE u64 row_id_of(const TableInfo& info, u32 table, i64 id) {
    return info.growing ? mix_bits(mix_bits(3, table), id) : info.first_row + id;
}

struct TableParams {
    FIELDS(TableParams);

    DEVICE u32 next_cell(u32 cell) const { return cell + 1 < index_len ? cell + 1 : 0; }

    DEVICE u32 find(u32 table, i64 id) const {
        for (u32 cell = cell_of(hash_of(table, id), index_len);; cell = next_cell(cell)) {
            u32 slot = index[cell] - 1;
            if (slot == NO_SLOT) {
                return slot;
            }
            Key held = read_key(entries + slot);
            if (held.id == id && held.table == table) {
                return slot;
            }
        }
    }

    DEVICE void insert(u32 table, i64 id, u32 slot) const {
        u32 cell = cell_of(hash_of(table, id), index_len);
        while (atomic_compare_exchange(index + cell, 0u, slot + 1)) {
            cell = next_cell(cell);
        }
    }

    DEVICE u32 free_slot(const TableInfo& info, u32 position) const {
        return info.first_slot + (free[info.first_slot + position] ^ position);
    }

    DEVICE u32 part_bytes(const TableInfo& info, u32 part) const {
        return parts[part].element_bytes * (parts[part].per_element ? info.dim + parts[part].parameters : 1);
    }

    DEVICE u8* row(const TableInfo& info, u32 part, u32 slot) const {
        u64 element = parts[part].per_element ? info.class_start + (u64)(slot - info.first_slot) * info.dim : slot;
        return parts[part].data + (element + (u64)slot * parts[part].parameters) * parts[part].element_bytes;
    }

    // Writes a row that has never been updated, as `Layout::initialize` does. The whole warp calls this.
    DEVICE void initialize(u32 table, i64 id, u32 slot) const {
        TableInfo info = tables[table];
        u64 seed = info.growing ? mix_bits(info.seed, row_id_of(info, table, id)) : info.seed;
        u64 first_element = info.growing ? 0 : info.first_element + (u64)id * info.dim;
        auto value_at = [&](u32 column) {
            float uniform = (float)(u32)(mix_bits(seed, first_element + column) >> 40) * (1.0f / (1 << 23)) - 1.0f;
            return uniform * info.half_range + info.middle;
        };
        u8* weights = row(info, 0, slot);
        if (!is_byte(dtype)) {
            for (u32 column = lane_id(); column < info.dim; column += WARP) {
                float value = value_at(column);
                if (dtype == F32) {
                    ((float*)weights)[column] = value;
                } else {
                    ((u16*)weights)[column] = (u16)(dtype == F16 ? to_f16_pair(value, 0) : to_bf16_pair(value, 0));
                }
            }
        } else if (lane_id() < 32) {
            WholeRow{weights, dtype == U8 ? U8 : F8E4M3, info.dim}.fill(Group::apart(32), [&](u32 at) {
                return Floats<4>{{value_at(at), value_at(at + 1), value_at(at + 2), value_at(at + 3)}};
            });
        }
        for (u32 part = 1; part < part_count; ++part) {
            u8* state = row(info, part, slot);
            u32 size = parts[part].element_bytes;
            for (u32 offset = lane_id() * size; offset < part_bytes(info, part); offset += WARP * size) {
                store_vec128(state + offset, size, {});
            }
        }
    }

    DEVICE u64 all_placed() const {
        u64 sum = 0;
        for (u32 number = 0; number < class_count; ++number) {
            sum += placed[number];
        }
        return sum;
    }
};

struct Sketch {
    FIELDS(Sketch);

    DEVICE u32 epoch_length() const { return max(len / CELLS_PER_SIGHTING, 1u); }
    DEVICE u32 epoch() const { return (u32)min<u64>(*sightings / epoch_length(), ~0u >> COUNT_BITS); }

    DEVICE u32* cell(const Key& key, u32 number) const {
        return cells + cell_of(mix_bits(hash_of(key.table, key.id), number + 1), len);
    }

    DEVICE u32 count(const Key& key, u32 now) const {
        u32 least = ~0u;
#pragma unroll
        for (u32 number = 0; number < SKETCH_HASHES; ++number) {
            u32 held = *cell(key, number);
            least = min(least, (held >> COUNT_BITS) + 1 >= now ? held & ((1 << COUNT_BITS) - 1) : 0);
        }
        return least;
    }

    // A cell keeps any larger count that is still valid, whatever the order of the threads.
    DEVICE void raise(const Key& key, u32 now, u32 count) const {
        for (u32 number = 0; number < SKETCH_HASHES; ++number) {
            u32* at = cell(key, number);
            u32 held = atomic_max(at, now << COUNT_BITS | count);
            if ((held >> COUNT_BITS) + 1 == now) {
                atomic_max(at, now << COUNT_BITS | (held & ((1 << COUNT_BITS) - 1)));
            }
        }
    }
};

STRUCT(BatchJob);

// Searches for each key. Those that miss and need a row take a position among the free slots of their class.
KERNEL(hash_find, 8) {
    const TableParams& table = p.table;
    u32 count = p.distinct.header->count;
    u32 epoch = p.sketch.threshold ? p.sketch.epoch() : 0;
    if (grid_thread(THREADS) == 0) {
        table.tally->epoch = epoch;
        if (p.in_graph) {
            const volatile GraphLimits& limits = p.mailbox->limits;
            table.tally->limits = {limits.max_created, limits.lacking};
        }
    }
    for_whole_warps(count, [&](u32 i) {
        Key key = {};
        u32 found = NO_SLOT;
        if (i < count) {
            key = read_key(p.distinct.keys + i);
            found = table.find(key.table, key.id);
        }
        if (found != NO_SLOT && p.stamps) {
            table.entries[found].stamp = p.tick;
        }
        bool misses = i < count && found == NO_SLOT;
        u32 sightings = misses && p.sketch.threshold ? p.sketch.count(key, epoch) + 1 : 0;
        bool is_placed = misses && sightings >= p.sketch.threshold;
        u32 at = take_ticket(&table.tally->missed, 0, misses);
        if (misses && p.missed) {
            write_key(p.missed + at, {key.id, key.table, is_placed});
        }
        u32 position = take_ticket(table.placed, is_placed ? table.tables[key.table].class_number : 0, is_placed);
        if (i < count) {
            p.found[i] = !misses ? found : is_placed ? NEW | position : UNADMITTED | sightings;
        }
    });
}

STRUCT(PlaceParams);

// Whether the search's misses can have new rows. `describe_refusal` in `gpu.rs` explains the reports.
DEVICE bool accepts_misses(const BatchJob& job, const FaultSink& sink, bool reports) {
    const TableParams& table = job.table;
    const Tally& tally = *table.tally;
    auto refuse = [&](u32 reason, u64 rows, u64 limit) {
        if (reports) {
            sink.report(reason, (i64)rows, (i64)limit, 0);
        }
        return false;
    };
    if (tally.missed && tally.limits.lacking) {
        return refuse(Refusal::RowsInStore, tally.missed, tally.limits.lacking);
    }
    for (u32 number = 0; number < table.class_count; ++number) {
        u64 room = table.capacities[number] - table.used[number];
        if (table.placed[number] > room) {
            return refuse(Refusal::NoSlots, table.placed[number], room);
        }
    }
    u64 room = tally.limits.max_created - min(tally.limits.max_created, table.totals->created);
    if (job.in_graph && job.is_update && table.all_placed() > room) {
        return refuse(Refusal::StoreAtLimit, table.all_placed(), room);
    }
    return true;
}

// Initialises the misses in free slots, which stay free until a commit, and writes each key's target.
KERNEL(hash_place, 4) {
    const BatchJob& job = p.job;
    const TableParams& table = job.table;
    KeyCount header = *job.distinct.header;
    bool is_first = grid_thread(THREADS) == 0;
    bool is_refused = (job.is_update && header.refused) || !accepts_misses(job, p.sink, is_first);
    if (is_first) {
        table.tally->refused = is_refused;
        // The update of a lookup that got no rows must not happen either.
        if (is_refused && !job.is_update) {
            job.distinct.header->refused = 1;
        }
        if (job.is_counted) {
            table.totals->hits += header.count - table.tally->missed - job.fetched;
            table.totals->misses += job.has_asked_store ? 0 : table.tally->missed;
        }
    }
    for_whole_warps(header.count, [&](u32 i) {
        Key key = {};
        u32 slot = NO_SLOT;
        bool is_new = false;
        if (i < header.count) {
            key = read_key(job.distinct.keys + i);
            const TableInfo& info = table.tables[key.table];
            u32 found = is_refused ? UNADMITTED : job.found[i];
            is_new = found & NEW;
            if (is_new) {
                slot = table.free_slot(info, (u32)table.used[info.class_number] + (found & ~NEW));
            } else if (!(found & UNADMITTED)) {
                slot = found;
            }
            if (is_new && table.row_ids) {
                table.row_ids[slot] = row_id_of(info, key.table, key.id);
            }
            if (job.is_update) {
                job.targets[i] = (i32)slot;
            } else {
                job.found[i] = slot;
                job.targets[key.tag] = slot == NO_SLOT ? -1 : (i32)(slot - info.first_slot);
            }
        }
        for (Lanes waiting = warp_ballot(is_new); waiting; waiting &= waiting - 1) {
            u32 lane = first_lane(waiting);
            u32 of_table = shuffle(key.table, lane);
            i64 id = (i64)shuffle((u64)key.id, lane);
            table.initialize(of_table, id, shuffle(slot, lane));
        }
    });
}

// One thread does this for a commit.
DEVICE void count_update(const BatchJob& job) {
    const TableParams& table = job.table;
    if (!*job.refused) {
        u64 created = table.all_placed();
        for (u32 number = 0; number < table.class_count; ++number) {
            table.used[number] += table.placed[number];
        }
        table.totals->created += created;
        table.totals->replays += job.in_graph;
        if (job.sketch.threshold) {
            *job.sketch.sightings += min<u64>(table.tally->missed - created, job.sketch.epoch_length());
        }
    }
    if (!job.in_graph) {
        *(volatile u64*)&job.mailbox->unused = job.allowed - min(job.allowed, table.totals->created);
    }
}

// After an update: its new rows come to exist, all get their usage, and the ids that wait for admission are counted.
KERNEL(hash_commit, 8) {
    const TableParams& table = p.table;
    if (grid_thread(THREADS) == 0) {
        count_update(p);
    }
    u32 count = *p.refused ? 0 : p.distinct.header->count;
    u32 flags = LIVE | DIRTY | (p.in_graph ? REPLAYED : 0);
    for_whole_warps(count, [&](u32 i) {
        u32 slot = i < count ? (u32)p.targets[i] : NO_SLOT;
        Key key = {};
        bool is_new = false;
        if (slot != NO_SLOT) {
            SlotEntry entry = SlotEntry::read(table.entries + slot);
            is_new = !(entry.flags & LIVE);
            if (is_new) {
                key = p.distinct.keys[i];
                entry = {key.id, key.table};
                table.insert(key.table, key.id, slot);
            }
            u32 uses = min<u32>((entry.flags >> USES_SHIFT) + 1, MAX_USES);
            entry.stamp = p.tick;
            entry.time = p.time;
            entry.count += p.count_per_update;
            entry.flags = uses << USES_SHIFT | (entry.flags & STORED) | flags;
            entry.write(table.entries + slot);
        } else if (i < count) {
            p.sketch.raise(p.distinct.keys[i], table.tally->epoch, p.found[i] & ~UNADMITTED);
        }
        take_ticket(table.unstored, key.table, is_new);
    });
}

// Fills an empty index.
KERNEL(hash_reindex, 8) {
    for (u64 slot = grid_thread(THREADS); slot < p.slots; slot += grid_size(THREADS)) {
        SlotEntry entry = p.entries[slot];
        if (entry.flags & LIVE) {
            p.insert(entry.table, entry.id, (u32)slot);
        }
    }
}

struct VictimJob {
    FIELDS(VictimJob);

    DEVICE u32 slot(u32 i) const { return first + (start + i < len ? start + i : start + i - len); }

    DEVICE u32 grade(u32 i) const {
        SlotEntry entry = SlotEntry::read(entries + slot(i));
        u32 age = tick - entry.stamp;
        if (!(entry.flags & LIVE) || age < min_age) {
            return 0;
        }
        float chance = as_float(as_bits(1.0f) | (u32)(mix_bits(tick, entry.id) >> 41));
        float coldness = ((float)age + AGE_OFFSET) * chance / (float)max(entry.flags >> USES_SHIFT, 1u);
        return min<u32>((as_bits(coldness) - as_bits(1.0f)) >> 20, GRADES - 1);
    }
};

static_assert(GRADES == THREADS, "a thread looks after a grade");

KERNEL(hash_grade_rows, 8) {
    SHARED u32 histogram[GRADES];
    histogram[thread_id()] = 0;
    sync_block();
    for (u64 i = grid_thread(THREADS); i < p.size; i += grid_size(THREADS)) {
        atomic_add(histogram + p.grade((u32)i), 1u);
    }
    sync_block();
    if (histogram[thread_id()]) {
        atomic_add(p.histogram + thread_id(), histogram[thread_id()]);
    }
}

// Lists all rows above the grade at which there are enough, and then those of that grade which arrive first.
KERNEL(hash_list_victims, 8) {
    SHARED u32 scan_storage[THREADS / WARP];
    SHARED u32 last_grade;
    SHARED u32 above_last;
    u32 own_grade = GRADES - 1 - thread_id();
    u32 of_grade = own_grade > 0 ? p.histogram[own_grade] : 0;
    BlockScan<u32> colder = sum_block<THREADS>(of_grade, scan_storage);
    u32 count = min(p.wanted, colder.total);
    if (colder.exclusive < count && colder.exclusive + of_grade >= count) {
        last_grade = own_grade;
        above_last = colder.exclusive;
    }
    if (grid_thread(THREADS) == 0) {
        p.tally->victims = count;
    }
    sync_block();
    for_whole_warps(count > 0 ? p.size : 0, [&](u32 i) {
        u32 grade = i < p.size ? p.grade(i) : 0;
        bool is_last = grade == last_grade;
        u32 at = take_ticket(p.histogram + GRADES, is_last, grade >= last_grade) + (is_last ? above_last : 0);
        if (grade >= last_grade && at < count) {
            p.victims[at] = p.slot(i);
        }
    });
}

STRUCT(TransferJob);

// The whole warp calls this.
DEVICE void copy_bytes(const u8* from, u8* to, u32 bytes) {
    u32 low_bits = (u32)(u64)from | (u32)(u64)to | bytes | 16;
    u32 vector = low_bits & (0 - low_bits);
    for (u32 offset = lane_id() * vector; offset < bytes; offset += WARP * vector) {
        store_vec128(to + offset, vector, load_vec128(from + offset, vector));
    }
}

// Copies a slot's usage and parts to its record in host memory, or back. A record starts anywhere, so the warp's
// accesses are cut to the host's lines, and each lane finds the part that its word is in. The whole warp calls this.
DEVICE void copy_record(const TableParams& table, const TableInfo& info, u32 slot, u8* record, bool to_record) {
    constexpr u32 PIECES = 1 + MAX_PARTS;
    u8* starts[PIECES] = {(u8*)&table.entries[slot].time};
    u32 ends[PIECES] = {USAGE_BYTES};
    u32 low_bits = (u32)(u64)record | 4;
#pragma unroll
    for (u32 part = 0; part < MAX_PARTS; ++part) {
        bool exists = part < table.part_count;
        starts[part + 1] = exists ? table.row(info, part, slot) : nullptr;
        ends[part + 1] = ends[part] + (exists ? table.part_bytes(info, part) : 0);
        low_bits |= (u32)(u64)starts[part + 1] | ends[part + 1];
    }
    u32 word = low_bits & (0 - low_bits);
    u32 skew = (u32)(u64)record & (WARP * word - 1);
    for (u32 at = lane_id() * word; at < skew + ends[MAX_PARTS]; at += WARP * word) {
        if (at < skew) {
            continue;
        }
        u32 offset = at - skew;
        u8* own = starts[0] + offset;
#pragma unroll
        for (u32 piece = 1; piece < PIECES; ++piece) {
            own = offset >= ends[piece - 1] ? starts[piece] + (offset - ends[piece - 1]) : own;
        }
        store_vec128(to_record ? record + offset : own, word, load_vec128(to_record ? own : record + offset, word));
    }
}

DEVICE void settle(const TransferJob& job, u32 slot) {
    const TableParams& table = job.table;
    SlotEntry& entry = table.entries[slot];
    if (!(entry.flags & STORED)) {
        atomic_add(table.unstored + entry.table, ~0ull);
    }
    entry.time = entry.flags & REPLAYED ? job.time : entry.time;
    entry.flags = job.kind == TransferKind::Free ? 0 : (entry.flags & ~(DIRTY | REPLAYED)) | STORED;
    if (job.kind == TransferKind::Free) {
        const TableInfo& info = table.tables[entry.table];
        u32 position = (u32)atomic_add(table.used + info.class_number, ~0ull) - 1;
        table.free[info.first_slot + position] = (slot - info.first_slot) ^ position;
    }
}

// Returns the entry's new slot, if there is room.
DEVICE u32 insert_entry(const TableParams& table, const SlotEntry& entry) {
    const TableInfo& info = table.tables[entry.table];
    u64 position = atomic_add(table.used + info.class_number, 1ull);
    // The count never falls below the capacity again, so no position is given twice.
    if (position >= table.capacities[info.class_number]) {
        atomic_add(table.used + info.class_number, ~0ull);
        return NO_SLOT;
    }
    u32 slot = table.free_slot(info, (u32)position);
    entry.write(table.entries + slot);
    table.insert(entry.table, entry.id, slot);
    if (table.row_ids) {
        table.row_ids[slot] = row_id_of(info, entry.table, entry.id);
    }
    return slot;
}

// Does all for row `i` of a transfer but for its bytes, and returns the slot whose bytes are to be copied, if any.
DEVICE u32 transfer_entry(const TransferJob& job, u32 i) {
    const TableParams& table = job.table;
    if (job.kind == TransferKind::Settle || job.kind == TransferKind::Free) {
        u32 slot = job.slots[i];
        settle(job, slot);
        return job.records ? slot : NO_SLOT;
    }
    if (job.kind == TransferKind::Export) {
        SlotEntry entry = SlotEntry::read(table.entries + job.slots[i]);
        entry.write(job.staged + i);
        return entry.flags & DIRTY ? job.slots[i] : NO_SLOT;
    }
    SlotEntry entry = SlotEntry::read(job.staged + i);
    if (!entry.flags) {
        return NO_SLOT;
    }
    if (job.kind == TransferKind::Insert) {
        return insert_entry(table, entry);
    }
    u32 slot = table.find(entry.table, entry.id);
    if (slot == NO_SLOT) {
        return NO_SLOT;
    }
    job.staged[i].flags = 0;
    SlotEntry& own = table.entries[slot];
    if (job.kind == TransferKind::Replace) {
        own.time = entry.time;
        own.count = entry.count;
        own.flags = entry.flags;
        return slot;
    }
    float largest = as_float(0x7F7FFFFF);
    own.count = clamp(own.count + entry.count, -largest, largest);
    own.flags |= DIRTY;
    return NO_SLOT;
}

// The first lanes of a warp take a row each, and the warp then copies those rows one after another. They are in host
// memory, so PCIe's bandwidth is the limit.
KERNEL(hash_transfer, 4) {
    const TableParams& table = p.table;
    u64 step = grid_size(THREADS) / WARP * ROWS_PER_WARP;
    for (u64 first = grid_thread(THREADS) / WARP * ROWS_PER_WARP; first < p.count; first += step) {
        bool has_row = lane_id() < ROWS_PER_WARP && first + lane_id() < p.count;
        u64 own_record = has_row && p.records ? p.records[first + lane_id()] : 0;
        u32 own_slot = has_row ? transfer_entry(p, (u32)first + lane_id()) : NO_SLOT;
        u32 own_table = own_slot != NO_SLOT ? table.entries[own_slot].table : 0;
        // Other lanes copy the entries' usage.
        sync_warp(ALL_LANES);
        bool has_bytes = own_slot != NO_SLOT && (own_record || !p.records);
        for (Lanes waiting = warp_ballot(has_bytes); waiting; waiting &= waiting - 1) {
            u32 lane = first_lane(waiting);
            const TableInfo& info = table.tables[shuffle(own_table, lane)];
            u32 slot = shuffle(own_slot, lane);
            if (p.records) {
                copy_record(table, info, slot, (u8*)shuffle(own_record, lane), p.kind != TransferKind::Insert);
                continue;
            }
            u8* staged = p.bytes + (first + lane) * p.stride;
            for (u32 part = 0; part < table.part_count; ++part) {
                u8* own = table.row(info, part, slot);
                bool exports = p.kind == TransferKind::Export;
                copy_bytes(exports ? own : staged, exports ? staged : own, table.part_bytes(info, part));
                staged += table.part_bytes(info, part);
            }
        }
    }
}

STRUCT(ListKeysParams);

// The keys of some slots, with their flags as tags. A warp's are one run, since they go to host memory.
KERNEL(hash_list_keys, 8) {
    for (u64 i = grid_thread(THREADS); i < p.count; i += grid_size(THREADS)) {
        SlotEntry entry = SlotEntry::read(p.entries + p.slots[i]);
        write_key(p.keys + i, {entry.id, entry.table, entry.flags});
    }
}

STRUCT(SetFloatParams);

// A copy from the host would wait for the stream.
KERNEL(hash_set_float, 1) {
    if (thread_id() == 0) {
        *p.target = p.value;
    }
}
