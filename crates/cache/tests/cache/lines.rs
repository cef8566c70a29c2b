//! The row cache. Whatever it holds, training through it gives the bits that training on the device does.

use fastrand::Rng;
use fbgemm_cache::internal::lines::{COUNTERS, Cached, Description, Location, Placement, Policy, RowCache, Storage};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::HostKind;
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling, Saved};
use fbgemm_tbe_training::{Counts, Slots, Step, Training};
use fbgemm_tbe_training_backward::{Algorithm, Optimizer, Slot, State, backward};
use fbgemm_tbe_training_forward::{Options, forward};
use fbgemm_testkit::tbe::{Case, Inputs, Spec};
use fbgemm_testkit::{Suite, floats, integers, is_full, to_f64};
use std::collections::VecDeque;

/// Tables behind a cache. Both buffers have room for all tables, so each starts where the plan has it.
struct Tiered {
    cache: RowCache,
    tensors: Tensors,
    locations: Vec<Location>,
}

/// As in [`Storage`].
struct Tensors {
    device: Tensor,
    host: Tensor,
    lines: Tensor,
    tags: Tensor,
    scores: Tensor,
    dirty: Tensor,
    counters: Tensor,
}

fn storage(tensors: &mut Tensors) -> Storage<'_> {
    Storage {
        device: tensors.device.view_mut(),
        host: tensors.host.view_mut(),
        lines: tensors.lines.view_mut(),
        tags: tensors.tags.view_mut(),
        scores: tensors.scores.view_mut(),
        dirty: tensors.dirty.view_mut(),
        counters: tensors.counters.view_mut(),
    }
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    sets: usize,
    ways: usize,
    policy: Policy,
}

impl Tiered {
    fn new(context: &Context, plan: &Plan, values: &Tensor, locations: &[Location], shape: Shape) -> Self {
        let Shape { sets, ways, policy } = shape;
        let size = plan.table_dtype().size();
        let placement = |(table, &location): (&fbgemm_tbe_common::internal::TableLayout, _)| Placement {
            location,
            start: table.start * size,
            rows: table.rows,
            row_bytes: table.dim * size,
        };
        let tables = plan.table_layouts().iter().zip(locations).map(placement).collect();
        let line_bytes = plan.max_dim() * size;
        let zeros = |dtype, len| context.zeros(dtype, &[len]).unwrap();
        let tensors = Tensors {
            device: context.copy(values).unwrap(),
            host: Stream::open(context).unwrap().in_host_memory(HostKind::Mapped).copy(values).unwrap(),
            lines: zeros(DType::U8, sets * ways * line_bytes),
            tags: context.copy(&vec![-1i64; sets * ways]).unwrap(),
            scores: zeros(DType::I64, if policy == Policy::Lfu { plan.rows() } else { sets * ways }),
            dirty: zeros(DType::U8, sets * ways),
            counters: zeros(DType::I64, 1 + COUNTERS + locations.len()),
        };
        let cache =
            RowCache::new(context, Description { tables, sets, ways, line_bytes, policy, by_table: true }).unwrap();
        Self { cache, tensors, locations: locations.to_vec() }
    }

    fn prefetch(&mut self, context: &Context, plan: &Plan, batch: &Batch<'_>) {
        self.cache.prefetch(context, storage(&mut self.tensors), plan, batch).unwrap();
    }

    fn forward(&mut self, context: &Context, plan: &Plan, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        let rows = Cached::reading(&mut self.cache, storage(&mut self.tensors), plan, None);
        Step { context, optimizer: &optimizer() }.forward(rows, batch, None, None)
    }

    fn values(&mut self, context: &Context, plan: &Plan) -> Vec<f64> {
        self.cache.flush(context, storage(&mut self.tensors)).unwrap();
        let device = to_f64(context, &self.tensors.device);
        let host = to_f64(context, &self.tensors.host);
        let side = |t: usize| if self.locations[t] == Location::Device { &device } else { &host };
        (0..self.locations.len()).flat_map(|t| side(t)[plan.element_range(t).unwrap()].to_vec()).collect()
    }

