// The first kernel of an update: sums the gradients of each row and applies the optimizer to it.
//
// A block takes a tile of the sorted lookups, so that no skew can unbalance the work. First a thread per lookup works
// out the addresses of its gradient and its row. Then each group of lanes walks an equal chunk of the tile, and applies
// the optimizer wherever a row's lookups end. A row that crosses chunks is finished through shared memory by the group
// that it starts in; one that crosses tiles leaves partial sums for the second kernel. All sums have a fixed order and
// there are no atomics. DRAM's bandwidth is the limit for distinct rows, L2's for hot ones, and issue rate for a mix.
//
// A lane has four vectors of four columns, which keeps enough loads in flight. It also makes groups narrow, so that one
// instruction serves several rows: with a warp per row, issue rate is the limit. A row's size class is the least n
// with 64 * 2^n >= dim, and a tile is walked once per class in it. A group has 4 * 2^n lanes, at most 32, and in class
// 4 a lane has eight vectors. Rows are held in registers if they can be, and else read from memory at each pass, with
// the same order of sums.
#pragma once
#include "lanes.cuh"
#include "update.cuh"

// Unaligned accesses make four times the code, which for eight vectors would take many seconds to compile.
constexpr u32 IN_REGISTERS = DIM_RANGES & (ALIGNED == 1 ? UP_TO_512 | UP_TO_1024 : UP_TO_512);
constexpr u32 MAX_VECTORS = IN_REGISTERS & UP_TO_1024 ? 8 : 4;

// Whether a row needs few registers beside its weights.
constexpr bool IS_LEAN = ALIGNED == 1 && PLAIN && ELEMENT_STATES == 0 && MAX_VECTORS == 4 && TABLE_TYPE != U8;
// Rows that may leave lanes idle gain more from occupancy. They are prefetched, and loaded into the gradient's
// registers.
constexpr bool LOADS_ROWS_LATE = IS_LEAN && !FILLS_LANES;

CONSTEXPR u32 size_class_of(u32 dim) { return (dim > 64) + (dim > 128) + (dim > 256) + (dim > 512) + (dim > 1024); }

// One sorted lookup.
struct alignas(16) TileEntry {
    const u8* gradient;
    float scale;
    u32 flags;
};

// The low bits of the flags are one more than the row's size class, or zero for a lookup that means no row.
// The high bits are the number of gradient elements to read.
constexpr u32 CLASS_MASK = 15;
constexpr u32 STARTS_ROW = 16;
constexpr u32 ENDS_ROW = 32;
constexpr u32 DIM_SHIFT = 6;

// Instead of the lookup that ends a row.
constexpr u32 NO_END = ~0u;

// A block's shared memory.
struct Tile {
    TileEntry entries[MAX_TILE_SIZE];
    RowRef rows[MAX_TILE_SIZE];  // only the dim, unless the lookup ends its row
    // The sum of each group's lookups that continue the row before its chunk, and the lookup that ends it.
    FourWords heads[MAX_VECTORS][THREADS];
    u32 head_ends[THREADS];
    Settings settings;
    u32 size_classes[THREADS / WARP];  // a bit for each that occurs among a warp's lookups
    u32 ends_rows[THREADS / WARP];     // zero only if none of a warp's lookups does
    u32 id;

    // Zero for a lookup of another class.
    DEVICE u32 flags(u32 at, u32 size_class) const {
        return (entries[at].flags & CLASS_MASK) == size_class + 1 ? entries[at].flags : 0;
    }
};

// What a thread reads of one sorted lookup.
struct SortedLookup {
    Key key;
    u32 flags;
    GradientRow gradient;
};

constexpr u32 LOOKUPS_PER_THREAD = MAX_TILE_SIZE / THREADS;

// In the tile, that of this thread's first lookup. Its others follow a warp's width apart.
DEVICE u32 first_lookup(const UpdateParams& p) {
    return thread_id() / WARP * WARP * (p.tile_size / THREADS) + lane_id();
}

