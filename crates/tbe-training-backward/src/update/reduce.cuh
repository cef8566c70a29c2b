// The first kernel of an update: sums the gradients of each row and applies the optimizer to it.
//
// A block takes a tile of the sorted lookups, so that no skew can unbalance the work. First a thread per lookup works
// out the addresses of its gradient and its row. Then each group of lanes walks an equal chunk of the tile, and applies
// the optimizer wherever a row's lookups end. A row that crosses chunks is finished through shared memory by the group
// that it starts in; one that crosses tiles leaves partial sums for the second kernel. All sums have a fixed order and
// there are no atomics. Memory bandwidth is the limit: DRAM's for distinct rows, L2's for hot ones.
//
// A lane has four vectors of four columns, which keeps enough loads in flight. It also makes groups narrow, so that one
// instruction serves several rows: with a warp per row, issue rate is the limit. A row's size class is the least n
// with 64 * 2^n >= dim, and a tile is walked once per class in it. A group has 4 * 2^n lanes, at most 32, and in class
// 4 a lane has eight vectors. Rows are held in registers if they can be, and else read from memory at each pass, with
// the same order of sums.
#pragma once
#include "update.cuh"

// Unaligned accesses make four times the code, which for eight vectors would take many seconds to compile.
constexpr u32 IN_REGISTERS = DIM_RANGES & (ALIGNED == 1 ? UP_TO_512 | UP_TO_1024 : UP_TO_512);
constexpr u32 MAX_VECTORS = IN_REGISTERS & UP_TO_1024 ? 8 : 4;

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

// A block's shared memory.
struct Tile {
    TileEntry entries[MAX_TILE_SIZE];
    RowRef rows[MAX_TILE_SIZE];
    // The sum of each group's lookups that continue the row before its chunk, and whether they end it.
    FourWords heads[MAX_VECTORS][THREADS];
    u32 head_ends_row[THREADS];
    Settings settings;
    u32 size_classes;  // a bit for each that occurs
    u32 id;

    // Zero for a lookup of another class.
    DEVICE u32 flags(u32 at, u32 size_class) const {
        return (entries[at].flags & CLASS_MASK) == size_class + 1 ? entries[at].flags : 0;
    }
};

