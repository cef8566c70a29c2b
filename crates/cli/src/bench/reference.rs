//! Checks a sample of results against plain sums in `f64`.

use super::requests::{First, weight};
use super::spec::Spec;
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::tbe::{Algorithm, Optimizer, Pooling};
use fbgemm::{Context, DType, View, bf16, f16};
use std::ops::Range;

const SAMPLES: usize = 24;

/// Some elements of a contiguous view of any shape. Those of FP8 come as their bytes.
pub fn read(context: &Context, view: View<'_>, range: Range<usize>) -> Result<Vec<f64>> {
    let part = view.reshape(&[view.len()])?.narrow(0, range.start, range.len())?;
    Ok(match view.dtype() {
        DType::F16 => context.to_vec::<f16>(part)?.into_iter().map(f64::from).collect(),
        DType::BF16 => context.to_vec::<bf16>(part)?.into_iter().map(f64::from).collect(),
        DType::I32 => context.to_vec::<i32>(part)?.into_iter().map(f64::from).collect(),
        DType::I64 => context.to_vec::<i64>(part)?.into_iter().map(|value| value as f64).collect(),
        DType::U8 | DType::F8E4M3 => {
            context.to_vec::<u8>(part.reinterpret(DType::U8)?)?.into_iter().map(f64::from).collect()
        }
        _ => context.to_vec::<f32>(part)?.into_iter().map(f64::from).collect(),
    })
}

/// Each value may be off by `tolerance`, and by one ULP of its type.
pub fn compare(
    what: impl std::fmt::Display,
    dtype: DType,
    found: &[f64],
    expected: &[f64],
    tolerance: f64,
) -> Result<()> {
    let ulp = match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::BF16 => 2f64.powi(-7),
        DType::F32 => 2f64.powi(-23),
        _ => 0.0,
    };
    let subnormal_ulp = if dtype == DType::F16 { 2f64.powi(-24) } else { 0.0 };
    for (found, expected) in found.iter().zip(expected) {
        let close = (found - expected).abs() <= tolerance + subnormal_ulp + ulp * expected.abs();
        ensure!(
            close,
            "{what} has {found} where the reference has {expected}, so nothing was timed: please report this"
        );
    }
    Ok(())
}

/// Bags that are not empty, with their features. The search for each starts position a random one.
fn some_bags(spec: &Spec, first: &First) -> Vec<(usize, usize)> {
    let mut rng = Rng::with_seed(0);
    let find = |sample: usize| {
        let feature = sample * spec.features.len() / SAMPLES;
        let bags = spec.sources[feature].bags;
        let start = rng.usize(..bags.max(1));
        (start..bags)
            .chain(0..start)
            .find(|&bag| !first.positions(feature, bag..bag + 1).is_empty())
            .map(|bag| (feature, bag))
    };
    (0..SAMPLES).filter_map(find).collect()
}

/// Where a lookup goes in the output, and the factor that its row gets.
fn destination(spec: &Spec, first: &First, feature: usize, bag: usize, position: usize) -> (usize, f64) {
    match spec.pooling {
        Pooling::None => (position * spec.dim(feature), weight(spec, position)),
        Pooling::Mean => (
            spec.output_start(feature, bag),
            weight(spec, position) / first.positions(feature, bag..bag + 1).len() as f64,
        ),
        _ => (spec.output_start(feature, bag), weight(spec, position)),
    }
}

/// Checks an output of the first batch. `row` gives a row of a table, to within `precision` of its values.
pub fn check_lookup(
    context: &Context,
    spec: &Spec,
    first: &First,
    output: View<'_>,
    precision: f64,
    mut row: impl FnMut(usize, usize) -> Result<Vec<f64>>,
) -> Result<()> {
    for (feature, bag) in some_bags(spec, first) {
        let positions =
            first.positions(feature, bag..bag + 1).take(if spec.pooling == Pooling::None { 1 } else { usize::MAX });
        let mut start = 0;
        let mut sums = vec![0.0; spec.dim(feature)];
        let mut magnitude = 0.0;
        for position in positions {
            let values = row(spec.features[feature], first.indices[position] as usize)?;
            let (output_start, factor) = destination(spec, first, feature, bag, position);
            start = output_start;
            sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += factor * value);
            magnitude += factor * largest(&values);
        }
        let found = read(context, output, start..start + sums.len())?;
        compare(format_args!("bag {bag} of feature {feature}"), output.dtype(), &found, &sums, precision * magnitude)?;
    }
    Ok(())
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |top, value| value.abs().max(top))
}

/// A row that the first batch looks up, and the sum of its gradients.
pub struct Touched {
    pub table: usize,
    pub row: usize,
    pub gradient: Vec<f64>,
}

/// A few such rows, for an output whose gradient has the element `gradient(element)`.
pub fn touched_rows(spec: &Spec, first: &First, gradient: impl Fn(usize) -> f64) -> Vec<Touched> {
    let touch = |(feature, bag): (usize, usize)| {
        let table = spec.features[feature];
        let row = first.indices[first.positions(feature, bag..bag + 1).start];
        let mut sums = vec![0.0; spec.dim(feature)];
        for feature in (0..spec.features.len()).filter(|&feature| spec.features[feature] == table) {
            for bag in 0..spec.sources[feature].bags {
                for position in
                    first.positions(feature, bag..bag + 1).filter(|&position| first.indices[position] == row)
                {
                    let (start, factor) = destination(spec, first, feature, bag, position);
                    (start..).zip(&mut sums).for_each(|(element, sum)| *sum += factor * gradient(element));
                }
            }
        }
        Touched { table, row: row as usize, gradient: sums }
    };
    some_bags(spec, first).into_iter().step_by(3).map(touch).collect()
}

impl Touched {
    /// What an optimizer's first step, without weight decay, subtracts from the row `before`.
    pub fn first_step(&self, optimizer: &Optimizer, learning_rate: f64, before: &[f64]) -> Vec<f64> {
        let norm = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>().sqrt();
        let eps = f64::from(optimizer.eps);
        let typical = norm(&self.gradient) / (before.len() as f64).sqrt();
        let direction = |&g: &f64| match optimizer.algorithm {
            Algorithm::Adagrad | Algorithm::Adam | Algorithm::Lamb => g / (g.abs() + eps),
            Algorithm::RowwiseAdagrad | Algorithm::PartialRowwiseAdam | Algorithm::PartialRowwiseLamb => {
                g / (typical + eps)
            }
            _ => g,
        };
        let direction: Vec<_> = self.gradient.iter().map(direction).collect();
        let trust = norm(before) / norm(&direction).max(f64::MIN_POSITIVE.sqrt());
        let scale = match optimizer.algorithm {
            Algorithm::Lamb | Algorithm::PartialRowwiseLamb if trust > 0.0 => trust,
            Algorithm::LarsSgd => trust * f64::from(optimizer.eta),
            _ => 1.0,
        };
        direction.iter().map(|part| learning_rate * scale * part).collect()
    }

    /// Checks that `found` is `before` less `step`.
    pub fn check(&self, dtype: DType, found: &[f64], before: &[f64], step: &[f64]) -> Result<()> {
        let expected: Vec<_> = before.iter().zip(step).map(|(value, step)| value - step).collect();
        compare(
            format_args!("row {} of table {}", self.row, self.table),
            dtype,
            found,
            &expected,
            0.01 * largest(step) + 1e-7,
        )
    }
}