// No load here is behind a branch, so that all of a stage are in flight together.
DEVICE void load_lookups(const UpdateParams& p, u32 first, SortedLookup (&lookups)[LOOKUPS_PER_THREAD]) {
    u32 positions[LOOKUPS_PER_THREAD];
#pragma unroll
    for (u32 i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        u32 at = first + i * WARP;
        Key key = p.key(at);
        positions[i] = at < p.saved.lookups ? p.saved.positions[at] : ~0u;
        lookups[i].key = key;
        lookups[i].flags = (p.key(at - 1) != key ? STARTS_ROW : 0) | (p.key(at + 1) != key ? ENDS_ROW : 0);
    }
#pragma unroll
    for (u32 i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        bool exists = positions[i] < p.saved.gradient_row_count;
        lookups[i].gradient = exists ? p.saved.gradient_rows[positions[i]] : GradientRow{~0ull};
    }
}

// The table of the warp's first key, which is nearly always that of its others. The whole warp calls this.
DEVICE u32 likely_table(const UpdateParams& p, Key own) {
    Key key = shuffle(own, 0);
    return last_where_in_warp(0, p.table_count - 1, [&](u32 t) { return (Key)p.tables[t].first_row <= key; });
}

// Fills entry `i` of the tile and its row, from the sorted lookup `at`. Returns the bit of its size class.
DEVICE u32 fill_entry(const UpdateParams& p, Tile& tile, u32 i, u32 at, const SortedLookup& lookup, u32 table,
                      const RoundingState& rounding) {
    if (!p.means_row(lookup.key)) {
        tile.entries[i] = {};
        return 0;
    }
    u32 dim = DIM;
    if (!DIM || lookup.flags & ENDS_ROW) {
        if (lookup.key - (Key)p.tables[table].first_row >= (Key)p.tables[table].rows) {
            table = p.table_of(lookup.key);
        }
        dim = DIM ? DIM : (u32)p.tables[table].dim;
        if (lookup.flags & ENDS_ROW) {
            tile.rows[i] = p.row_ref(table, lookup.key, at, rounding.seed());
        }
    }
    tile.rows[i].dim = dim;
    u32 size_class = size_class_of(dim);
    u64 start = lookup.gradient.start;
    // Only a `Saved` that no forward call made can name a gradient that is not there.
    bool found = !(p.aligned() && start % 4) && p.gradient.locate(start, dim);
    tile.entries[i] = {p.gradient.data + start * size_of(p.gradient_type()), lookup.gradient.scale,
                       (size_class + 1) | lookup.flags | (found ? dim << DIM_SHIFT : 0)};
    return 1 << size_class;
}

// Fills the tile, unless the batch is refused. The whole block calls this.
DEVICE bool load_tile(const UpdateParams& p, Tile& tile) {
    u32 id = p.tile_order ? p.tile_order[block_id()] : block_id();
    bool refused = p.saved.header->refused;
    RoundingState rounding = p.rounding_state();
    SortedLookup lookups[LOOKUPS_PER_THREAD];
    u32 first = first_lookup(p);
    load_lookups(p, id * p.tile_size + first, lookups);
    if (thread_id() == 0) {
        tile.settings = p.settings.current(p.state.progress.hyper);
        tile.id = id;
        p.skipped[id] = 0;
    }
    if (refused) {
        return false;
    }
    static_assert(LOOKUPS_PER_THREAD == 2, "the lookups take turns in the first one's registers");
    bool ends_rows = warp_ballot((lookups[0].flags | lookups[1].flags) & ENDS_ROW);
    u32 table = !DIM || ends_rows ? likely_table(p, lookups[0].key) : 0;
    u32 size_classes = 0;
#pragma unroll 1
    for (u32 turn = 0; turn < p.tile_size / THREADS; ++turn) {
        u32 i = first + turn * WARP;
        size_classes |= fill_entry(p, tile, i, id * p.tile_size + i, lookups[0], table, rounding);
        lookups[0] = lookups[1];
    }
    for (u32 distance = 1; !DIM && distance < WARP; distance *= 2) {
        size_classes |= shfl_xor(ALL_LANES, size_classes, distance);
    }
    if (lane_id() == 0) {
        tile.ends_rows[thread_id() / WARP] = ends_rows;
        tile.size_classes[thread_id() / WARP] = size_classes;
    }
    sync_block();
    return true;
}

