//! `fbgemm bench ops`.

use super::Common;
use super::memory::{self, Need};
use super::operators::{COLLECTIVES, Call, Case, GROUPS, Sizes};
use super::reference::{compare, read};
use super::report::{Phase, Report};
use super::timing::{Clock, Sample};
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::{Context, DType, Device, Tensor};

#[derive(clap::Args)]
pub struct Options {
    /// Only the operators that have this in their name, such as jagged/ or softmax
    filter: Option<String>,
    /// The batch size of the inputs [default: 512 on the CPU, 8192 on a GPU]
    #[arg(long, value_name = "B", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    samples: Option<u32>,
    #[command(flatten)]
    common: Common,
}

/// Compares a sample of the result with the reference, and returns its size in bytes.
fn check(context: &Context, name: &str, case: &Case<'_>, result: &Tensor, rng: &mut Rng) -> Result<usize> {
    let len = result.view().len();
    for at in (0..len.min(64)).map(|sample| if sample == 0 { len - 1 } else { rng.usize(..len) }) {
        let found = read(context, result.view(), at..at + 1)?;
        compare(
            format_args!("element {at} of {name}"),
            result.dtype(),
            &found,
            &[(case.expected)(at)],
            case.tolerance,
        )?;
    }
    Ok(len * result.dtype().size())
}

fn time(clock: &mut Clock<'_>, name: String, case: &Case<'_>, rng: &mut Rng) -> Result<Phase> {
    let context = clock.context;
    let call = || match case.call {
        Call::Fresh(call) => call().map(drop),
        Call::InPlace(target, call) => call(target.borrow_mut().view_mut()),
    };
    let written = match case.call {
        Call::Fresh(call) => check(context, &name, case, &call()?, rng)?,
        Call::InPlace(target, _) => {
            call()?;
            check(context, &name, case, &target.borrow(), rng)?
        }
    };
    let bytes = (case.read + written) as f64;
    // Waiting for a GPU takes as long as a small operator, so several calls share one wait.
    let calls = if context.device() == Device::Cpu || clock.options.bench_flush_gpu_cache_size > 0 { 1 } else { 8 };
    let [samples] = clock.repeat(|clock, _| {
        let (all, ()) = clock.time(|| (0..calls).try_for_each(|_| Ok(call()?)))?;
        Ok([Sample { seconds: all.seconds / f64::from(calls), ..all }])
    })?;
    Ok(Phase { name, samples, counted_bytes: bytes, least_bytes: bytes })
}

pub fn run(options: &Options) -> Result<String> {
    let common = &options.common;
    let context = &options.common.device.open()?;
    let filter = options.filter.as_deref().unwrap_or_default().to_lowercase();
    let groups =
        GROUPS.iter().filter(|group| group.module != COLLECTIVES || matches!(context.device(), Device::Cuda(_)));
    let names: Vec<Vec<_>> = groups
        .clone()
        .map(|group| group.operators.iter().map(|name| format!("{}/{name}", group.module)).collect())
        .collect();
    let chosen = |name: &String| name.to_lowercase().contains(&filter);
    ensure!(
        names.iter().flatten().any(chosen),
        "no operator has `{filter}` in its name. On {} they are:\n  {}",
        context.device(),
        names.concat().join("\n  ")
    );

    let on_cpu = context.device() == Device::Cpu;
    let samples = if on_cpu { 512 } else { 8192 };
    let dtype = if on_cpu { DType::F32 } else { DType::F16 };
    let sizes = Sizes { samples: options.samples.map_or(samples, |given| given as usize), dtype, seed: common.seed };
    let need = Need::new(
        sizes.samples as f64 * 5e5,
        format!("inputs and results for {} samples, by --samples", sizes.samples),
    );
    memory::require(context, vec![need, Clock::need(common)])?;
    let mut clock = Clock::new(context, common)?;
    let mut rng = Rng::with_seed(common.seed);
    let mut phases = Vec::new();
    for (group, names) in groups.zip(&names).filter(|(_, names)| names.iter().any(chosen)) {
        (group.cases)(context, sizes, &mut |cases| {
            for (name, case) in names.iter().zip(cases).filter(|(name, _)| chosen(name)) {
                phases.push(time(&mut clock, name.clone(), case, &mut rng)?);
            }
            Ok(())
        })?;
    }
    let summary = format!("operators on {} samples, with jagged values of {dtype}", sizes.samples);
    let facts = serde_json::json!({"samples": sizes.samples, "dtype": dtype});
    Report { kind: "ops".into(), summary, facts, phases }.finish(&clock)
}
