//! `fbgemm bench device` and `device-with-speclist`.

use super::Common;
use super::config::Config;
use super::flags::{self, Location, Precision, name};
use super::memory::{self, Need};
use super::reference::{check_lookup, read, touched_rows};
use super::report::{Phase, Report};
use super::requests::{self, First, Request, floats, noise};
use super::spec::Spec;
use super::timing::Clock;
use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Optimizer, Plan, Pooling, Saved, Slot, ops};
use fbgemm::{Context, Device, Tensor, View};
use std::path::PathBuf;

/// The learning rate and `eps` of FBGEMM's benchmarks.
const RATE: f32 = 0.1;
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
enum Rule {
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
    optimizer: Option<Rule>,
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
    /// Files go in a new folder whose name starts with this, and are removed afterwards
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
    fn rule(&self) -> Rule {
        self.optimizer.unwrap_or(if self.no_row_wise { Rule::Adagrad } else { Rule::RowwiseAdagrad })
    }

    fn optimizer(&self) -> Optimizer {
        let mut optimizer = Optimizer::new(match self.rule() {
            _ if self.emb_op_type == Kind::Dense => Algorithm::Sgd,
            Rule::Sgd => Algorithm::Sgd,
            Rule::Adagrad => Algorithm::Adagrad,
            Rule::RowwiseAdagrad => Algorithm::RowwiseAdagrad,
            Rule::Adam => Algorithm::Adam,
            Rule::PartialRowwiseAdam => Algorithm::PartialRowwiseAdam,
            Rule::Lamb => Algorithm::Lamb,
            Rule::PartialRowwiseLamb => Algorithm::PartialRowwiseLamb,
            Rule::LarsSgd => Algorithm::LarsSgd,
        });
        (optimizer.eps, optimizer.stochastic_rounding) = (RATE, self.storage.emb_stochastic_rounding);
        optimizer
    }
}

/// The bytes of optimizer state for a row of this width.
fn state_bytes(optimizer: &Optimizer, dim: usize) -> f64 {
    let elements = |dim| {
        let plan = Plan::builder().table(1, dim).build().ok();
        Slot::ALL.iter().filter_map(|&slot| optimizer.slot_len(slot, plan.as_ref()?)).sum::<usize>() as f64
    };
    4.0 * (elements(1) + (elements(2) - elements(1)) * (dim as f64 - 1.0))
}

/// A module with all that its backward pass needs.
struct Trainer {
    bags: EmbeddingBags,
    dense: bool,
    /// Long enough for any batch's output.
    gradient: Tensor,
    /// For each feature, whether its weights get a gradient.
    wanted: Option<Tensor>,
}

impl Trainer {
    /// The gradient of all rows, if the module is dense.
    fn backward(&mut self, batch: &Batch<'_>, (output, saved): &(Tensor, Saved<'_>)) -> Result<Option<Tensor>> {
        let gradient = self.gradient.view().narrow(0, 0, output.view().len())?.reshape(output.shape())?;
        let (context, plan) = (self.bags.context(), self.bags.plan());
        if let Some(wanted) = &self.wanted {
            let options = ops::WeightsOptions::new().features(wanted);
            ops::sample_weights_gradient(context, plan, self.bags.storage(), batch, gradient, options)?;
        }
        if self.dense {
            return Ok(Some(ops::dense_gradient(context, plan, saved, gradient)?));
        }
        self.bags.backward(saved, gradient)?;
        Ok(None)
    }

    /// A row of a tensor that is laid out as the tables are.
    fn row(&self, tables: View<'_>, table: usize, row: usize) -> Result<Vec<f64>> {
        let (plan, dim) = (self.bags.plan(), self.bags.plan().tables()[table].dim);
        let start = plan.element_range(table).unwrap_or_default().start + row * dim;
        read(self.bags.context(), tables, start..start + dim)
    }

    /// Takes the first step, and compares samples of its results with the reference.
    fn check(&mut self, spec: &Spec, first: &First, request: &Request) -> Result<()> {
        let (batch, context, dtype) =
            (request.batch(spec), self.bags.context().clone(), self.bags.plan().table_dtype());
        let (looked_up, forward) = (self.bags.lookup(&batch)?, self.bags.forward(&batch)?);
        for output in [&looked_up, &forward.0] {
            check_lookup(&context, (spec, first), output.view(), 1e-4, |table, row| {
                self.row(self.bags.storage(), table, row)
            })?;
        }
        let touched = touched_rows(spec, first, |at| noise(GRADIENT_SEED, at));
        let before =
            touched.iter().map(|own| self.row(self.bags.storage(), own.table, own.row)).collect::<Result<Vec<_>>>()?;
        let dense = self.backward(&batch, &forward)?;
        touched.iter().zip(before).try_for_each(|(own, before)| {
            let found = self.row(dense.as_ref().map_or(self.bags.storage(), Tensor::view), own.table, own.row)?;
            match dense {
                Some(_) => own.check(dtype, &vec![0.0; found.len()], &found, &own.gradient),
                None => own.check(dtype, &found, &before, &own.first_step(self.bags.optimizer(), RATE.into(), &before)),
            }
        })
    }
}

