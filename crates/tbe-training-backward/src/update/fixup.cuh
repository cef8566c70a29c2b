// The second kernel of an update: finishes the rows whose lookups cross tiles.
//
// First a thread looks at each tile. If a row starts in the tile and goes on, it counts that row's heads in the
// following tiles and finds the row. Then a group of 32 lanes takes each such row, adds the heads to the tail in order,
// and applies the optimizer. A hot row can have thousands of heads, so there the block's groups first add up a share
// each. Latency is the limit. The block that ends last counts the step.
#pragma once
#include "update.cuh"

constexpr u32 HEADS_IN_FLIGHT = 8;
constexpr u32 FIXUP_THREADS = FIXUP_GROUPS * FIXUP_LANES;

// Adds `count` heads, `stride` tiles apart from `first` on, to the partial sum at `into`.
DEVICE void add_partials(const UpdateParams& p, float* into, u32 first, u32 count, u32 stride, u32 dim) {
    for (u32 column = 4 * (thread_id() % FIXUP_LANES); column < dim; column += 4 * FIXUP_LANES) {
        Floats<4> sum = load_floats<4>(into + column, F32, true, 4);
        for (u32 done = 0; done < count; done += HEADS_IN_FLIGHT) {
            Floats<4> heads[HEADS_IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i) {
                const float* head = p.partial(p.heads, first + (done + i) * stride, column);
                heads[i] = load_floats<4>(head, F32, true, done + i < count ? 4 : 0);
            }
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i) {
                add(sum, heads[i]);
            }
        }
        store_vector(into + column, F32, true, 4, sum);
    }
}

// The heads that belong to this tile's tail: the later tiles that start inside the last row which starts in this one.
// The search tests RADIX - 1 tiles at once, with a stride that grows until one of them fails, and then shrinks.
DEVICE u32 count_heads(const UpdateParams& p, u32 tile, Key key) {
    constexpr u32 RADIX = 8;
    bool starts_row = p.means_row(key) && key != p.key(tile * p.tile_size - 1);
    bool grows = true;
    u32 last = tile;
    for (u32 stride = 1; stride; stride = grows ? stride * RADIX : stride / RADIX) {
        u32 passed = 0;
#pragma unroll
        for (u32 i = 1; i < RADIX; ++i) {
            passed += p.key(min(last + i * stride, p.tiles) * p.tile_size) == key;
        }
        if (!starts_row) {
            return 0;
        }
        last = min(last + passed * stride, p.tiles - 1);
        grows &= passed == RADIX - 1;
    }
    return last - tile;
}

DEVICE u32 heads_per_group(u32 heads) { return heads > FIXUP_GROUPS ? (heads + FIXUP_GROUPS - 1) / FIXUP_GROUPS : 1; }

// A row whose lookups cross tiles.
struct OpenRow {
    RowRef row;
    u32 tile;  // the first
    u32 heads;
};

// A block's shared memory.
struct FixupStorage {
    OpenRow rows[MAX_FIXUP_TILES];
    // Among those, the rows whose heads the groups share.
    u32 hot_rows[MAX_FIXUP_TILES];
    Settings settings;
    u32 row_count;
    u32 hot_row_count;
    u32 is_last_block;
    u32 distinct_rows;
};

DEVICE void count_skipped(const UpdateParams& p, u32 rows) {
    if (!rows) {
        return;
    }
    atomic_add(&p.totals->skipped_rows, rows);
    threadfence();
}

// Reports the skipped rows, and counts the step unless every row was skipped. One whole block calls this, after all
// the others have ended.
DEVICE void finish_update(const UpdateParams& p, FixupStorage& shared) {
    const ProgressPointers& progress = p.state.progress;
    threadfence();
    u32 skipped = *(volatile u32*)&p.totals->skipped_rows;
    if (skipped) {
        u32 rows = 0;
        for (u32 at = thread_id(); at < p.saved.lookups; at += FIXUP_THREADS) {
            rows += p.means_row(p.key(at)) && p.key(at) != p.key(at - 1);
        }
        atomic_add(&shared.distinct_rows, rows);
        sync_block();
    }
    if (thread_id() != 0) {
        return;
    }
    if (skipped) {
        p.sink.report(skipped, 0, 0, 0);
        if (progress.skipped) {
            *(u64*)progress.skipped += skipped;
        }
        if (skipped == shared.distinct_rows) {
            return;
        }
    }
    if (progress.step) {
        ++*(u64*)progress.step;
    }
    if (p.state.stochastic_rounding) {
        ++progress.counter->updates;
    }
    if (progress.step) {
        progress.counter->flags &= ~AVERAGED;
    }
}

