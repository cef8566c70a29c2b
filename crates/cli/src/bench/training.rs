//! `fbgemm bench device` and `device-with-speclist`.

use super::Common;
use super::config::Config;
use super::flags::{self, Location, Precision, name};
use super::memory::{self, Need};
use super::module::{ForBackward, LEARNING_RATE, Module, Placement};
use super::reference::{check_lookup, read, touched_rows};
use super::report::{Phase, Report};
use super::requests::{self, First, Request, floats, noise};
use super::spec::Spec;
use super::timing::Clock;
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::tbe::{Algorithm, Batch, Optimizer, Plan, Pooling, Slot};
use fbgemm::{Context, DType, Device, Tensor};
use std::path::PathBuf;

/// The smallest cache of tables in files.
const MIN_CACHE_BYTES: f64 = 4e6;
const GRADIENT_SEED: u64 = 2;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// The optimizer runs inside the backward pass
    Split,
    /// The backward pass gives the gradient of all rows
    Dense,
    /// As split, with the tables in files
    Ssd,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OptimizerName {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    PartialRowwiseAdam,
    Lamb,
    PartialRowwiseLamb,
    LarsSgd,
}

#[derive(clap::Args)]
pub struct Options {
    /// The kind of module
    #[arg(long, value_enum, value_name = "KIND", ignore_case = true, default_value_t = Kind::Split)]
    emb_op_type: Kind,
    /// [default: by --row-wise]
    #[arg(long, value_enum, value_name = "NAME")]
    optimizer: Option<OptimizerName>,
    /// Train with row-wise Adagrad [default]
    #[arg(long, overrides_with = "no_row_wise")]
    row_wise: bool,
    /// Train with Adagrad
    #[arg(long)]
    no_row_wise: bool,
    /// This many features' weights get a gradient. It implies --tbe-weighted
    #[arg(long, value_name = "N")]
    weighted_num_requires_grad: Option<usize>,
    /// The share of all rows that a cache has room for
    #[arg(long, value_name = "SHARE", default_value_t = 0.2)]
    cache_load_factor: f64,
    /// Files go in a new directory whose name starts with this, and are removed afterwards
    #[arg(long, value_name = "PATH", default_value = "/tmp/ssd_benchmark")]
    ssd_prefix: PathBuf,
    #[command(flatten)]
    tables: flags::Tables,
    #[command(flatten)]
    storage: flags::Storage,
    #[command(flatten)]
    common: Common,
}

impl Options {
    fn optimizer_name(&self) -> OptimizerName {
        self.optimizer.unwrap_or(if self.no_row_wise { OptimizerName::Adagrad } else { OptimizerName::RowwiseAdagrad })
    }

    fn optimizer(&self) -> Optimizer {
        let mut optimizer = Optimizer::new(match self.optimizer_name() {
            _ if self.emb_op_type == Kind::Dense => Algorithm::Sgd,
            OptimizerName::Sgd => Algorithm::Sgd,
            OptimizerName::Adagrad => Algorithm::Adagrad,
            OptimizerName::RowwiseAdagrad => Algorithm::RowwiseAdagrad,
            OptimizerName::Adam => Algorithm::Adam,
            OptimizerName::PartialRowwiseAdam => Algorithm::PartialRowwiseAdam,
            OptimizerName::Lamb => Algorithm::Lamb,
            OptimizerName::PartialRowwiseLamb => Algorithm::PartialRowwiseLamb,
            OptimizerName::LarsSgd => Algorithm::LarsSgd,
        });
        optimizer.eps = LEARNING_RATE;
        optimizer.stochastic_rounding = self.storage.emb_stochastic_rounding;
        optimizer
    }
}

/// The bytes of optimizer state for a row of this dim.
fn state_bytes(optimizer: &Optimizer, dim: usize) -> f64 {
    let elements = |dim| {
        let plan = Plan::builder().table(1, dim).build().ok();
        Slot::ALL.iter().filter_map(|&slot| optimizer.slot_len(slot, plan.as_ref()?)).sum::<usize>() as f64
    };
    4.0 * (elements(1) + (elements(2) - elements(1)) * (dim as f64 - 1.0))
}