fn trainer(context: &Context, options: &Options, plan: Plan, longest: usize, rng: &mut Rng) -> Result<Trainer> {
    let wanted = options.weighted_num_requires_grad.map(|count| {
        let mut flags: Vec<_> = (0..plan.feature_count()).map(|feature| i32::from(feature < count)).collect();
        rng.shuffle(&mut flags);
        context.copy(&flags)
    });
    let gradient = floats(context, plan.output_dtype(), longest, |at| noise(GRADIENT_SEED, at))?;
    let builder =
        EmbeddingBags::builder(plan).optimizer(options.optimizer()).learning_rate(RATE).seed(options.common.seed);
    Ok(Trainer {
        bags: builder.build(context)?,
        dense: options.emb_op_type == Kind::Dense,
        gradient,
        wanted: wanted.transpose()?,
    })
}

pub fn run(options: &Options) -> Result<String> {
    let (storage, common, mut rng) = (&options.storage, &options.common, Rng::with_seed(options.common.seed));
    let mut spec = Spec::new(&Config::new(&options.tables)?, storage.pooling(), &mut rng)?;
    if let Some(count) = options.weighted_num_requires_grad {
        let features = spec.features.len();
        ensure!(count <= features, "--weighted-num-requires-grad is {count}, but there are {features} features");
        spec.weighted = true;
    }
    let precision = storage.emb_weights_dtype.unwrap_or(Precision::Fp32);
    let dtype = precision.float("--emb-weights-dtype")?;
    let output = storage.emb_output_dtype.unwrap_or(Precision::Fp32).float("--emb-output-dtype")?;
    let (context, optimizer, dense) =
        (&storage.open(common.device)?, options.optimizer(), options.emb_op_type == Kind::Dense);
    let on_host = matches!(storage.emb_location, Location::Managed | Location::ManagedCaching);
    if options.emb_op_type == Kind::Ssd || (on_host && context.device() != Device::Cpu) {
        let (prefix, share) = (options.ssd_prefix.display(), options.cache_load_factor);
        bail!("tables in files under {prefix}, or behind a cache for {share} of their rows, cannot be timed yet");
    }

    let row_bytes = |dim: usize| dim as f64 * dtype.size() as f64;
    let beside_row = |dim| if dense { row_bytes(dim) } else { state_bytes(&optimizer, dim) };
    let beside =
        if dense { "their gradient, by --emb-op-type" } else { "the optimizer's state, by --optimizer or --row-wise" };
    let mut needs = Vec::from(memory::of_traffic(&spec, common.requests(), 3, output.size()));
    needs.extend([
        memory::of_tables(&spec, row_bytes),
        Need(memory::of_tables(&spec, beside_row).0, beside.into()),
        Clock::need(common),
    ]);
    memory::require(context, needs)?;
    let plan = spec.tables.iter().fold(Plan::builder(), |plan, &(rows, dim)| plan.table(rows, dim));
    let plan =
        plan.features(spec.features.clone()).table_dtype(dtype).output_dtype(output).pooling(spec.pooling).build()?;

    let mut clock = Clock::new(context, common)?;
    let (first, requests) = requests::draw(context, &spec, common.requests(), &mut rng)?;
    let longest = match spec.pooling {
        Pooling::None => requests.iter().map(Request::lookups).max().unwrap_or(0) * spec.dim(0),
        _ => spec.output_len(&spec.lookups) as usize,
    };
    let mut trainer = trainer(context, options, plan, longest, &mut rng)?;
    trainer.check(&spec, &first, &requests[0])?;
    let batch = |number: usize| requests[number % requests.len()].batch(&spec);
    let [lookup] = clock.repeat(|clock, number| Ok([clock.time(|| Ok(trainer.bags.lookup(&batch(number))?))?.0]))?;
    let [forward, backward] = clock.repeat(|clock, number| {
        let (forward, results) = clock.time(|| Ok(trainer.bags.forward(&batch(number))?))?;
        Ok([forward, clock.time(|| trainer.backward(&batch(number), &results))?.0])
    })?;

    let bytes = first.bytes(&spec, &requests[0], output.size(), row_bytes);
    let written = if dense {
        memory::of_tables(&spec, row_bytes).0 - bytes.rows(row_bytes)
    } else {
        bytes.rows(row_bytes) + 2.0 * bytes.rows(beside_row)
    };
    let phase = |name: &str, samples, passes: f64, more: f64| Phase {
        name: name.into(),
        samples,
        counted_bytes: passes * bytes.counted,
        least_bytes: bytes.least + more,
    };
    let (kind, rule) =
        (name(options.emb_op_type), if dense { "no optimizer".to_owned() } else { name(options.rule()) });
    let (summary, mut facts) = first.describe(&spec, &name(precision));
    (facts["kind"], facts["optimizer"]) = (kind.as_str().into(), (!dense).then_some(rule.as_str()).into());
    let phases = vec![
        phase("lookup", lookup, 1.0, 0.0),
        phase("forward", forward, 1.0, 0.0),
        phase("backward", backward, 2.0, written),
    ];
    Report { summary: format!("{summary}; {kind}, {rule}"), kind, facts, phases }.finish(&clock)
}
