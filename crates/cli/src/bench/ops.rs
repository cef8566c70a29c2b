//! `fbgemm bench ops`.

use super::Common;
use super::memory::{self, Need};
use super::operators::{Case, GROUPS, Sizes};
use super::reference::{compare, read};
use super::report::{Phase, Report};
use super::timing::{Clock, Sample};
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::{DType, Device};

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

fn time(clock: &mut Clock<'_>, name: String, case: &Case<'_>, rng: &mut Rng) -> Result<Phase> {
    let (context, result) = (clock.context, (case.call)()?);
    let len = result.view().len();
    for at in (0..len.min(64)).map(|sample| if sample == 0 { len - 1 } else { rng.usize(..len) }) {
        let found = read(context, result.view(), at..at + 1)?;
        compare(format_args!("element {at} of {name}"), result.dtype(), &found, &[(case.expected)(at)], case.slack)?;
    }
    let bytes = (case.read + len * result.dtype().size()) as f64;
    drop(result);
    // Waiting for a GPU takes as long as a small operator, so several calls share one wait.
    let calls = if context.device() == Device::Cpu || clock.options.bench_flush_gpu_cache_size > 0 { 1 } else { 8 };
    let [samples] = clock.repeat(|clock, _| {
        let (all, ()) = clock.time(|| (0..calls).try_for_each(|_| Ok((case.call)().map(drop)?)))?;
        Ok([Sample { seconds: all.seconds / f64::from(calls), ..all }])
    })?;
    Ok(Phase { name, samples, counted_bytes: bytes, least_bytes: bytes })
}

pub fn run(options: &Options) -> Result<String> {
    let filter = options.filter.as_deref().unwrap_or_default().to_lowercase();
    let names =
        GROUPS.map(|group| group.operators.iter().map(|name| format!("{}/{name}", group.module)).collect::<Vec<_>>());
    let chosen = |name: &String| name.to_lowercase().contains(&filter);
    ensure!(
        names.iter().flatten().any(chosen),
        "no operator has `{filter}` in its name. They are:\n  {}",
        names.concat().join("\n  ")
    );

    let (common, context) = (&options.common, &options.common.device.open()?);
    let (samples, dtype) = if context.device() == Device::Cpu { (512, DType::F32) } else { (8192, DType::F16) };
    let sizes = Sizes { samples: options.samples.map_or(samples, |given| given as usize), dtype, seed: common.seed };
    let need =
        Need(sizes.samples as f64 * 5e5, format!("inputs and results for {} samples, by --samples", sizes.samples));
    memory::require(context, vec![need, Clock::need(common)])?;
    let (mut clock, mut rng, mut phases) = (Clock::new(context, common)?, Rng::with_seed(common.seed), Vec::new());
    for (group, names) in GROUPS.iter().zip(&names).filter(|(_, names)| names.iter().any(chosen)) {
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
