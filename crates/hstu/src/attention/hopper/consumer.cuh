// A consumer warpgroup's part of a task: 64 rows, and the GEMMs of each step.
//
//     scores    = first rows  x first columns^T       weight_sum   += weights   x second columns
//     gradients = second rows x second columns^T      gradient_sum += gradients x first columns
#pragma once
#include "loaders.cuh"
#include "scores.cuh"

constexpr WgmmaTypes TYPES = DTYPE == F16 ? WgmmaTypes::F16 : WgmmaTypes::BF16;

// The descriptor of what lies some bytes further. No carry reaches its high word.
DEVICE u64 offset_descriptor(u64 descriptor, u32 bytes) {
    return descriptor >> 32 << 32 | (u32)descriptor + bytes / 16;
}

// The rows stay in shared memory. Registers are no faster, and CUDA 13's assembler may overwrite an operand of wgmma
// that a loop keeps in them.
template <u32 WIDTH> DEVICE void start_product(Scores& product, u32 rows, u32 columns) {
#pragma unroll
    for (u32 k = 0; k < WIDTH / 16; ++k) {
        u32 offset = k / 4 * BOX_BYTES + k % 4 * 32;
        u64 a = offset_descriptor(wgmma_descriptor(rows), offset);
        u64 b = offset_descriptor(wgmma_descriptor(columns), offset);
        wgmma_ss<TYPES, false, false>(product, a, b, k > 0);
    }
    wgmma_commit_group();
}

// A sum over the steps of their weights or gradients, rounded to the inputs' type, times an operand of their columns.
template <u32 WIDTH> struct Sum {
    u32 acc[WIDTH / 2] = {};
    u32 factors[THREAD_COLUMNS];

    DEVICE void set_factors(const Scores& values) {
#pragma unroll
        for (u32 i = 0; i < THREAD_COLUMNS; ++i) {
            factors[i] = to_pair(DTYPE, as_float(values[2 * i]), as_float(values[2 * i + 1]));
        }
        pin_registers(factors);
        pin_registers(acc);
    }

    DEVICE void start_adding(u32 columns) {
#pragma unroll
        for (u32 k = 0; k < STEP / 16; ++k) {
            u64 b = offset_descriptor(wgmma_descriptor(columns), 16 * k * ROW_BYTES);
            wgmma_rs<TYPES, true>(acc, factors + 4 * k, b, true);
        }
    }
};