DEVICE Raw<4> load_gradient(const UpdateParams& p, const Step& step, const TileEntry& entry, u32 column) {
    u32 type = p.gradient_type();
    u32 dim = entry.flags >> DIM_SHIFT;
    const u8* from = in_global(entry.gradient) + column * size_of(type);
    return load_vector<4>(from, type, step.aligned, columns_left(dim, column));
}

DEVICE void add_scaled(const UpdateParams& p, Floats<4>& sum, const Raw<4>& gradient, float scale) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        sum[i] = fma(gradient.get(p.gradient_type(), i), scale, sum[i]);
    }
}

// One group's walk over its chunk, for rows of which a lane holds VECTORS vectors in registers.
template <u32 VECTORS> struct ChunkReduction {
    const UpdateParams& p;
    const Step& step;
    Tile& tile;
    u32 size_class;
    Group group;
    Floats<4> sum[VECTORS];

    struct LoadedRow {
        RowVector vectors[VECTORS];
        RowScalars scalars;
    };

    DEVICE u32 column(u32 vector) const { return 4 * (vector * group.lanes + group.rank()); }

    DEVICE void clear() {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            sum[v] = {};
        }
    }

    DEVICE RowRef row_if(bool wanted, u32 at) const {
        RowRef row = tile.rows[at];
        row.dim = !wanted ? 0 : DIM ? DIM : row.dim;
        return row;
    }

    DEVICE void load_row(const RowRef& row, LoadedRow& loaded) const {
        loaded.scalars = row.dim ? RowScalars::load(step, row) : RowScalars{};
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            loaded.vectors[v].load(step, row, column(v));
        }
    }

    DEVICE void prefetch_row(const RowRef& row) const {
        if (!row.dim) {
            return;
        }
        u32 byte = 64 * group.rank();
        if (byte < row.dim * element_size(step.table_type)) {
            prefetch(row.weights + byte);
        }
        if (step.has_row_state) {
            prefetch(row.slot(Slot::Momentum1));
        }
    }

    // Zeroes the `dim` of a row whose gradient is not finite. The whole warp calls this.
    DEVICE void skip_unless_finite(RowRef& row, const LoadedRow& loaded) const {
        // A product tests two elements at once. It can overflow, so the rare path looks at each.
        float probes[2] = {};
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            probes[0] = fma(sum[v][0], sum[v][1], probes[0]);
            probes[1] = fma(sum[v][2], sum[v][3], probes[1]);
        }
        if (!warp_ballot(row.dim && !is_finite(probes[0] + probes[1]))) {
            return;
        }
        if (is_finite(RegisterVectors<VECTORS>{sum, loaded.vectors, group, row.dim}, group)) {
            return;
        }
        row.dim = 0;
        if (group.rank() == 0) {
            atomic_add(p.skipped + tile.id, 1u);
        }
    }

    DEVICE void store_head(u32 end) const {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            store_vector(&tile.heads[v][thread_id()], F32, true, 4, sum[v]);
        }
        tile.head_ends[thread_id()] = end;
    }

    // Adds the heads from the one of `thread` on, up to the first that ends its row. Returns where it does.
    DEVICE u32 add_heads(u32 thread) {
        for (; thread < THREADS; thread += group.lanes) {
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                add(sum[v], load_floats<4>(&tile.heads[v][thread], F32, true, 4));
            }
            if (tile.head_ends[thread] != NO_END) {
                return tile.head_ends[thread];
            }
        }
        return NO_END;
    }

    DEVICE void store_partial(float* partials, u32 dim) const {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            store_vector(p.partial(partials, tile.id, column(v)), F32, true, (i32)(dim - column(v)), sum[v]);
        }
    }

    // Hands on or takes over the sum of a row that is still open after the chunk. Returns the row's last lookup, if the
    // sum is now complete. The whole block calls this.
    DEVICE u32 finish_chunk(bool row_is_open, bool in_head, u32 last) {
        if (in_head) {
            store_head(NO_END);
        }
        sync_block();
        if (in_head || !row_is_open) {
            return NO_END;
        }
        u32 end = add_heads(thread_id() + group.lanes);
        if (end == NO_END) {
            store_partial(p.tails, tile.rows[last].dim);
        }
        return end;
    }

    // The lookup `at`, without flags if it has another class.
    DEVICE TileEntry entry_at(u32 at) const {
        TileEntry entry = tile.entries[at];
        if (!DIM && (entry.flags & CLASS_MASK) != size_class + 1) {
            entry.flags = 0;
            entry.scale = 0;
        }
        return entry;
    }

    // Leaves the vectors beyond the row's dim as they are, so that a loop over one row zeroes them only once.
    DEVICE void load_gradients(const TileEntry& entry, Raw<4> (&gradients)[VECTORS]) const {
        u32 type = p.gradient_type();
        const u8* from = in_global(entry.gradient) + column(0) * size_of(type);
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            i32 count = columns_left(entry.flags >> DIM_SHIFT, column(v));
            if (count > 0) {
                gradients[v] = load_vector<4>(from + 4 * v * group.lanes * size_of(type), type, step.aligned, count);
            }
        }
    }

    DEVICE void add_gradients(const TileEntry& entry, const Raw<4> (&gradients)[VECTORS]) {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            add_scaled(p, sum[v], gradients[v], entry.scale);
        }
    }

    // Adds the chunk's lookups from the `done`th on, up to one at which some group of the warp ends a row.
    DEVICE void add_until_end(u32 first, u32 chunk_size, u32& done) {
        Raw<4> gradients[VECTORS] = {};
#pragma unroll 1
        for (; done < chunk_size; ++done) {
            TileEntry entry = entry_at(first + done);
            if (warp_ballot(entry.flags & ENDS_ROW)) {
                return;
            }
            load_gradients(entry, gradients);
            add_gradients(entry, gradients);
        }
    }

    // Adds a chunk in which no row ends. A hot row is bound by L2's latency, so this keeps more loads in flight.
    DEVICE void add_chunk(u32 first, u32 chunk_size) {
        constexpr u32 IN_FLIGHT = 2;
        Raw<4> gradients[IN_FLIGHT][VECTORS] = {};
#pragma unroll 1
        for (u32 done = 0; done < chunk_size; done += IN_FLIGHT) {
            TileEntry entries[IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                entries[i] = entry_at(first + done + i);
                load_gradients(entries[i], gradients[i]);
            }
#pragma unroll
            for (u32 i = 0; i < IN_FLIGHT; ++i) {
                add_gradients(entries[i], gradients[i]);
            }
        }
    }

    // The whole block calls this.
    DEVICE void run() {
        u32 chunk_size = p.tile_size / THREADS * group.lanes;
        u32 first = (thread_id() - group.rank()) * (p.tile_size / THREADS);
        u32 last = first + chunk_size - 1;
        // Whether the current row began before this chunk.
        bool in_head = tile.flags(first, size_class) && !(tile.flags(first, size_class) & STARTS_ROW);
        clear();
        u32 done = 0;
        // A warp has filled the entries of its own groups' chunks. With several dims, the registers do not suffice.
        if (DIM && !warp_ballot(tile.ends_rows[thread_id() / WARP])) {
            add_chunk(first, chunk_size);
            done = chunk_size;
        }
        // The extra iteration finishes the row that the chunk ends inside, so that the optimizer's code is there once.
#pragma unroll 1
        for (; done <= chunk_size; ++done) {
            add_until_end(first, chunk_size, done);
            u32 end = first + done;
            TileEntry entry = entry_at(min(end, last));
            bool ends_row = entry.flags & ENDS_ROW;
            if (done == chunk_size) {
                end = finish_chunk(entry.flags && !ends_row, in_head, last);
                ends_row = end != NO_END;
                if (!warp_ballot(ends_row)) {
                    break;
                }
                entry.flags = 0;
                entry.scale = 0;
            }

            // The row's loads are in flight together with the gradient's.
            RowRef row = row_if(ends_row && !in_head, ends_row ? end : 0);
            LoadedRow loaded;
            if (LOADS_ROWS_LATE) {
                prefetch_row(row);
            } else {
                load_row(row, loaded);
                // Without this the compiler may put some of them after the first use of a gradient.
                sync_warp(ALL_LANES);
            }
            Raw<4> gradients[VECTORS] = {};
            load_gradients(entry, gradients);
            add_gradients(entry, gradients);
            if (LOADS_ROWS_LATE) {
                load_row(row, loaded);
            }
            if (p.optimizer() != OptimizerKind::StoreGradient) {
                skip_unless_finite(row, loaded);
            }
            apply_optimizer(p.optimizer(), step, row, group, loaded.scalars,
                            RegisterVectors<VECTORS>{sum, loaded.vectors, group, row.dim});
            if (ends_row && in_head) {
                store_head(end);
            }
            if (ends_row) {
                clear();
                in_head = false;
            }
        }
        // The last group has no heads after it to add, so it takes the row that the tile starts inside.
        if (last == p.tile_size - 1 && tile.flags(0, size_class) && !(tile.flags(0, size_class) & STARTS_ROW)) {
            clear();
            add_heads(group.rank());
            store_partial(p.heads, tile.rows[0].dim);
        }
    }
};