/// A module with all that its backward pass needs.
struct Trainer {
    module: Module,
    /// Long enough for any batch's output.
    gradient: Tensor,
    /// For each feature, whether its weights get a gradient.
    wanted: Option<Tensor>,
}

impl Trainer {
    fn backward(&mut self, batch: &Batch<'_>, output: Tensor, for_backward: ForBackward) -> Result<Option<Tensor>> {
        let gradient = self.gradient.view().narrow(0, 0, output.view().len())?.reshape(output.shape())?;
        self.module.backward(batch, for_backward, gradient, self.wanted.as_ref().map(Tensor::view))
    }

    /// Takes the first step, and compares samples of its results with the reference.
    fn check(
        &mut self,
        context: &Context,
        spec: &Spec,
        first: &First,
        batch: &Batch<'_>,
        optimizer: &Optimizer,
        dtype: DType,
    ) -> Result<()> {
        let touched = touched_rows(spec, first, |at| noise(GRADIENT_SEED, at));
        let before =
            touched.iter().map(|sample| self.module.row(sample.table, sample.row)).collect::<Result<Vec<_>>>()?;
        let looked_up = self.module.lookup(batch)?;
        let (trained, for_backward) = self.module.forward(batch)?;
        for output in [&looked_up, &trained] {
            check_lookup(context, spec, first, output.view(), 1e-4, |table, row| self.module.row(table, row))?;
        }
        let dense = self.backward(batch, trained, for_backward)?;
        touched.iter().zip(before).try_for_each(|(sample, before)| {
            let Some(dense) = &dense else {
                let step = sample.first_step(optimizer, LEARNING_RATE.into(), &before);
                return sample.check(dtype, &self.module.row(sample.table, sample.row)?, &before, &step);
            };
            let start = spec.tables[..sample.table].iter().map(|(rows, dim)| rows * dim).sum::<usize>()
                + sample.row * before.len();
            let negated: Vec<_> = sample.gradient.iter().map(|part| -part).collect();
            sample.check(
                dtype,
                &read(context, dense.view(), start..start + before.len())?,
                &vec![0.0; before.len()],
                &negated,
            )
        })
    }
}

/// Where the tables go, once it is known that everything fits.
fn placement<'a>(
    context: &Context,
    options: &'a Options,
    spec: &Spec,
    dtype: DType,
    output: DType,
) -> Result<Placement<'a>> {
    let storage = &options.storage;
    let share = options.cache_load_factor;
    let optimizer = options.optimizer();
    let tables = memory::of_tables(spec, |dim| dim as f64 * dtype.size() as f64);
    let state = memory::of_tables(spec, |dim| state_bytes(&optimizer, dim)).bytes;
    let state = Need::new(state, "the optimizer's state, by --optimizer or --row-wise");
    let cache = "the cache, by --cache-load-factor";
    let mut needs = Vec::from(memory::of_traffic(spec, options.common.requests(), 3, output.size()));
    needs.push(Clock::need(&options.common));
    let on_gpu = context.device() != Device::Cpu;
    let location = storage.emb_location;
    if options.emb_op_type == Kind::Ssd || (on_gpu && location == Location::ManagedCaching) {
        ensure!(share > 0.0 && share <= 1.0, "--cache-load-factor must be above 0 and at most 1, but is {share}");
        let given = storage.emb_cache_dtype.map(|given| given.float("--emb-cache-dtype")).transpose()?.unwrap_or(dtype);
        ensure!(given == dtype, "--emb-cache-dtype must be {dtype}, the tables' type, but is {given}");
    }
    let placement = match options.emb_op_type {
        Kind::Dense => {
            needs.extend([Need::new(tables.bytes, "their gradient, by --emb-op-type"), tables]);
            Placement::Dense
        }
        Kind::Ssd => {
            let bytes = (share * (tables.bytes + state.bytes)).max(MIN_CACHE_BYTES);
            memory::require(&Context::cpu(), vec![Need::new(bytes, cache)])?;
            Placement::Ssd { prefix: &options.ssd_prefix, cache_bytes: bytes as usize }
        }
        Kind::Split if on_gpu && location != Location::Device => {
            let share = Some(share).filter(|_| location == Location::ManagedCaching);
            if let Some(share) = share {
                needs.push(Need::new(share * tables.bytes, cache));
            }
            memory::require(&Context::cpu(), vec![tables, state])?;
            Placement::Host(share)
        }
        Kind::Split => {
            needs.extend([tables, state]);
            Placement::Device
        }
    };
    memory::require(context, needs)?;
    Ok(placement)
}

