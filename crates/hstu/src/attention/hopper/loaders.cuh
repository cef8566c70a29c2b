// The three warps that have TMA fill the rings, one each, so that a full ring never holds up another.
#pragma once
#include "rings.cuh"

// Calls `load(task, turn)` for each task. The whole warp calls this.
template <class Load> DEVICE void for_each_task(Load load) {
    for (TaskRing stage = {0};; ++stage.turn) {
        stage.wait_until_full();
        if ((Pass)uniform((i32)task_in(stage).pass) == Pass::Finished) {
            return;
        }
        load(task_in(stage), stage.turn);
        sync_warp(ALL_LANES);
        stage.release();
    }
}

template <u32 WIDTH> DEVICE void load_panels(u32 to, const TensorMap& map, Coordinates5 at, Mbarrier done) {
#pragma unroll
    for (u32 panel = 0; panel < panels_of(WIDTH); ++panel) {
        tma_load(to + panel * BOX_BYTES, map, at.moved(panel * BOX, 0), done);
    }
}

DEVICE void load_rows(const HopperParams& p, const Task& task, u32 turn) {
    if (!elect_one()) {
        return;
    }
    bool has_second = sums_gradients(task.pass);
    const TensorMap& first = by_key(task.pass) ? p.maps.keys : p.maps.queries;
    const TensorMap& second = by_key(task.pass) ? p.maps.values : p.maps.output_gradient;
#pragma unroll 1
    for (u32 consumer = 0; consumer < CONSUMERS; ++consumer) {
        RowRing stage = {turn * CONSUMERS + consumer};
        stage.wait_until_empty();
        if (task.spans[consumer].steps.is_empty()) {
            stage.full().arrive();
            continue;
        }
        Coordinates5 at = tokens_of(task.sequence, by_key(task.pass)).at(task.first_row_of(consumer), task.head);
        stage.full().arrive_expect_tx(FIRST_BYTES + (has_second ? SECOND_BYTES : 0));
        load_panels<DIM>(stage.address(), first, at, stage.full());
        if (has_second) {
            load_panels<VALUE_DIM>(stage.address() + FIRST_BYTES, second, at, stage.full());
        }
    }
}

// Where a tensor map of pages has the box that starts at a key. Like a ragged one, it ends with the page's last key.
DEVICE Coordinates5 locate_in_pages(const HopperParams& p, const Task& task, i32 key) {
    const PageTable& pages = p.problem.pages;
    if (key >= task.sequence.history) {
        return Tokens{0, 0}.at(0, task.head);
    }
    i32 in_page = (u32)key % pages.page_size();
    i32 used = min<i32>(pages.page_size(), task.sequence.history - (key - in_page));
    return Tokens{(i32)pages.page(task.sequence, key) * p.maps.tokens_between_pages, used}.at(in_page, task.head);
}

// Waits for a stage and starts to fill it. `bytes` counts what the caller adds. The whole warp calls this.
template <u32 WIDTH, class Stage>
DEVICE void load_columns(const HopperParams& p, const Task& task, i32 column, Stage stage, u32 bytes,
                         const TensorMap& map, const TensorMap& page_map) {
    if (PAGED && column < task.sequence.history) {
        u32 row = lane_id() * p.maps.page_box_rows;
        Coordinates5 at = row < STEP ? locate_in_pages(p, task, column + row) : Coordinates5{};
        stage.wait_until_empty();
        if (lane_id() == 0) {
            stage.full().arrive_expect_tx(bytes);
        }
        sync_warp(ALL_LANES);
        if (row < STEP) {
            load_panels<WIDTH>(stage.address() + row * ROW_BYTES, page_map, at, stage.full());
        }
        return;
    }
    Tokens tokens = tokens_of(task.sequence, !by_key(task.pass));
    Coordinates5 at = tokens.at(column - target_padding(task.sequence), task.head);
    stage.wait_until_empty();
    if (elect_one()) {
        stage.full().arrive_expect_tx(bytes);
        load_panels<WIDTH>(stage.address(), map, at, stage.full());
    }
}

// Where the maps of the bias and of its gradient have an entry.
DEVICE Coordinates5 locate_bias(const Task& task, i32 query, i32 key, u32 head) {
    return {{(u32)key, (u32)(query + max(task.sequence.shift(), 0)), head, task.sequence.index, 0}};
}

DEVICE void load_bias(const HopperParams& p, const Task& task, i32 column, FirstRing stage) {
    u32 head = p.problem.bias.head_pitch ? task.head : 0;
#pragma unroll
    for (u32 consumer = 0; consumer < CONSUMERS; ++consumer) {
        i32 row = task.first_row_of(consumer);
        Coordinates5 at =
            by_key(task.pass) ? locate_bias(task, column, row, head) : locate_bias(task, row, column, head);
        tma_load(stage.address() + FIRST_BYTES + consumer * BOX_BYTES, p.maps.bias, at, stage.full());
    }
}

// They are not aligned as TMA needs. Every lane arrives.
DEVICE void load_statistics(const HopperParams& p, const Task& task, i32 column, FirstRing stage) {
    ColumnStatistics& to = statistics_in(stage);
    for (u32 i = lane_id(); i < STEP && by_key(task.pass); i += WARP) {
        i32 query = min<i32>(column + i, task.sequence.queries - 1);
        u64 at = p.problem.statistic(task.sequence.query_start + query, task.head);
        cp_async_word(shared_address(to.log_sums + i), p.problem.log_sums + at);
        cp_async_word(shared_address(to.deltas + i), p.problem.deltas + at);
    }
    stage.full().arrive_after_cp_async();
}

// The next task is drawn when this many steps are left to load.
constexpr i32 LAST_STEPS = 2;

DEVICE void load_first_operands(const HopperParams& p) {
    FirstRing stage = {0};
    for_each_task([&](const Task& task, u32) {
        i32 steps = uniform(task.walk.count);
        if (steps < LAST_STEPS && elect_one()) {
            next_task_is_due().arrive();
        }
#pragma unroll 1
        for (i32 step = 0; step < steps; ++step) {
            if (step == steps - LAST_STEPS && elect_one()) {
                next_task_is_due().arrive();
            }
            i32 column = task.walk[step];
            const TensorMap& map = by_key(task.pass) ? p.maps.queries : p.maps.keys;
            load_columns<DIM>(p, task, column, stage, FIRST_BYTES + BIAS_BYTES, map, p.maps.key_pages);
            if (HAS_BIAS && elect_one()) {
                load_bias(p, task, column, stage);
            }
            if (HAS_STATISTICS) {
                load_statistics(p, task, column, stage);
            }
            ++stage.turn;
        }
    });
    if (HAS_STATISTICS) {
        cp_async_wait_all();
    }
}

DEVICE void load_second_operands(const HopperParams& p) {
    SecondRing stage = {0};
    for_each_task([&](const Task& task, u32) {
        i32 steps = uniform(task.walk.count);
#pragma unroll 1
        for (i32 step = 0; step < steps; ++step) {
            const TensorMap& map = by_key(task.pass) ? p.maps.output_gradient : p.maps.values;
            load_columns<VALUE_DIM>(p, task, task.walk[step], stage, SECOND_BYTES, map, p.maps.value_pages);
            ++stage.turn;
        }
    });
}
