// The warp that draws items from the work lists, and describes each as a `Task`. Its lanes test different steps.
#pragma once
#include "rings.cuh"

constexpr u32 PASSES = !BACKWARD ? 1 : SEPARATE_VALUES ? 3 : 2;

// The steps at which a predicate holds: their first run, and an interval around all others.
struct Runs {
    Interval first = {0, 0};
    Interval rest = {0, 0};
    i32 count = 0;

    template <class Predicate> DEVICE Runs(i32 steps, Predicate holds) {
#pragma unroll 1
        for (i32 base = 0; base < steps; base += WARP) {
            i32 step = base + lane_id();
            if (u32 found = warp_ballot(step < steps && holds(step))) {
                add(base, found);
            }
        }
    }

    DEVICE Interval hull() const { return {first.begin, max(first.end, rest.end)}; }

    DEVICE Interval long_run() const {
        i32 others = count - (first.end - first.begin);
        return others == rest.end - rest.begin && 2 * others > count ? rest : first;
    }

  private:
    DEVICE static i32 trailing_zeros(u32 bits) { return __clz(__brev(bits)); }

    DEVICE void add(i32 base, u32 found) {
        if (count == 0) {
            first.begin = first.end = base + trailing_zeros(found);
        }
        count += popc(found);
        if (first.end >= base) {
            first.end += trailing_zeros(~(found >> (first.end - base)));
            found &= ~first.bits(base);
        }
        if (found) {
            rest = {rest.end ? rest.begin : base + trailing_zeros(found), base + 32 - __clz(found)};
        }
    }
};

struct Planner {
    Mask mask;
    ListedMask listed;
    bool rows_are_keys;

    // Those of these rows that are inside the sequence.
    DEVICE Interval rows(i32 first, i32 count) const {
        return {max(first, 0), min(first + count, tokens_of(mask.sequence, rows_are_keys).count)};
    }

    DEVICE bool listed_meets(Interval rows, i32 column) const {
        Interval columns = {column, column + (i32)STEP};
        return rows_are_keys ? listed.meets(columns.below(mask.sequence.queries), rows) : listed.meets(rows, columns);
    }

    DEVICE bool is_whole(Interval rows, i32 column) const {
        Interval columns = {column, column + (i32)STEP};
        Interval queries = rows_are_keys ? columns : rows;
        Interval keys = rows_are_keys ? rows : columns;
        return mask.is_whole(queries, keys) && (!LISTED || listed.is_whole(queries, keys));
    }

    DEVICE TileWalk<STEP> walk(Interval rows) const {
        TileWalk<STEP> walk(columns_of(mask, rows, rows_are_keys));
        if (!LISTED) {
            return walk;
        }
        Runs needed(walk.count, [&](i32 step) { return listed_meets(rows, walk[step]); });
        auto columns = [&](Interval steps) {
            return steps.is_empty() ? steps : Interval{walk[steps.begin], walk[steps.end - 1] + (i32)STEP};
        };
        return TileWalk<STEP>({{columns(needed.first), columns(needed.rest), {0, 0}}});
    }

    DEVICE Span span(Interval rows, const TileWalk<STEP>& walk) const {
        if (rows.is_empty()) {
            return {};
        }
        IntervalSet seen = columns_of(mask, rows, rows_are_keys);
        Runs needed(walk.count, [&](i32 step) { return seen.meets({walk[step], walk[step] + (i32)STEP}); });
        Runs whole(walk.count, [&](i32 step) { return is_whole(rows, walk[step]); });
        return {needed.hull(), whole.long_run()};
    }
};

DEVICE u32 count_tasks(const HopperParams& p) {
    return p.shares_list ? PASSES * p.of_queries.items() : p.of_queries.items() + (PASSES - 1) * p.of_keys.items();
}