// Lists the tile's open row, if it has one. The order of the list changes no result.
DEVICE void find_open_row(const UpdateParams& p, u32 tile, FixupStorage& shared) {
    u32 last_lookup = (tile + 1) * p.tile_size - 1;
    RoundingState rounding = p.rounding_state();
    Key key = p.key(last_lookup);
    u32 heads = count_heads(p, tile, key);
    if (!heads) {
        return;
    }
    RowRef row = p.row_ref(p.table_of(key), key, last_lookup, rounding.seed());
    u32 index = atomic_add(&shared.row_count, 1u);
    shared.rows[index] = {row, tile, heads};
    if (heads_per_group(heads) > 1) {
        shared.hot_rows[atomic_add(&shared.hot_row_count, 1u)] = index;
    }
}

DEVICE void fix_up_tiles(const UpdateParams& p, FixupStorage& shared) {
    if (thread_id() == 0) {
        shared.settings = p.settings.current(p.state.progress.hyper);
        shared.row_count = 0;
        shared.hot_row_count = 0;
        shared.distinct_rows = 0;
    }
    bool refused = p.saved.header->refused;
    sync_block();
    // Neighbouring tiles are alike, so blocks that take turns get equal work.
    u32 tile = thread_id() < MAX_FIXUP_TILES ? thread_id() * block_count() + block_id() : p.tiles;
    if (tile < p.tiles && !refused) {
        find_open_row(p, tile, shared);
    }
    // Nothing that has been read so far is written by the first kernel.
    grid_dependency_wait();
    if (refused) {
        return;
    }
    u32 skipped = tile < p.tiles ? p.skipped[tile] : 0;
    Step step = p.step(shared.settings);
    sync_block();

    // Each group adds its share of a hot row's heads to the first of them.
    u32 group = thread_id() / FIXUP_LANES;
    for (u32 i = 0; i < shared.hot_row_count; ++i) {
        const OpenRow& open = shared.rows[shared.hot_rows[i]];
        u32 share = heads_per_group(open.heads);
        u32 before = group * share;
        if (before < open.heads) {
            u32 first = open.tile + 1 + before;
            add_partials(p, p.partial(p.heads, first, 0), first + 1, min(share, open.heads - before) - 1, 1,
                         open.row.dim);
        }
    }
    sync_block();

    for (u32 i = group; i < shared.row_count; i += FIXUP_GROUPS) {
        OpenRow open = shared.rows[i];
        float* sum = p.partial(p.tails, open.tile, 0);
        u32 share = heads_per_group(open.heads);
        if (4 * (thread_id() % FIXUP_LANES) < open.row.dim) {
            prefetch(open.row.weights + 4 * (thread_id() % FIXUP_LANES) * element_size(step.table_type));
        }
        if (step.has_row_state) {
            prefetch(step.element_states ? open.row.slot(Slot::Momentum2) : open.row.slot(Slot::Momentum1));
        }
        add_partials(p, sum, open.tile + 1, (open.heads + share - 1) / share, share, open.row.dim);
        auto grad_at = [&](u32 column) { return load_floats<4>(sum + column, F32, true, 4); };
        bool is_updated = update_from_memory(p, step, open.row, Group::apart(FIXUP_LANES), grad_at);
        skipped += !is_updated && thread_id() % FIXUP_LANES == 0;
    }
    count_skipped(p, skipped);
    sync_block();
    if (thread_id() == 0) {
        shared.is_last_block = atomic_add(&p.totals->finished_blocks, 1u) == block_count() - 1;
    }
    sync_block();
    if (shared.is_last_block) {
        finish_update(p, shared);
    }
}