    fn counters(&self, context: &Context) -> Vec<i64> {
        context.to_vec(&self.tensors.counters).unwrap()[1..].to_vec()
    }

    fn held(&self, context: &Context) -> Vec<i64> {
        let mut keys: Vec<i64> = context.to_vec(&self.tensors.tags).unwrap();
        keys.retain(|&key| key >= 0);
        keys.sort();
        keys
    }
}

fn optimizer() -> Optimizer {
    let mut optimizer = Optimizer::new(Algorithm::RowwiseAdagrad);
    optimizer.stochastic_rounding = true;
    optimizer
}

struct Trainer {
    training: Training,
    squares: Tensor,
}

impl Trainer {
    fn new(context: &Context, plan: &Plan) -> Self {
        let training = Training::new(context, 0.1, Counts { rounding: [5, 0], ..Counts::default() }).unwrap();
        Self { training, squares: context.zeros(DType::F32, &[plan.rows()]).unwrap() }
    }

    fn update_plain(&mut self, context: &Context, plan: &Plan, rows: &mut Tensor, saved: &Saved<'_>, by: View<'_>) {
        let state = State::new(rows, &self.training.learning_rate).with_rounding(&mut self.training.rounding);
        backward(context, plan, &optimizer(), state.with_slot(Slot::Momentum1, &mut self.squares), saved, by).unwrap();
    }

    fn update_cached(&mut self, context: &Context, plan: &Plan, tiered: &mut Tiered, saved: &Saved<'_>, by: View<'_>) {
        let mut slots = Slots::default();
        slots.set(Slot::Momentum1, &mut self.squares);
        let rows = Cached::writing(&mut tiered.cache, storage(&mut tiered.tensors), plan, slots);
        Step { context, optimizer: &optimizer() }
            .update(rows, self.training.carried().unwrap(), &[(saved, by)])
            .unwrap();
    }
}

/// Prefetches, lookups, updates, dropped batches and flushes, in a random order. A prefetched batch may come late, or
/// never, or be refilled where it lies.
fn equals_uncached(context: &Context, spec: Spec, moves: usize) {
    let mut rng = Rng::with_seed(spec.seed);
    let mut case = Case::new(spec);
    let plan = &case.plan.to_builder().build().unwrap();
    let mut plain = floats(context, plan.table_dtype(), &case.tables);
    let choices = [Location::Cached, Location::Cached, Location::Mapped, Location::Device];
    let locations: Vec<_> =
        (0..plan.tables().len()).map(|t| choices[rng.usize(..if t == 0 { 1 } else { 4 })]).collect();
    let shape = Shape {
        sets: rng.usize(1..4),
        ways: [1, 4, 32][rng.usize(..3)],
        policy: [Policy::Lru, Policy::Lfu][rng.usize(..2)],
    };
    let mut tiered = Tiered::new(context, plan, &plain, &locations, shape);
    if let Some(rows) = [None, Some(0), Some(9)][rng.usize(..3)] {
        tiered.cache.fix_spill(rows);
    }
    let what = format!("{:?} in {locations:?} behind {shape:?}", case.spec);
    let mut trainers = [(); 2].map(|()| Trainer::new(context, plan));
    let mut waiting = VecDeque::new();
    let mut open = Vec::new();
    let mut draw = |rng: &mut Rng| -> Inputs {
        case.draw_batch();
        if rng.u8(..5) == 0 {
            case.corrupt(rng.bool());
        }
        case.inputs(context)
    };
    for _ in 0..moves {
        match rng.u8(..12) {
            0..3 if waiting.len() < 3 => {
                waiting.push_back(draw(&mut rng));
                tiered.prefetch(context, plan, &waiting.back().unwrap().batch());
            }
            0..7 if open.len() < 3 => {
                let inputs = match rng.u8(..8) {
                    0 => None,
                    1 => waiting.pop_back(),
                    2 => waiting.pop_front().and_then(|_| waiting.pop_front()),
                    3 => waiting.pop_front().map(|inputs| reversed(context, inputs)),
                    _ => waiting.pop_front(),
                };
                let inputs = inputs.unwrap_or_else(|| draw(&mut rng));
                let (expected, saved) = forward(context, plan, &plain, &inputs.batch(), Options::new()).unwrap();
                let (found, own) = tiered.forward(context, plan, &inputs.batch()).unwrap();
                assert_eq!(to_f64(context, &found), to_f64(context, &expected), "{what}");
                open.push((saved, own, expected));
            }
            11 => {
                assert_eq!(tiered.values(context, plan), to_f64(context, &plain), "{what}");
                if rng.bool() {
                    tiered.cache.clear(context, storage(&mut tiered.tensors)).unwrap();
                }
            }
            _ if open.is_empty() => {}
            10 => drop(open.pop()),
            _ => {
                let (saved, own, output) = open.remove(rng.usize(..open.len()));
                let [first, second] = &mut trainers;
                first.update_plain(context, plan, &mut plain, &saved, output.view());
                second.update_cached(context, plan, &mut tiered, &own, output.view());
            }
        }
    }
    assert_eq!(tiered.values(context, plan), to_f64(context, &plain), "{what}");
}