// Fills the tile's entries, rows and size classes.
DEVICE void load_tile(const UpdateParams& p, const Step& step, Tile& tile, u64 rounding_seed) {
    u32 size_classes = 0;
#pragma unroll
    for (u32 i = thread_id(); i < MAX_TILE_SIZE; i += THREADS) {
        if (i >= p.tile_size) {
            break;
        }
        u32 at = tile.id * p.tile_size + i;
        u32 position = at < p.saved.lookups ? p.saved.positions[at] : 0;
        u64 key = p.saved.key(at);
        u64 previous_key = p.saved.key(at - 1);
        u64 next_key = p.saved.key(at + 1);
        TileEntry entry = {};
        if (key != p.saved.no_row) {
            GradientRow gradient =
                position < p.saved.gradient_row_count ? p.saved.gradient_rows[position] : GradientRow{~0ull};
            RowRef row = p.row_ref(key, at, rounding_seed);
            tile.rows[i] = row;
            u32 size_class = size_class_of(row.dim);
            // Only a `Saved` that no forward call made can name a gradient that is not there.
            bool found = !(step.aligned && gradient.start % 4) && p.gradient.locate(gradient.start, row.dim);
            entry.gradient = p.gradient.data + (found ? gradient.start : 0) * size_of(p.gradient_type());
            entry.scale = gradient.scale;
            entry.flags = (size_class + 1) | (previous_key != key ? STARTS_ROW : 0) | (next_key != key ? ENDS_ROW : 0) |
                          (found ? row.dim << DIM_SHIFT : 0);
            size_classes |= 1 << size_class;
        }
        tile.entries[i] = entry;
    }
    if (size_classes) {
        atomic_or(&tile.size_classes, size_classes);
    }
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
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            loaded.vectors[v].load(step, row, column(v));
        }
        loaded.scalars = row.dim ? RowScalars::load(step, row) : RowScalars{};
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

    DEVICE void store_head(bool ends_row) const {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            store_vector(&tile.heads[v][thread_id()], F32, true, 4, sum[v]);
        }
        tile.head_ends_row[thread_id()] = ends_row;
    }

    // Adds the heads from the one of `thread` on, up to the first that ends its row. False if none does.
    DEVICE bool add_heads(u32 thread) {
        for (; thread < THREADS; thread += group.lanes) {
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                add(sum[v], load_floats<4>(&tile.heads[v][thread], F32, true, 4));
            }
            if (tile.head_ends_row[thread]) {
                return true;
            }
        }
        return false;
    }

    DEVICE void store_partial(float* partials, u32 dim) const {
#pragma unroll
        for (u32 v = 0; v < VECTORS; ++v) {
            store_vector(p.partial(partials, tile.id, column(v)), F32, true, (i32)(dim - column(v)), sum[v]);
        }
    }

    // Hands on or takes over the sum of a row that is still open after the chunk. True if it is now complete. The whole
    // block calls this.
    DEVICE bool finish_chunk(bool row_is_open, bool in_head, u32 last) {
        if (in_head) {
            store_head(false);
        }
        sync_block();
        if (in_head || !row_is_open) {
            return false;
        }
        if (add_heads(thread_id() + group.lanes)) {
            return true;
        }
        store_partial(p.tails, tile.rows[last].dim);
        return false;
    }

    // The whole block calls this.
    DEVICE void run() {
        u32 chunk_size = p.tile_size / THREADS * group.lanes;
        u32 first = (thread_id() - group.rank()) * (p.tile_size / THREADS);
        u32 last = first + chunk_size - 1;
        // Whether the current row began before this chunk.
        bool in_head = tile.flags(first, size_class) && !(tile.flags(first, size_class) & STARTS_ROW);
        clear();
        // The extra iteration finishes the row that the chunk ends inside, so that the optimizer's code is there once.
#pragma unroll 1
        for (u32 at = first; at <= last + 1; ++at) {
            TileEntry entry = tile.entries[min(at, last)];
            if ((entry.flags & CLASS_MASK) != size_class + 1) {
                entry.flags = 0;
                entry.scale = 0;
            }
            bool ends_row = entry.flags & ENDS_ROW;
            if (at > last) {
                ends_row = finish_chunk(entry.flags && !ends_row, in_head, last);
                entry.flags = 0;
                entry.scale = 0;
            }

            // The row's loads are issued first, so that they are in flight together with the gradient's.
            bool any_ends_row = warp_ballot(ends_row);
            RowRef row = row_if(ends_row && !in_head, min(at, last));
            LoadedRow loaded;
            load_row(row, loaded);
            Raw<4> gradients[VECTORS];
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                gradients[v] = load_gradient(p, step, entry, column(v));
            }
#pragma unroll
            for (u32 v = 0; v < VECTORS; ++v) {
                add_scaled(p, sum[v], gradients[v], entry.scale);
            }
            if (!any_ends_row) {
                continue;
            }
            if (p.optimizer() != OptimizerKind::StoreGradient) {
                skip_unless_finite(row, loaded);
            }
            apply_optimizer(p.optimizer(), step, row, group, loaded.scalars,
                            RegisterVectors<VECTORS>{sum, loaded.vectors, group, row.dim});
            if (ends_row && in_head) {
                store_head(true);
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
        RowRef row = tile.rows[start];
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
    if (p.saved.header->refused) {
        return;
    }
    u64 rounding_seed = p.rounding_seed();
    if (thread_id() == 0) {
        tile.settings = p.settings.current(p.state.progress.hyper);
        tile.size_classes = 0;
        tile.id = p.tile_order ? p.tile_order[block_id()] : block_id();
        p.skipped[tile.id] = 0;
    }
    if (grid_thread(THREADS) == 0) {
        *p.totals = {};
    }
    sync_block();
    Step step = p.step(tile.settings);
    load_tile(p, step, tile, rounding_seed);
    sync_block();
    u32 pending = tile.size_classes;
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
