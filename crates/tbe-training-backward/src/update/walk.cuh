// The first kernel of an update: sums the gradients of each row and applies the rule to it.
//
// A block takes a tile of the sorted lookups, so that no skew can unbalance the work. First a thread per lookup works
// out its gradient's address and its row's place. Then each group of lanes walks an equal chunk of the tile, and
// applies the rule wherever a row's lookups end. A row that crosses chunks is finished through shared memory by the
// group that it starts in; one that crosses tiles leaves partial sums for the second kernel. All sums have a fixed
// order and there are no atomics. Memory bandwidth is the limit: DRAM's for distinct rows, L2's for hot ones.
//
// A lane has four runs of four columns, which keeps enough loads in flight. It also makes groups narrow, so that one
// instruction serves several rows: with a warp per row, issuing instructions was the limit. Rows are classed by their
// order, the least n with 64 * 2^n >= width, and a tile is walked once per order in it. A group has 4 * 2^n lanes, at
// most 32, and at order 4 a lane has eight runs.
//
// SHAPES: bit 0 says that rows up to order 3 occur, bit 1 those of order 4, and bit 2 wider ones. Rows are held in
// registers if they can be, and else streamed from memory at each pass, with the same order of sums.
#pragma once
#include "update.cuh"

constexpr u32 THREADS = 128;
constexpr u32 MAX_TILE = 256;
// Unaligned accesses make four times the code, which for eight runs would take many seconds to compile.
constexpr u32 HELD = SHAPES & (ALIGNED == 1 ? 3 : 1);
constexpr u32 MAX_RUNS = HELD & 2 ? 8 : 4;

CONSTEXPR u32 order_of(u32 dim) { return (dim > 64) + (dim > 128) + (dim > 256) + (dim > 512) + (dim > 1024); }

struct alignas(16) Entry {
    const u8* gradient;
    float scale;
    u32 flags;
};

// The low bits of the flags are one more than the row's order, or zero for a lookup that means no row.
// The high bits are the number of gradient elements to read.
constexpr u32 ORDER = 15;
constexpr u32 STARTS = 16;
constexpr u32 ENDS = 32;
constexpr u32 WIDTH_SHIFT = 6;

struct Tile {
    Entry entries[MAX_TILE];
    Place places[MAX_TILE];
    // The sum of each group's lookups that continue the row before its chunk, and whether they end it.
    FourWords heads[MAX_RUNS][THREADS];
    u32 closed[THREADS];
    Settings settings;
    u32 orders;
    u32 number;

    DEVICE u32 flags(u32 at, u32 order) const {
        return (entries[at].flags & ORDER) == order + 1 ? entries[at].flags : 0;
    }
};

// Fills the tile's entries and places, and notes the orders that occur.
DEVICE void describe(const Update& p, const Step& step, Tile& tile, u64 noise_key) {
    u32 orders = 0;
#pragma unroll
    for (u32 i = thread_id(); i < MAX_TILE; i += THREADS) {
        if (i >= p.tile) {
            break;
        }
        u32 at = tile.number * p.tile + i;
        u32 pick = at < p.saved.lookups ? p.saved.picks[at] : 0;
        u64 key = p.saved.key(at);
        u64 before = p.saved.key(at - 1);
        u64 after = p.saved.key(at + 1);
        Entry entry = {};
        if (key != p.saved.no_row) {
            Source source = pick < p.saved.source_count ? p.saved.sources[pick] : Source{~0ull, 0, 0};
            Place place = tile.places[i] = p.place(key, at, noise_key);
            u32 order = order_of(place.dim);
            // Only a `Saved` that no forward call made can name a gradient that is not there.
            bool found = !(step.aligned && source.gradient % 4) && p.gradient.locate(source.gradient, place.dim);
            entry.gradient =
                p.gradient.data + (found ? source.gradient : 0) * size_of(chosen(GRADIENT_TYPE, p.gradient_type));
            entry.scale = source.scale;
            entry.flags = (order + 1) | (before != key ? STARTS : 0) | (after != key ? ENDS : 0) |
                          (found ? place.dim << WIDTH_SHIFT : 0);
            orders |= 1 << order;
        }
        tile.entries[i] = entry;
    }
    if (orders) {
        atomic_or(&tile.orders, orders);
    }
}