template <Pass PASS> struct Consumer {
    static constexpr bool BY_KEY = by_key(PASS);
    static constexpr bool GRADIENTS = sums_gradients(PASS);
    static constexpr bool WEIGHTS = sums_weights(PASS);
    // The other passes lack the registers or the stages.
    static constexpr bool OVERLAPS_STEPS =
        !(GRADIENTS && (WEIGHTS || DIM == 256)) && FIRST_STAGES > 1 && SECOND_STAGES > 1;
    // Whether a stage of `FirstRing` has more than the operand. Every lane reads that.
    static constexpr bool HAS_EXTRAS = HAS_BIAS || (HAS_STATISTICS && BY_KEY);
    using ScoreFunction = typename ScoreFunctionOf<PASS>::Type;

    const HopperParams& p;
    TaskRing task_stage;
    const Task& task;
    u32 consumer;
    // The turn of the column rings at step 0.
    u32 first_turn;
    Span span;
    Visibility visibility;
    ScoreFunction function;
    Sum<VALUE_DIM> weight_sum;
    Sum<DIM> gradient_sum;

    DEVICE Consumer(const HopperParams& p, TaskRing task_stage, u32 consumer, u32 first_turn)
        : p(p), task_stage(task_stage), task(task_in(task_stage)), consumer(consumer), first_turn(first_turn),
          function(p, task, thread_row()) {
        const Span& own = task.spans[consumer];
        span = {{uniform(own.steps.begin), uniform(own.steps.end)}, {uniform(own.whole.begin), uniform(own.whole.end)}};
    }

    DEVICE void run(i32 steps) {
        skip({0, span.steps.begin});
        row_stage().wait_until_full();
        if (span.steps.is_empty()) {
            row_stage().release();
        } else if constexpr (OVERLAPS_STEPS) {
            run_overlapped_steps();
        } else {
            run_serial_steps();
        }
        if (uniform(first_row()) >= 0) {
            store_results();
        }
        skip({span.steps.end, steps});
    }

  private:
    DEVICE i32 first_row() const { return task.first_row_of(consumer); }
    DEVICE i32 thread_row() const { return first_row() + wgmma_row(); }
    DEVICE RowRing row_stage() const { return {task_stage.turn * CONSUMERS + consumer}; }
    DEVICE FirstRing first_stage(i32 step) const { return {first_turn + step}; }
    DEVICE SecondRing second_stage(i32 step) const { return {first_turn + step}; }

    // Steps that only other consumers need.
    DEVICE void skip(Interval steps) {
#pragma unroll 1
        for (i32 step = steps.begin; step < steps.end; ++step) {
            first_stage(step).wait_until_full();
            first_stage(step).release();
            second_stage(step).wait_until_full();
            second_stage(step).release();
        }
    }

    // The tensor cores have another consumer's GEMMs to do while this one applies the score function.
    DEVICE void run_serial_steps() {
#pragma unroll 1
        for (i32 step = span.steps.begin; step < span.steps.end; ++step) {
            Scores scores;
            Scores gradients;
            start_scores(step, scores, gradients);
            finish_scores<0>(step, scores, gradients);
            set_factors(scores, gradients);
            start_sums(step);
            finish_sums(step);
        }
    }

    // They also have this consumer's sums of the previous step, which takes more registers and stages.
    DEVICE void run_overlapped_steps() {
        Scores scores;
        Scores gradients;
        start_scores(span.steps.begin, scores, gradients);
        finish_scores<0>(span.steps.begin, scores, gradients);
        set_factors(scores, gradients);
#pragma unroll 1
        for (i32 step = span.steps.begin + 1; step < span.steps.end; ++step) {
            start_scores(step, scores, gradients);
            start_sums(step - 1);
            finish_scores<1>(step, scores, gradients);
            // This never waits, but it keeps the assembler from moving the next wait above the score function.
            task_stage.wait_until_full();
            finish_sums(step - 1);
            set_factors(scores, gradients);
        }
        start_sums(span.steps.end - 1);
        finish_sums(span.steps.end - 1);
    }

    DEVICE void start_scores(i32 step, Scores& scores, Scores& gradients) {
        if (!span.whole.has(step)) {
            visibility.find<BY_KEY>(p, task, consumer, step);
        }
        first_stage(step).wait_until_full();
        if (GRADIENTS) {
            second_stage(step).wait_until_full();
        }
        wgmma_fence();
        if (GRADIENTS) {
            start_product<VALUE_DIM>(gradients, row_stage().address() + FIRST_BYTES, second_stage(step).address());
        }
        start_product<DIM>(scores, row_stage().address(), first_stage(step).address());
    }

    // `LATER` groups of wgmma have been started since.
    template <u32 LATER> DEVICE void finish_scores(i32 step, Scores& scores, Scores& gradients) {
        if (!WEIGHTS) {
            wgmma_wait_group<LATER + 1>();
            second_stage(step).release();
        }
        wgmma_wait_group<LATER>();
        pin_registers(scores);
        if (GRADIENTS) {
            pin_registers(gradients);
        }
        if (!GRADIENTS && !HAS_EXTRAS) {
            first_stage(step).release();
        }
        if (step + 1 == span.steps.end) {
            row_stage().release();
        }
        if (HAS_BIAS) {
            add_bias<BY_KEY>(scores, first_stage(step).address() + FIRST_BYTES + consumer * BOX_BYTES);
        }
        if (!span.whole.has(step)) {
            visibility.hide<ScoreFunction::HIDDEN_SCORE>(scores);
            if (GRADIENTS) {
                visibility.hide<0>(gradients);
            }
        }
        function.apply(p, scores, gradients, first_stage(step));
        if (WEIGHTS) {
            pin_registers(scores);
        }
        if (GRADIENTS) {
            pin_registers(gradients);
        }
        if (!GRADIENTS && HAS_EXTRAS) {
            sync_warp(ALL_LANES);
            first_stage(step).release();
        }
        if constexpr (HAS_BIAS && PASS == Pass::Queries) {
            store_bias_gradient(step, gradients);
        }
    }

    DEVICE void set_factors(const Scores& weights, const Scores& gradients) {
        if (WEIGHTS) {
            function.rescale(weight_sum.acc);
            weight_sum.set_factors(weights);
        }
        if (GRADIENTS) {
            gradient_sum.set_factors(gradients);
        }
    }

    DEVICE void start_sums(i32 step) {
        if (!GRADIENTS) {
            second_stage(step).wait_until_full();
        }
        wgmma_fence();
        if (WEIGHTS) {
            weight_sum.start_adding(second_stage(step).address());
        }
        if (GRADIENTS) {
            gradient_sum.start_adding(first_stage(step).address());
        }
        wgmma_commit_group();
    }

    DEVICE void finish_sums(i32 step) {
        wgmma_wait_group<0>();
        if (WEIGHTS) {
            pin_registers(weight_sum.acc);
            second_stage(step).release();
        }
        if (GRADIENTS) {
            pin_registers(gradient_sum.acc);
            if (HAS_EXTRAS) {
                sync_warp(ALL_LANES);
            }
            first_stage(step).release();
        }
    }

    DEVICE RowScales gradient_scales(RowScales of_weights) const {
        float factor = ScoreFunction::GRADIENT_SCALE * p.problem.alpha;
        return {{of_weights.at[0] * factor, of_weights.at[1] * factor}};
    }

    // The whole box is stored, so rows past the sequence must keep their zeros.
    DEVICE void store_bias_gradient(i32 step, const Scores& gradients) {
        if (!p.problem.bias_gradient.data) {
            return;
        }
        Scores kept;
#pragma unroll
        for (u32 i = 0; i < 2 * THREAD_COLUMNS; ++i) {
            kept[i] = thread_row() + 8 * (i32)row_of_score(i) < task.sequence.queries ? gradients[i] : 0;
        }
        Coordinates5 at = locate_bias(task, first_row() + warp_row(), task.walk[step], task.head);
        store_with_tma(kept, gradient_scales(function.finish(p, task, thread_row())), consumer, p.maps.bias_gradient,
                       at);
    }

    DEVICE void store_results() {
        const Problem& problem = p.problem;
        RowScales scales = function.finish(p, task, thread_row());
        if (WEIGHTS) {
            store_result(p, task, BY_KEY, consumer, weight_sum.acc, scales,
                         BY_KEY ? problem.value_gradient : problem.output, p.maps.weight_sums);
        }
        if (GRADIENTS) {
            store_result(p, task, BY_KEY, consumer, gradient_sum.acc, gradient_scales(scales),
                         BY_KEY ? problem.key_gradient : problem.query_gradient,
                         BY_KEY ? p.maps.key_gradient : p.maps.query_gradient);
        }
    }
};

DEVICE void consume_tasks(const HopperParams& p, u32 consumer) {
    u32 first_turn = 0;
    for (TaskRing stage = {0};; ++stage.turn) {
        stage.wait_until_full();
        Pass pass = (Pass)uniform((i32)task_in(stage).pass);
        if (pass == Pass::Finished) {
            break;
        }
        i32 steps = uniform(task_in(stage).walk.count);
        if constexpr (!BACKWARD) {
            Consumer<Pass::Output>(p, stage, consumer, first_turn).run(steps);
        } else if (pass == Pass::Queries) {
            Consumer<Pass::Queries>(p, stage, consumer, first_turn).run(steps);
        } else if (!SEPARATE_VALUES || pass == Pass::Keys) {
            Consumer<Pass::Keys>(p, stage, consumer, first_turn).run(steps);
        } else {
            Consumer<Pass::Values>(p, stage, consumer, first_turn).run(steps);
        }
        first_turn += steps;
        sync_warp(ALL_LANES);
        stage.release();
    }
    tma_store_wait_group<0>();
}
