//! Where each bag of a variable batch has its output, which is ordered by rank, feature and sample.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// The widths of the features' outputs.
#[derive(Clone, Copy)]
pub enum Widths<'a> {
    /// One for all.
    Alike(i64),
    /// Their prefix sums.
    Offsets(View<'a>),
}

/// A batch whose bags are ordered by feature, rank and sample.
pub struct VariableBatch<'a> {
    /// Each feature's first bag, and then their count.
    pub first_bags: View<'a>,
    /// `[features, ranks + 1]`: each rank's first sample in each feature.
    pub first_samples: View<'a>,
    /// An argument's name, and where it has the output of each rank and feature start.
    pub first_outputs: (&'static str, View<'a>),
    /// The elements of a bag's output.
    pub widths: Widths<'a>,
    /// The low bits of a word, which hold the sample.
    pub sample_bits: u32,
    /// The bags of all features.
    pub bags: usize,
}

/// What both back ends get. The lists are long enough for the features and ranks, of which there is one at least.
struct Job<'a> {
    first_bags: Ints<'a>,
    first_samples: Ints<'a>,
    first_outputs: Ints<'a>,
    first_columns: Option<Ints<'a>>,
    width: i64,
    features: usize,
    ranks: usize,
    sample_bits: u32,
    bags: usize,
    outputs: Tensor,
    words: Tensor,
}

/// For each bag, where its output starts, as `i64`, and an `i32` of its feature above the `sample_bits` of its sample.
pub fn describe_bags(context: &Context, batch: &VariableBatch<'_>) -> Result<(Tensor, Tensor)> {
    Operator::run(context, "generate_vbe_metadata", |op| {
        const SAMPLES: &str = "B_offsets_rank_per_feature";
        let &VariableBatch { sample_bits, bags, .. } = batch;
        let first_bags = Ints::offsets(op, "B_offsets", batch.first_bags)?;
        let features = first_bags.len() - 1;
        let [rows, columns] = validate::axes(SAMPLES, &batch.first_samples)?;
        if rows != features || features == 0 || columns < 2 {
            let expected = format_args!("of shape [{features}, ranks + 1], with a feature and a rank");
            return Err(Error::invalid(SAMPLES, expected, format_args!("of shape [{rows}, {columns}]")));
        }
        if sample_bits >= u32::BITS || features as u64 > 1 << (u32::BITS - sample_bits) {
            let expected = format_args!("below 32, and leave room for {features} features");
            return Err(Error::invalid("info_B_num_bits", expected, sample_bits));
        }
        if bags > i32::MAX as usize {
            return Err(Error::invalid("total_B", "below 2^31", bags));
        }
        let ranks = columns - 1;
        let at_least = |name, view, len| {
            let list = Ints::new(op, name, view)?;
            if list.len() < len {
                list.require_len(len)?;
            }
            Ok::<_, Error>(list)
        };
        let (first_columns, width) = match batch.widths {
            Widths::Alike(width) => (None, width),
            Widths::Offsets(offsets) => (Some(at_least("D_offsets", offsets, features + 1)?), 0),
        };
        check::partition(op, &first_bags, bags)?;
        let job = Job {
            first_bags,
            first_samples: Ints::new(op, SAMPLES, batch.first_samples)?,
            first_outputs: at_least(batch.first_outputs.0, batch.first_outputs.1, ranks * features)?,
            first_columns,
            width,
            features,
            ranks,
            sample_bits,
            bags,
            // SAFETY: both back ends write every element, or fail.
            outputs: unsafe { op.uninit(DType::I64, &[bags])? },
            // SAFETY: likewise.
            words: unsafe { op.uninit(DType::I32, &[bags])? },
        };
        on_device!(run(op, &job))?;
        Ok((job.outputs, job.words))
    })
}