// For rows of any dim: a group takes the rows that start in its chunk, and sums their gradients again at each pass.
DEVICE void reduce_from_memory(const UpdateParams& p, const Step& step, const Tile& tile, u32 size_class, Group group) {
    u32 chunk_size = p.tile_size / THREADS * group.lanes;
    u32 first = (thread_id() - group.rank()) * (p.tile_size / THREADS);
    for (u32 start = first; start < first + chunk_size; ++start) {
        u32 flags = tile.flags(start, size_class);
        u32 last = start;
        if (!flags || !(flags & STARTS_ROW || start == 0)) {
            continue;
        }
        while (last < p.tile_size - 1 && !(tile.entries[last].flags & ENDS_ROW)) {
            ++last;
        }
        RowRef row = tile.rows[last];
        auto grad_at = [&](u32 column) {
            Floats<4> total = {};
            Floats<4> chunk_sum = {};
            for (u32 at = start; at <= last; ++at) {
                add_scaled(p, chunk_sum, load_gradient(p, step, tile.entries[at], column), tile.entries[at].scale);
                if (at == last || ((at + 1) & (chunk_size - 1)) == 0) {
                    add(total, chunk_sum);
                    chunk_sum = {};
                }
            }
            return total;
        };
        if (flags & STARTS_ROW && tile.entries[last].flags & ENDS_ROW) {
            if (!update_from_memory(p, step, row, group, grad_at) && group.rank() == 0) {
                atomic_add(p.skipped + tile.id, 1u);
            }
            continue;
        }
        for (u32 column = 4 * group.rank(); column < row.dim; column += 4 * group.lanes) {
            store_vector(p.partial(flags & STARTS_ROW ? p.tails : p.heads, tile.id, column), F32, true, 4,
                         grad_at(column));
        }
    }
}

