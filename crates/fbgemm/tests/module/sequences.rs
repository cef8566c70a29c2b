//! Random sequences of calls. Wherever a module's rows live, it gives the bits of plain tables that only ever see the
//! updates.

use fastrand::Rng;
use fbgemm::cache::{GpuCache, Pending, StoredBags};
use fbgemm::tbe::ops::{self, Options, State};
use fbgemm::tbe::{Algorithm, Batch, BoundsCheck, EmbeddingBags, Optimizer, Plan, Saved, Slot};
use fbgemm::{Context, DType, Device, Result, Tensor, View};
use fbgemm_core::internal::random::mix;
use fbgemm_testkit::tables::encode_tables;
use fbgemm_testkit::tbe::{Case, Inputs, Spec};
use fbgemm_testkit::{Suite, is_full, to_f64};
use std::path::Path;

const SEED: u64 = 7;
const RATE: f32 = 0.125;

/// Whole tables under the single operators, with no module and no step.
struct Plain {
    tables: Tensor,
    slots: Vec<(Slot, Tensor)>,
    rate: Tensor,
    rounding: Tensor,
    step: Tensor,
}

impl Plain {
    fn new(context: &Context, plan: &Plan, optimizer: &Optimizer) -> Result<Self> {
        let slot = |&slot: &Slot| {
            Some((slot, context.zeros(optimizer.slot_dtype(slot), &[optimizer.slot_len(slot, plan)?]).unwrap()))
        };
        Ok(Self {
            tables: context.zeros(plan.table_dtype(), &[plan.elements()])?,
            slots: Slot::ALL.iter().filter_map(slot).collect(),
            rate: context.copy(&[RATE])?,
            rounding: context.copy(&[mix(SEED, 1) as i64, 0])?,
            step: context.copy(&[0i64])?,
        })
    }

    fn parts(&mut self) -> (State<'_>, &mut Tensor) {
        let state = State::new(&mut self.tables, &self.rate).with_rounding(&mut self.rounding);
        (self.slots.iter_mut().fold(state, |state, (slot, values)| state.with_slot(*slot, values)), &mut self.step)
    }

    fn update(&mut self, context: &Context, plan: &Plan, optimizer: &Optimizer, calls: &[Call]) -> Result<()> {
        let (state, step) = self.parts();
        ops::advance(context, plan, optimizer, state, step, true)?;
        let forward = |call: &Call| {
            ops::forward(context, plan, &self.tables, &call.inputs.batch(), Options::new().with_step(&self.step))
        };
        let saved: Vec<_> = calls.iter().map(forward).collect::<Result<_>>()?;
        let parts: Vec<_> = saved.iter().zip(calls).map(|((_, saved), call)| (saved, call.gradient.view())).collect();
        let (merged, gradient) = Saved::merge(context, plan, &parts)?;
        ops::backward(context, plan, optimizer, self.parts().0, &merged, &gradient)
    }
}

enum Tier {
    Whole(Box<EmbeddingBags>),
    Stored(Box<StoredBags>),
}

enum Kept {
    Saved(Saved<'static>),
    Pending(Pending),
}

/// A forward call whose update has not come yet.
struct Call {
    inputs: Inputs,
    kept: Kept,
    gradient: Tensor,
}

fn all_rows(plan: &Plan, table: usize) -> Vec<i64> {
    (0..plan.tables()[table].rows as i64).collect()
}

/// Its cache has room for no row, for about a batch, or for all.
fn open_store(context: &Context, plan: &Plan, optimizer: Optimizer, folder: &Path, rng: &mut Rng) -> Result<Tier> {
    let builder = StoredBags::builder(plan.to_builder().build()?).optimizer(optimizer).learning_rate(RATE);
    let builder = builder.cache_rows([0, plan.rows() / 4, plan.rows()][rng.usize(..3)]);
    builder.seed(SEED).memory(8000).open(context, folder).map(|bags| Tier::Stored(Box::new(bags)))
}

impl Tier {
    fn lookup(&mut self, batch: &Batch<'_>) -> Result<Tensor> {
        match self {
            Self::Whole(bags) => bags.lookup(batch),
            Self::Stored(bags) => bags.lookup(batch),
        }
    }