/// Other indices in the same memory.
fn reversed(context: &Context, mut inputs: Inputs) -> Inputs {
    let indices: Vec<_> = to_f64(context, &inputs.indices).into_iter().rev().map(|index| index as i64).collect();
    context.copy_into(&integers(context, inputs.indices.dtype(), &indices), &mut inputs.indices).unwrap();
    inputs
}

struct Module {
    plan: Plan,
    tiered: Tiered,
}

/// One table of 100 rows behind one set of four lines.
fn tiny(context: &Context, policy: Policy) -> Module {
    let plan = Plan::builder().table(100, 8).bounds_check(BoundsCheck::Ignore).build().unwrap();
    let values = floats(context, DType::F32, &(0..800).map(|at| f64::from(at / 8)).collect::<Vec<_>>());
    let tiered = Tiered::new(context, &plan, &values, &[Location::Cached], Shape { sets: 1, ways: 4, policy });
    Module { plan, tiered }
}

fn bag(context: &Context, rows: &[i64]) -> [Tensor; 2] {
    [context.copy(rows).unwrap(), context.copy(&[0, rows.len() as i64]).unwrap()]
}

fn look_up_bag(context: &Context, Module { plan, tiered }: &mut Module, [indices, offsets]: &[Tensor; 2]) {
    let (output, _) = tiered.forward(context, plan, &Batch::new(indices, offsets)).unwrap();
    assert_eq!(to_f64(context, &output), [context.to_vec::<i64>(indices).unwrap().iter().sum::<i64>() as f64; 8]);
}

fn look_up(context: &Context, module: &mut Module, rows: &[i64]) {
    look_up_bag(context, module, &bag(context, rows));
}

fn prefetch(context: &Context, Module { plan, tiered }: &mut Module, rows: &[i64]) -> [Tensor; 2] {
    let bag = bag(context, rows);
    tiered.prefetch(context, plan, &Batch::new(&bag[0], &bag[1]));
    bag
}