DEVICE Raw<4> load_gradient(const Update& p, const Step& step, const Entry& entry, u32 column) {
    u32 type = chosen(GRADIENT_TYPE, p.gradient_type);
    u32 width = entry.flags >> WIDTH_SHIFT;
    return load_vector<4>(in_global(entry.gradient) + column * size_of(type), type, step.aligned,
                          remaining(width, column));
}

DEVICE void add_scaled(const Update& p, Floats<4>& sum, const Raw<4>& gradient, float scale) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        sum[i] = fma(gradient.get(chosen(GRADIENT_TYPE, p.gradient_type), i), scale, sum[i]);
    }
}

// One group's walk over its chunk, for rows that are held in registers.
template <u32 RUNS> struct Walk {
    const Update& p;
    const Step& step;
    Tile& tile;
    u32 order;
    Group group;
    Floats<4> sum[RUNS];

    struct Fetched {
        Stored stored[RUNS];
        float squares;
    };

    DEVICE u32 column(u32 run) const { return 4 * (run * group.lanes + group.rank()); }

    DEVICE void clear() {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            sum[r] = {};
        }
    }

    DEVICE Place place_if(bool wanted, u32 at) const {
        Place place = tile.places[at];
        place.dim = !wanted ? 0 : WIDTH ? WIDTH : place.dim;
        return place;
    }

    DEVICE void fetch(const Place& place, Fetched& row) const {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            row.stored[r].load(step, place, column(r));
        }
        row.squares = place.dim ? load_squares(step, place) : 0;
    }

    // Takes the width from the place of a row whose gradient is not finite. The whole warp calls this.
    DEVICE void skip_unless_finite(Place& place, const Fetched& row) const {
        // A product tests two elements at once. It can overflow, so the rare path looks at each.
        float probes[2] = {};
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            probes[0] = fma(sum[r][0], sum[r][1], probes[0]);
            probes[1] = fma(sum[r][2], sum[r][3], probes[1]);
        }
        if (!warp_ballot(place.dim && !is_finite(probes[0] + probes[1]))) {
            return;
        }
        if (is_finite(Held<RUNS>{sum, row.stored, group, place.dim}, group)) {
            return;
        }
        place.dim = 0;
        if (group.rank() == 0) {
            atomic_add(p.skipped + tile.number, 1u);
        }
    }

    DEVICE void leave_head(bool closed) const {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            store_vector(&tile.heads[r][thread_id()], F32, true, 4, sum[r]);
        }
        tile.closed[thread_id()] = closed;
    }

    // Adds the heads from the one of `thread` on, up to the first that ends its row. False if none does.
    DEVICE bool add_heads(u32 thread) {
        for (; thread < THREADS; thread += group.lanes) {
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                add(sum[r], load_floats<4>(&tile.heads[r][thread], F32, true, 4));
            }
            if (tile.closed[thread]) {
                return true;
            }
        }
        return false;
    }

    DEVICE void leave_partial(float* list, u32 dim) const {
#pragma unroll
        for (u32 r = 0; r < RUNS; ++r) {
            store_vector(p.partial(list, tile.number, column(r)), F32, true, (i32)(dim - column(r)), sum[r]);
        }
    }

    // Hands on or takes over the sum of a row that goes on after the chunk. True if it is now whole. The whole block
    // calls this.
    DEVICE bool finish_chunk(bool goes_on, bool inherited, u32 last) {
        if (inherited) {
            leave_head(false);
        }
        sync_block();
        if (inherited || !goes_on) {
            return false;
        }
        if (add_heads(thread_id() + group.lanes)) {
            return true;
        }
        leave_partial(p.tails, tile.places[last].dim);
        return false;
    }

    // The whole block calls this.
    DEVICE void run() {
        u32 chunk = p.tile / THREADS * group.lanes;
        u32 first = (thread_id() - group.rank()) * (p.tile / THREADS);
        u32 last = first + chunk - 1;
        // Whether the current row began before this chunk.
        bool inherited = tile.flags(first, order) && !(tile.flags(first, order) & STARTS);
        clear();
        // The turn after the last lookup finishes the row that the chunk ends inside, so that the rule's code is there
        // once.
#pragma unroll 1
        for (u32 at = first; at <= last + 1; ++at) {
            Entry entry = tile.entries[min(at, last)];
            if ((entry.flags & ORDER) != order + 1) {
                entry.flags = 0;
                entry.scale = 0;
            }
            bool ends = entry.flags & ENDS;
            if (at > last) {
                ends = finish_chunk(entry.flags && !ends, inherited, last);
                entry.flags = 0;
                entry.scale = 0;
            }

            // The row is asked for first, so that it is on its way together with the gradient.
            bool any_ends = warp_ballot(ends);
            Place place = place_if(ends && !inherited, min(at, last));
            Fetched row;
            fetch(place, row);
            Raw<4> gradients[RUNS];
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                gradients[r] = load_gradient(p, step, entry, column(r));
            }
#pragma unroll
            for (u32 r = 0; r < RUNS; ++r) {
                add_scaled(p, sum[r], gradients[r], entry.scale);
            }
            if (!any_ends) {
                continue;
            }
            if (p.own_rule() != GRADIENT) {
                skip_unless_finite(place, row);
            }
            apply(p.own_rule(), step, place, group, row.squares, Held<RUNS>{sum, row.stored, group, place.dim});
            if (ends && inherited) {
                leave_head(true);
            }
            if (ends) {
                clear();
                inherited = false;
            }
        }
        // The last group has no heads after it to add, so it takes the row that the tile starts inside.
        if (last == p.tile - 1 && tile.flags(0, order) && !(tile.flags(0, order) & STARTS)) {
            clear();
            add_heads(group.rank());
            leave_partial(p.heads, tile.places[0].dim);
        }
    }
};