// Sets the task's sequence, pass and first row, which `plan` numbers. Where the passes share a list, those of a
// sequence run together and find their operands in L2.
DEVICE void find_task(const HopperParams& p, u32 plan, Task& task) {
    Pass pass = Pass::Output;
    bool is_in_key_list = false;
    u32 tile = plan;
    if (BACKWARD && p.shares_list) {
        pass = plan % PASSES == 0 ? Pass::Keys : plan % PASSES == 1 ? Pass::Queries : Pass::Values;
        tile = plan / PASSES;
    } else if (BACKWARD) {
        u32 key_plans = (PASSES - 1) * *p.of_keys.count;
        is_in_key_list = plan < key_plans;
        pass = !is_in_key_list ? Pass::Queries : SEPARATE_VALUES && plan % 2 ? Pass::Values : Pass::Keys;
        tile = is_in_key_list ? plan >> SEPARATE_VALUES : plan - key_plans;
    }
    const WorkList& list = is_in_key_list ? p.of_keys : p.of_queries;
    WorkTile item = list.tiles[tile];
    task.sequence = list.sequences[item.sequence];
    u32 last_query = task.sequence.queries - 1;
    if (!by_key(pass)) {
        // The tile that lacks consumers is the first, which is the lightest under a causal mask.
        item.first_row -= (CONSUMERS - 1 - last_query / BOX % CONSUMERS) * BOX;
    } else if (!is_in_key_list) {
        item.first_row = last_query / TILE_ROWS * TILE_ROWS - item.first_row;
    }
    task.pass = pass;
    task.first_row = item.first_row;
}

// The task is in shared memory, where it saves this warp's few registers.
DEVICE void plan_task(const HopperParams& p, Task& task) {
    const MaskRule& rule = p.problem.rule;
    Planner planner = {{rule, task.sequence}, {rule, task.sequence.query_start, task.head}, by_key(task.pass)};
    TileWalk<STEP> walk = planner.walk(planner.rows(task.first_row, TILE_ROWS));
    if (lane_id() == 0) {
        task.walk = walk;
    }
#pragma unroll 1
    for (u32 consumer = 0; consumer < CONSUMERS; ++consumer) {
        Span span = planner.span(planner.rows(task.first_row_of(consumer), BOX), walk);
        if (lane_id() == 0) {
            task.spans[consumer] = span;
        }
    }
}

DEVICE void copy_task(const Task& from, Task& to) {
    for (u32 word = lane_id(); word < sizeof(Task) / 4; word += WARP) {
        ((u32*)&to)[word] = ((const u32*)&from)[word];
    }
}

// How many tasks to draw next. A draw and a plan take as long as a short task, so those come several at a time until
// the list is nearly done.
DEVICE u32 batch_after(const Task& task, u32 tasks_left) {
    i32 keys = task.sequence.keys;
    return keys > 512 || tasks_left <= 16 * block_count() ? 1 : keys > 256 ? 4 : 8;
}

DEVICE void schedule_tasks(const HopperParams& p) {
    grid_dependency_wait();
    u32 tasks = count_tasks(p);
    u32 index = block_id();
    u32 drawn_end = index + 1;
    u32 previous_plan = ~0u;
    for (TaskRing stage = {0};; ++stage.turn) {
        Task& task = task_in(stage);
        stage.wait_until_empty();
        if (index >= tasks) {
            if (lane_id() == 0) {
                task.pass = Pass::Finished;
                stage.full().arrive();
            }
            return;
        }
        // The heads of a tile are neighbours, and only the caller's intervals make their plans differ.
        u32 plan = index / p.problem.heads;
        bool is_planned = !LISTED && plan == previous_plan;
        previous_plan = plan;
        if (is_planned) {
            copy_task(task_in({stage.turn - 1}), task);
        } else if (lane_id() == 0) {
            find_task(p, plan, task);
        }
        sync_warp(ALL_LANES);
        if (lane_id() == 0) {
            task.head = index - plan * p.problem.heads;
        }
        sync_warp(ALL_LANES);
        if (!is_planned) {
            plan_task(p, task);
        }
        u32 batch = batch_after(task, tasks - index);
        sync_warp(ALL_LANES);
        if (lane_id() == 0) {
            stage.full().arrive();
        }
        next_task_is_due().wait(stage.turn % 2);
        if (++index == drawn_end) {
            index = block_count() + uniform(lane_id() == 0 ? atomic_add(p.of_queries.counters, batch) : 0);
            drawn_end = index + batch;
        }
    }
}