pub fn add(suite: &mut Suite) {
    suite.on_gpus("tiny_caches_equal_uncached", |context| {
        // These few share their kernels, each of which the emulator must build.
        let spec =
            |seed| Spec { seed, dims: vec![8, 16, 8], bags: 8, bounds_check: BoundsCheck::Ignore, ..Spec::default() };
        (0..if is_full() { 200 } else { 8 }).for_each(|seed| equals_uncached(context, spec(seed), 40));
    });
    // Each kind compiles its own kernels, so each is a test, and they run side by side.
    for (seed, picks) in fbgemm_codegen::pairwise(&Spec::CHOICES).iter().enumerate() {
        let spec = Spec { bounds_check: BoundsCheck::Ignore, bags: 20 << (seed % 4 * 2), ..Spec::pick(seed, picks) };
        let name = format!("table_of_kind_{seed}_equals_uncached");
        let test = move |context: &Context| equals_uncached(context, spec.clone(), 60);
        if is_full() {
            suite.on_gpus(&name, test);
        } else {
            suite.on_real_gpus(&name, test);
        }
    }
    suite.on_real_gpus("unpooled_halves_equal_uncached", |context| {
        let table_dtype = DType::F16;
        let bounds_check = BoundsCheck::Ignore;
        let spec = Spec { dims: vec![64; 3], table_dtype, pooling: Pooling::None, bounds_check, ..Spec::default() };
        (0..50).for_each(|seed| equals_uncached(context, Spec { seed, ..spec.clone() }, 60));
    });

    suite.on_gpus("lru_evicts_the_oldest_and_counts", |context| {
        let mut module = tiny(context, Policy::Lru);
        for rows in [&[1, 2][..], &[3, 4], &[1], &[5, 6, 6, 3]] {
            look_up(context, &mut module, rows);
        }
        assert_eq!(module.tiered.held(context), [1, 3, 5, 6]);
        // Of more rows than fit, those that the batch uses most get the lines.
        look_up(context, &mut module, &[9, 10, 10, 11, 11, 12, 12, 13, 1]);
        assert_eq!(module.tiered.held(context), [1, 10, 11, 12]);
        assert_eq!(module.tiered.counters(context), [5, 18, 14, 11, 2, 2, 4, 11]);
    });
    suite.on_gpus("lfu_keeps_the_most_used", |context| {
        let mut module = tiny(context, Policy::Lfu);
        for rows in [&[1, 1, 1, 2, 2, 2, 3, 3, 3, 4][..], &[5], &[6, 6], &[7]] {
            look_up(context, &mut module, rows);
        }
        assert_eq!(module.tiered.held(context), [1, 2, 3, 6]);
    });
    suite.on_gpus("a_prefetch_evicts_no_row_in_flight", |context| {
        let mut module = tiny(context, Policy::Lru);
        let first = prefetch(context, &mut module, &[1, 2, 3]);
        let second = prefetch(context, &mut module, &[4, 4, 5, 6]);
        assert_eq!(module.tiered.held(context), [1, 2, 3, 4]);
        look_up_bag(context, &mut module, &first);
        prefetch(context, &mut module, &[7, 8, 9, 9]);
        assert_eq!(module.tiered.held(context), [4, 7, 8, 9]);
        look_up_bag(context, &mut module, &second);
        look_up(context, &mut module, &[7, 8, 9, 10]);
    });
    suite.on_gpus("prefetches_that_nothing_follows_give_their_lines_back", |context| {
        let mut module = tiny(context, Policy::Lru);
        let _dropped = prefetch(context, &mut module, &[1, 2, 3, 4]);
        for _ in 0..40 {
            let bag = prefetch(context, &mut module, &[5, 6, 7]);
            look_up_bag(context, &mut module, &bag);
        }
        assert_eq!(module.tiered.held(context)[1..], [5, 6, 7]);
    });
    suite.on_gpus("rows_beside_the_cache_have_a_cap", |context| {
        let mut module = tiny(context, Policy::Lru);
        module.tiered.cache.fix_spill(usize::MAX);
        let bag = prefetch(context, &mut module, &(0..100).collect::<Vec<_>>());
        assert!((96 * 32..=64 << 20).contains(&module.tiered.cache.spilled_bytes()));
        look_up_bag(context, &mut module, &bag);
    });
}