// For rows of any width: a group takes the rows that start in its chunk, and sums their gradients again at each pass.
DEVICE void walk_streamed(const Update& p, const Step& step, const Tile& tile, u32 order, Group group) {
    u32 chunk = p.tile / THREADS * group.lanes;
    u32 first = (thread_id() - group.rank()) * (p.tile / THREADS);
    for (u32 start = first; start < first + chunk; ++start) {
        u32 flags = tile.flags(start, order);
        u32 last = start;
        if (!flags || !(flags & STARTS || start == 0)) {
            continue;
        }
        while (last < p.tile - 1 && !(tile.entries[last].flags & ENDS)) {
            ++last;
        }
        Place place = tile.places[start];
        auto gradient_at = [&](u32 column) {
            Floats<4> total = {};
            Floats<4> part = {};
            for (u32 at = start; at <= last; ++at) {
                add_scaled(p, part, load_gradient(p, step, tile.entries[at], column), tile.entries[at].scale);
                if (at == last || ((at + 1) & (chunk - 1)) == 0) {
                    add(total, part);
                    part = {};
                }
            }
            return total;
        };
        if (flags & STARTS && tile.entries[last].flags & ENDS) {
            if (!apply_streamed(p, step, place, group, gradient_at) && group.rank() == 0) {
                atomic_add(p.skipped + tile.number, 1u);
            }
            continue;
        }
        for (u32 column = 4 * group.rank(); column < place.dim; column += 4 * group.lanes) {
            store_vector(p.partial(flags & STARTS ? p.tails : p.heads, tile.number, column), F32, true, 4,
                         gradient_at(column));
        }
    }
}

DEVICE void walk_tile(const Update& p, Tile& tile) {
    if (p.saved.header->refused) {
        return;
    }
    u64 noise_key = p.noise_key();
    if (thread_id() == 0) {
        tile.settings = p.settings.current(p.state.progress.hyper);
        tile.orders = 0;
        tile.number = p.tile_order ? p.tile_order[block_id()] : block_id();
        p.skipped[tile.number] = 0;
    }
    if (grid_thread(THREADS) == 0) {
        *p.totals = {};
    }
    sync_block();
    Step step = p.step(tile.settings);
    describe(p, step, tile, noise_key);
    sync_block();
    for (u32 next = 0, orders = tile.orders; orders; ++next, orders /= 2) {
        if (!(orders & 1)) {
            continue;
        }
        u32 order = WIDTH ? order_of(WIDTH) : next;
        u32 lanes = 4 << min(order, 3u);
        if (HELD & 1 && order < 4) {
            Walk<4>{p, step, tile, order, Group::together(lanes)}.run();
        } else if (HELD & 2 && order == 4) {
            Walk<MAX_RUNS>{p, step, tile, order, Group::together(32)}.run();
        } else if (SHAPES != HELD) {
            walk_streamed(p, step, tile, order, Group::apart(lanes));
        }
        if (orders > 1) {
            sync_block();
        }
    }
}
