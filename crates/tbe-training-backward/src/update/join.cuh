// The second kernel of an update: finishes the rows whose lookups cross tiles.
//
// A team of 32 lanes looks after each tile. If a row starts in the tile and goes on, the team adds the heads of the
// following tiles to its tail, in order, and applies the rule. A hot row can have thousands of heads, so there the
// block's teams first add up a share each. Latency is the limit. The block that ends last counts the step.
#pragma once
#include "update.cuh"

constexpr u32 TEAMS = 16;
constexpr u32 JOIN_THREADS = 32 * TEAMS;
constexpr u32 HEADS_IN_FLIGHT = 8;

// Adds `count` heads, `step` tiles apart from `first` on, to the partial sum at `into`.
DEVICE void add_partials(const Update& p, float* into, u32 first, u32 count, u32 step, u32 dim) {
    for (u32 column = 4 * (thread_id() % 32); column < dim; column += 128) {
        Floats<4> sum = load_floats<4>(into + column, F32, true, 4);
        for (u32 done = 0; done < count; done += HEADS_IN_FLIGHT) {
            Floats<4> heads[HEADS_IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i) {
                heads[i] = load_floats<4>(p.partial(p.heads, first + (done + i) * step, column), F32, true,
                                          done + i < count ? 4 : 0);
            }
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i) {
                add(sum, heads[i]);
            }
        }
        store_vector(into + column, F32, true, 4, sum);
    }
}

// The number of later tiles that start with the row which starts in this tile and ends it.
DEVICE u32 span_of(const Update& p, u32 tile) {
    if (tile + 1 >= p.tiles) {
        return 0;
    }
    u32 next = (tile + 1) * p.tile;
    u32 later = p.tiles - 1 - tile;
    u64 key = p.saved.key(next - 1);
    u64 before = p.saved.key(next - p.tile - 1);
    auto continues = [&](u32 span) { return p.saved.key((tile + span) * p.tile) == key; };
    if (key == p.saved.no_row || key == before || !continues(1)) {
        return 0;
    }
    u32 reach = 2;
    while (reach <= later && continues(reach)) {
        reach *= 2;
    }
    return last_where(reach / 2, min(reach - 1, later), continues);
}

DEVICE u32 share_of(u32 span) { return span > TEAMS ? (span + TEAMS - 1) / TEAMS : 1; }

struct Join {
    Settings settings;
    u32 spans[TEAMS];
    u32 is_last;
    u32 rows;
};

DEVICE void count_skipped(const Update& p, u32 rows) {
    if (!rows) {
        return;
    }
    atomic_add(&p.totals->skipped_rows, rows);
    threadfence();
}

// Reports the skipped rows, and counts the step unless every row was skipped. One whole block calls this, after all
// the others have ended.
DEVICE void finish_update(const Update& p, Join& join) {
    const Progress& progress = p.state.progress;
    threadfence();
    u32 skipped = *(volatile u32*)&p.totals->skipped_rows;
    if (skipped) {
        u32 rows = 0;
        for (u32 at = thread_id(); at < p.saved.lookups; at += JOIN_THREADS) {
            rows += p.saved.key(at) != p.saved.no_row && p.saved.key(at) != p.saved.key(at - 1);
        }
        atomic_add(&join.rows, rows);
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
        if (skipped == join.rows) {
            return;
        }
    }
    if (progress.step) {
        ++*(u64*)progress.step;
    }
    if (p.state.rounds) {
        ++progress.counter->updates;
    }
    if (progress.step) {
        progress.counter->marks &= ~AVERAGED;
    }
}

DEVICE void join_tiles(const Update& p, Join& join) {
    if (p.saved.header->refused) {
        return;
    }
    auto last_lookup = [&](u32 tile) { return (tile + 1) * p.tile - 1; };

    u32 team = thread_id() / 32;
    u32 tile = block_id() * TEAMS + team;
    bool leads = thread_id() % 32 == 0;
    u32 skipped = leads && tile < p.tiles ? p.skipped[tile] : 0;
    if (thread_id() == 0) {
        join.settings = p.settings.current(p.state.progress.hyper);
        join.rows = 0;
    }
    u32 span = span_of(p, tile);
    if (leads) {
        join.spans[team] = span;
    }
    sync_block();
    for (u32 owner = 0; owner < TEAMS; ++owner) {
        u32 share = share_of(join.spans[owner]);
        u32 before = team * share;
        u32 start = block_id() * TEAMS + owner;
        if (share == 1 || before >= join.spans[owner]) {
            continue;
        }
        u32 first = start + 1 + before;
        u32 dim = (u32)p.tables[p.table_of(p.saved.key(last_lookup(start)))].dim;
        add_partials(p, p.partial(p.heads, first, 0), first + 1, min(share, join.spans[owner] - before) - 1, 1, dim);
    }
    sync_block();

    if (span) {
        Place place = p.place(p.saved.key(last_lookup(tile)), last_lookup(tile), p.noise_key());
        float* sum = p.partial(p.tails, tile, 0);
        add_partials(p, sum, tile + 1, (span + share_of(span) - 1) / share_of(span), share_of(span), place.dim);
        auto gradient_at = [&](u32 column) { return load_floats<4>(sum + column, F32, true, 4); };
        skipped += !apply_streamed(p, p.step(join.settings), place, Group::apart(32), gradient_at);
    }
    if (leads) {
        count_skipped(p, skipped);
    }
    sync_block();
    if (thread_id() == 0) {
        join.is_last = atomic_add(&p.totals->finished_blocks, 1u) == block_count() - 1;
    }
    sync_block();
    if (join.is_last) {
        finish_update(p, join);
    }
}