pub fn run(options: &Options) -> Result<String> {
    let storage = &options.storage;
    let common = &options.common;
    let mut rng = Rng::with_seed(options.common.seed);
    let mut spec = Spec::new(&Config::new(&options.tables)?, storage.pooling(), &mut rng)?;
    if let Some(count) = options.weighted_num_requires_grad {
        let features = spec.features.len();
        ensure!(count <= features, "--weighted-num-requires-grad is {count}, but there are {features} features");
        spec.weighted = true;
    }
    let precision = storage.emb_weights_dtype.unwrap_or(Precision::Fp32);
    let dtype = precision.float("--emb-weights-dtype")?;
    let output = storage.emb_output_dtype.unwrap_or(Precision::Fp32).float("--emb-output-dtype")?;
    let context = &storage.open(common.device)?;
    let optimizer = options.optimizer();
    let dense = options.emb_op_type == Kind::Dense;
    let placement = placement(context, options, &spec, dtype, output)?;
    let plan = spec.tables.iter().fold(Plan::builder(), |plan, &(rows, dim)| plan.table(rows, dim));
    let plan = plan
        .features(spec.features.clone())
        .table_dtype(dtype)
        .output_dtype(output)
        .pooling(spec.pooling)
        .bounds_check(storage.bounds_check())
        .build()?;

    let mut clock = Clock::new(context, common)?;
    let (first, requests) = requests::draw(context, &spec, common.requests(), &mut rng)?;
    let longest = match spec.pooling {
        Pooling::None => requests.iter().map(Request::lookups).max().unwrap_or(0) * spec.dim(0),
        _ => spec.output_len(&spec.lookups) as usize,
    };
    let wanted = options.weighted_num_requires_grad.map(|count| {
        let mut flags: Vec<_> = (0..spec.features.len()).map(|feature| i32::from(feature < count)).collect();
        rng.shuffle(&mut flags);
        context.copy(&flags)
    });
    let mut trainer = Trainer {
        module: Module::new(context, plan, optimizer, common.seed, placement)?,
        gradient: floats(context, output, longest, |at| noise(GRADIENT_SEED, at))?,
        wanted: wanted.transpose()?,
    };
    let batch = |number: usize| requests[number % requests.len()].batch(&spec);
    trainer.check(context, &spec, &first, &batch(0), &optimizer, dtype)?;
    let [forward, backward] = clock.repeat(|clock, number| {
        let (forward, (output, for_backward)) = clock.time(|| trainer.module.forward(&batch(number)))?;
        let (backward, _) = clock.time(|| trainer.backward(&batch(number), output, for_backward))?;
        Ok([forward, backward])
    })?;
    let [lookup] = clock.repeat(|clock, number| Ok([clock.time(|| trainer.module.lookup(&batch(number)))?.0]))?;

    let row_bytes = |dim: usize| dim as f64 * dtype.size() as f64;
    let bytes = first.bytes(&spec, &requests[0], output.size(), row_bytes);
    let written = if dense {
        memory::of_tables(&spec, row_bytes).bytes - bytes.rows(row_bytes)
    } else {
        bytes.rows(row_bytes) + 2.0 * bytes.rows(|dim| state_bytes(&optimizer, dim))
    };
    let phase = |name: &str, samples, passes: f64, more: f64| Phase {
        name: name.into(),
        samples,
        counted_bytes: passes * bytes.counted,
        least_bytes: bytes.least + more,
    };
    let kind = name(options.emb_op_type);
    let optimizer_name = if dense { "no optimizer".to_owned() } else { name(options.optimizer_name()) };
    let (summary, mut facts) = first.describe(&spec, &name(precision));
    facts["kind"] = kind.as_str().into();
    facts["optimizer"] = (!dense).then_some(optimizer_name.as_str()).into();
    let phases = vec![
        phase("lookup", lookup, 1.0, 0.0),
        phase("forward", forward, 1.0, 0.0),
        phase("backward", backward, 2.0, written),
    ];
    Report { summary: format!("{summary}; {kind}, {optimizer_name}"), kind, facts, phases }.finish(&clock)
}