    fn prefetch(&mut self, batch: &Batch<'_>) -> Result<()> {
        match self {
            Self::Whole(bags) => bags.prefetch(batch),
            Self::Stored(bags) => bags.prefetch(batch),
        }
    }

    fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Kept)> {
        match self {
            Self::Whole(bags) => bags.forward(batch).map(|(output, saved)| (output, Kept::Saved(saved))),
            Self::Stored(bags) => bags.forward(batch).map(|(output, pending)| (output, Kept::Pending(pending))),
        }
    }

    fn update(&mut self, calls: &[(&Kept, View<'_>)]) -> Result<()> {
        let mut saved = Vec::new();
        let mut pending = Vec::new();
        for &(kept, gradient) in calls {
            match kept {
                Kept::Saved(own) => saved.push((own, gradient)),
                Kept::Pending(own) => pending.push((own, gradient)),
            }
        }
        match self {
            Self::Whole(bags) => bags.backward_accumulated(&saved),
            Self::Stored(bags) => bags.backward_accumulated(&pending),
        }
    }

    fn read(&mut self, context: &Context, plan: &Plan, table: usize) -> Result<Vec<f64>> {
        Ok(match self {
            Self::Whole(bags) => to_f64(context, bags.table(table)?),
            Self::Stored(bags) => to_f64(&Context::cpu(), &bags.read(table, None, &all_rows(plan, table))?),
        })
    }

    fn write(&mut self, context: &Context, plan: &Plan, table: usize, values: &Tensor) -> Result<()> {
        match self {
            Self::Whole(bags) => context.copy_into(values, bags.table_mut(table)?),
            Self::Stored(bags) => bags.write(table, None, &all_rows(plan, table), values),
        }
    }

    /// Saves the module and loads it again. On a GPU, whole tables go to any of their places.
    fn reload(
        self,
        context: &Context,
        plan: &Plan,
        optimizer: Optimizer,
        folder: &Path,
        rng: &mut Rng,
    ) -> Result<Self> {
        let file = folder.join("saved");
        match self {
            Self::Stored(mut bags) => {
                bags.checkpoint(&[])?;
                drop(bags);
                return open_store(context, plan, optimizer, folder, rng);
            }
            Self::Whole(bags) => bags.save(&file)?,
        }
        let bags = match rng.usize(..4) {
            sets @ 0..3 if context.device() != Device::Cpu => {
                EmbeddingBags::load_into_host_memory(context, &file, GpuCache::from_sets(sets))?.0
            }
            _ => EmbeddingBags::load(context, &file)?,
        };
        Ok(Self::Whole(Box::new(bags)))
    }
}

fn run(context: &Context, spec: Spec, optimizer: Optimizer, is_stored: bool) -> Result<()> {
    let mut rng = Rng::with_seed(spec.seed);
    let mut case = Case::new(spec);
    let folder = tempfile::tempdir().unwrap();
    let plan = &case.plan.to_builder().build()?;
    let folder = folder.path();
    let mut plain = Plain::new(context, plan, &optimizer)?;
    let mut tier = if is_stored {
        open_store(context, plan, optimizer, folder, &mut rng)?
    } else {
        let builder = EmbeddingBags::builder(plan.to_builder().build()?).optimizer(optimizer).learning_rate(RATE);
        let bags = Tier::Whole(Box::new(builder.seed(SEED).build(context)?));
        bags.reload(context, plan, optimizer, folder, &mut rng)?
    };
    let tables = plan.tables().len();
    let mut prefetched = Vec::<Inputs>::new();
    let mut open = Vec::<Call>::new();

    // The first moves write every table, and the last read them.
    for number in 0..60 + 2 * tables {
        let what = format!("move {number} of {:?} under {:?}", case.spec, optimizer.algorithm);
        let (action, table) = match number {
            _ if number < tables => (0, number),
            _ if number >= 60 + tables => (1, number % tables),
            _ => (rng.u8(..18), rng.usize(..tables)),
        };
        let range = plan.element_range(table).unwrap();
        case.draw_batch();
        let mut batch = || match prefetched.len() {
            waiting if waiting > 0 && rng.u8(..4) > 0 => prefetched.remove(rng.usize(..waiting)),
            _ => case.inputs(context),
        };
        match action {
            0 => {
                let all = encode_tables(context, plan, &case.random(plan.values(), plan.table_dtype()));
                let values = context.copy(all.view().narrow(0, range.start, range.len())?)?;
                context.copy_into(&values, plain.tables.view_mut().slice(range.start, range.len())?)?;
                tier.write(context, plan, table, &values)?;
            }
            1 => assert_eq!(tier.read(context, plan, table)?, to_f64(context, &plain.tables)[range], "{what}"),
            2 => {
                open.clear();
                tier = tier.reload(context, plan, optimizer, folder, &mut rng)?;
            }
            3..6 => {
                prefetched.push(case.inputs(context));
                tier.prefetch(&prefetched[prefetched.len() - 1].batch())?;
            }
            6..12 => {
                let inputs = batch();
                let expected = ops::lookup(context, plan, &plain.tables, &inputs.batch(), Options::new())?;
                let output = if action == 6 {
                    tier.lookup(&inputs.batch())?
                } else {
                    let (output, kept) = tier.forward(&inputs.batch())?;
                    open.push(Call { inputs, kept, gradient: context.copy(&output)? });
                    output
                };
                assert_eq!(to_f64(context, &output), to_f64(context, &expected), "{what}");
            }
            _ if open.is_empty() => drop(prefetched.pop()),
            12 => drop(open.pop()),
            13 => {
                let misshapen = context.zeros(DType::F32, &[1, 1, 1])?;
                assert!(tier.update(&[(&open[0].kept, misshapen.view())]).is_err(), "{what}");
            }
            _ => {
                rng.shuffle(&mut open);
                let calls = open.split_off(if action == 14 { 0 } else { open.len() - 1 });
                plain.update(context, plan, &optimizer, &calls)?;
                tier.update(&calls.iter().map(|call| (&call.kept, call.gradient.view())).collect::<Vec<_>>())?;
            }
        }
    }
    Ok(())
}

fn run_seeds(context: &Context, spec: &Spec, optimizer: impl Into<Optimizer>, seeds: u64) {
    let mut optimizer = optimizer.into();
    optimizer.eps = 0.0625;
    for seed in 0..if is_full() { 20 * seeds } else { seeds } {
        let spec = Spec { seed, bounds_check: BoundsCheck::Ignore, ..spec.clone() };
        run(context, spec, optimizer, seed % 3 == 2).unwrap();
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("every_tier_equals_plain_tables", |context| {
        let spec = Spec { dims: vec![8, 16, 8], table_dtype: DType::F16, bags: 8, ..Spec::default() };
        run_seeds(context, &spec, Algorithm::Adam, 6);
    });
    suite.on_devices_sparingly("every_tier_equals_plain_tables_of_bytes", |context| {
        let spec = Spec { dims: vec![8, 5, 16], table_dtype: DType::U8, bags: 4, ..Spec::default() };
        let mut narrow = Optimizer::new(Algorithm::PartialRowwiseAdam);
        narrow.momentum1_dtype = DType::BF16;
        run_seeds(context, &spec, narrow, 3);
        run_seeds(context, &Spec { table_dtype: DType::F8E4M3, ..spec }, Algorithm::RowwiseRmsprop, 3);
    });
    // Most of these batches are sorted by table.
    suite.on_real_gpus("every_tier_equals_plain_tables_in_large_batches", |context| {
        run_seeds(
            context,
            &Spec { dims: vec![8, 16, 8], bags: 60_000, ..Spec::default() },
            Algorithm::RowwiseAdagrad,
            3,
        );
    });
    suite.on_hardware("every_tier_equals_plain_tables_of_other_kinds", |context| {
        let spec = Spec { dims: vec![7, 130, 33], weighted: true, variable: true, ..Spec::default() };
        run_seeds(context, &Spec { table_dtype: DType::BF16, ..spec.clone() }, Algorithm::RowwiseAdagrad, 12);
        let mut narrow = Optimizer::new(Algorithm::Adam);
        narrow.momentum1_dtype = DType::BF16;
        narrow.momentum2_dtype = DType::BF16;
        run_seeds(context, &spec, narrow, 3);
        run_seeds(context, &Spec { bags: 300, ..spec }, Algorithm::PartialRowwiseLamb, 6);
    });
}