DEVICE void reduce_tile(const UpdateParams& p, Tile& tile) {
    launch_dependents();
    if (!load_tile(p, tile)) {
        return;
    }
    if (grid_thread(THREADS) == 0) {
        *p.totals = {};
    }
    Step step = p.step(tile.settings);
    u32 pending = DIM ? 1 : 0;
    for (u32 warp = 0; !DIM && warp < THREADS / WARP; ++warp) {
        pending |= tile.size_classes[warp];
    }
    // This shows the compiler that warps stay together.
    pending = DIM ? pending : shuffle(pending, 0);
    for (u32 bit = 0; pending; ++bit) {
        if (pending & 1) {
            u32 size_class = DIM ? size_class_of(DIM) : bit;
            u32 lanes = 4 << min(size_class, 3u);
            if (IN_REGISTERS & UP_TO_512 && size_class < 4) {
                ChunkReduction<4>{p, step, tile, size_class, Group::together(lanes)}.run();
            } else if (IN_REGISTERS & UP_TO_1024 && size_class == 4) {
                ChunkReduction<MAX_VECTORS>{p, step, tile, size_class, Group::together(32)}.run();
            } else if (DIM_RANGES != IN_REGISTERS) {
                reduce_from_memory(p, step, tile, size_class, Group::apart(lanes));
            }
            if (pending > 1) {
                sync_block();
            }
        }
        pending /= 2;
    }
}
