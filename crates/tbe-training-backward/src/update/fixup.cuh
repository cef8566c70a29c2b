// The second kernel of an update: finishes the rows whose lookups cross tiles.
//
// A group of 32 lanes looks after each tile. If a row starts in the tile and goes on, the group adds the heads of the
// following tiles to its tail, in order, and applies the optimizer. A hot row can have thousands of heads, so there the
// block's groups first add up a share each. Latency is the limit. The block that ends last counts the step.
#pragma once
#include "update.cuh"

constexpr u32 HEADS_IN_FLIGHT = 8;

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
DEVICE u32 count_heads(const UpdateParams& p, u32 tile) {
    if (tile + 1 >= p.tiles) {
        return 0;
    }
    u32 tile_end = (tile + 1) * p.tile_size;
    u32 later_tiles = p.tiles - 1 - tile;
    u64 key = p.saved.key(tile_end - 1);
    u64 key_before_tile = p.saved.key(tile_end - p.tile_size - 1);
    auto continues = [&](u32 distance) { return p.saved.key((tile + distance) * p.tile_size) == key; };
    if (key == p.saved.no_row || key == key_before_tile || !continues(1)) {
        return 0;
    }
    // An exponential search.
    u32 bound = 2;
    while (bound <= later_tiles && continues(bound)) {
        bound *= 2;
    }
    return last_where(bound / 2, min(bound - 1, later_tiles), continues);
}

DEVICE u32 heads_per_group(u32 heads) { return heads > FIXUP_GROUPS ? (heads + FIXUP_GROUPS - 1) / FIXUP_GROUPS : 1; }

// A block's shared memory.
struct FixupStorage {
    Settings settings;
    u32 head_counts[FIXUP_GROUPS];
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
        for (u32 at = thread_id(); at < p.saved.lookups; at += FIXUP_GROUPS * FIXUP_LANES) {
            rows += p.saved.key(at) != p.saved.no_row && p.saved.key(at) != p.saved.key(at - 1);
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

DEVICE void fix_up_tiles(const UpdateParams& p, FixupStorage& shared) {
    if (p.saved.header->refused) {
        return;
    }
    auto last_lookup = [&](u32 tile) { return (tile + 1) * p.tile_size - 1; };

    u32 group = thread_id() / FIXUP_LANES;
    u32 tile = block_id() * FIXUP_GROUPS + group;
    bool is_leader = thread_id() % FIXUP_LANES == 0;
    u32 skipped = is_leader && tile < p.tiles ? p.skipped[tile] : 0;
    if (thread_id() == 0) {
        shared.settings = p.settings.current(p.state.progress.hyper);
        shared.distinct_rows = 0;
    }
    u32 heads = count_heads(p, tile);
    if (is_leader) {
        shared.head_counts[group] = heads;
    }
    sync_block();

    // Each group adds its share of a hot row's heads to the first of them.
    for (u32 owner = 0; owner < FIXUP_GROUPS; ++owner) {
        u32 share = heads_per_group(shared.head_counts[owner]);
        u32 before = group * share;
        u32 owner_tile = block_id() * FIXUP_GROUPS + owner;
        if (share == 1 || before >= shared.head_counts[owner]) {
            continue;
        }
        u32 first = owner_tile + 1 + before;
        u32 dim = (u32)p.tables[p.table_of(p.saved.key(last_lookup(owner_tile)))].dim;
        add_partials(p, p.partial(p.heads, first, 0), first + 1, min(share, shared.head_counts[owner] - before) - 1, 1,
                     dim);
    }
    sync_block();

    if (heads) {
        RowRef row = p.row_ref(p.saved.key(last_lookup(tile)), last_lookup(tile), p.rounding_seed());
        float* sum = p.partial(p.tails, tile, 0);
        u32 share = heads_per_group(heads);
        add_partials(p, sum, tile + 1, (heads + share - 1) / share, share, row.dim);
        auto grad_at = [&](u32 column) { return load_floats<4>(sum + column, F32, true, 4); };
        skipped += !update_from_memory(p, p.step(shared.settings), row, Group::apart(FIXUP_LANES), grad_at);
    }
    if (is_leader) {
        count_skipped(p, skipped);
    }
    sync_block();
    if (thread_id() == 0) {
        shared.is_last_block = atomic_add(&p.totals->finished_blocks, 1u) == block_count() - 1;
    }
    sync_block();
    if (shared.is_last_block) {
        finish_update(p, shared);
    }
}
