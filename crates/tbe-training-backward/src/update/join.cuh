// The second kernel of an update: finishes the rows whose lookups cross tiles.
//
// A team of 32 lanes looks after each tile. If a row starts in the tile and goes on, the team adds the heads of the
// following tiles to its tail, in order, and applies the rule. A hot row can have thousands of heads, so there the
// block's teams first add up a share each. Latency is the limit.
#pragma once
#include "update.cuh"

constexpr u32 TEAMS = 16, JOIN_THREADS = 32 * TEAMS, HEADS_IN_FLIGHT = 8;

// Adds `count` heads, `step` tiles apart from `first` on, to the partial sum at `into`.
DEVICE void add_partials(const Update& p, float* into, u32 first, u32 count, u32 step, u32 dim) {
    for (u32 column = 4 * (thread_id() % 32); column < dim; column += 128) {
        Floats<4> sum = load_floats<4>(into + column, F32, true, 4);
        for (u32 done = 0; done < count; done += HEADS_IN_FLIGHT) {
            Floats<4> heads[HEADS_IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i)
                heads[i] = load_floats<4>(p.partial(p.heads, first + (done + i) * step, column), F32, true, done + i < count ? 4 : 0);
#pragma unroll
            for (u32 i = 0; i < HEADS_IN_FLIGHT; ++i) add(sum, heads[i]);
        }
        store_run(into + column, F32, true, 4, sum);
    }
}

// The number of later tiles that start with the row which starts in this tile and ends it.
DEVICE u32 span_of(const Update& p, u32 tile) {
    if (tile + 1 >= p.tiles) return 0;
    u32 next = (tile + 1) * p.tile, later = p.tiles - 1 - tile;
    u64 key = p.saved.key(next - 1), before = p.saved.key(next - p.tile - 1);
    auto continues = [&](u32 span) { return p.saved.key((tile + span) * p.tile) == key; };
    if (key == p.saved.no_row || key == before || !continues(1)) return 0;
    u32 reach = 2;
    while (reach <= later && continues(reach)) reach *= 2;
    return last_where(reach / 2, lesser(reach - 1, later), continues);
}

DEVICE u32 share_of(u32 span) { return span > TEAMS ? (span + TEAMS - 1) / TEAMS : 1; }

DEVICE void join_tiles(const Update& p, u32 (&spans)[TEAMS]) {
    if (p.saved.header->refused) return;
    if (p.state.rounding && grid_thread(JOIN_THREADS) == 0) ++p.state.rounding[1];
    auto last_row = [&](u32 tile) { return p.place(p.saved.key((tile + 1) * p.tile - 1), (tile + 1) * p.tile - 1, *p.noise); };

    u32 team = thread_id() / 32, tile = block_id() * TEAMS + team, span = span_of(p, tile);
    if (thread_id() % 32 == 0) spans[team] = span;
    sync_block();
    for (u32 owner = 0; owner < TEAMS; ++owner) {
        u32 share = share_of(spans[owner]), skipped = team * share, start = block_id() * TEAMS + owner;
        if (share == 1 || skipped >= spans[owner]) continue;
        u32 first = start + 1 + skipped;
        add_partials(p, p.partial(p.heads, first, 0), first + 1, lesser(share, spans[owner] - skipped) - 1, 1, last_row(start).dim);
    }
    sync_block();
    if (span == 0) return;

    Place place = last_row(tile);
    float* sum = p.partial(p.tails, tile, 0);
    add_partials(p, sum, tile + 1, (span + share_of(span) - 1) / share_of(span), share_of(span), place.dim);
    apply_streamed(p, p.step(), place, Group::apart(32), [&](u32 column) { return load_floats<4>(sum + column, F32, true, 4); });
}
