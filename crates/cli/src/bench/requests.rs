//! Batches on the device.

use super::flags::Bits;
use super::spec::Spec;
use anyhow::Result;
use fastrand::Rng;
use fbgemm::tbe::Batch;
use fbgemm::{Context, DType, Tensor, bf16, f16};
use fbgemm_core::internal::random::mix;
use fbgemm_tbe_common::internal::workload::draw_from;
use std::ops::Range;

/// A number in [-1/2, 1/2) that every floating-point type holds exactly. Checks work it out again instead of keeping
/// it.
pub fn noise(seed: u64, at: usize) -> f64 {
    (mix(seed, at as u64) >> 58) as f64 / 64.0 - 0.5
}

/// A list of any floating-point type.
pub fn floats(context: &Context, dtype: DType, len: usize, value: impl Fn(usize) -> f64) -> Result<Tensor> {
    const CHUNK: usize = 1 << 22;
    let mut tensor = context.zeros(dtype, &[len])?;
    for first in (0..len).step_by(CHUNK) {
        let values = (first..len.min(first + CHUNK)).map(|at| value(at) as f32);
        let to = tensor.view_mut().slice(first, values.len())?;
        match dtype {
            DType::F16 => context.copy_into(&values.map(f16::from_f32).collect::<Vec<_>>(), to),
            DType::BF16 => context.copy_into(&values.map(bf16::from_f32).collect::<Vec<_>>(), to),
            _ => context.copy_into(&values.collect::<Vec<_>>(), to),
        }?;
    }
    Ok(tensor)
}

pub fn integers(context: &Context, bits: Bits, values: &[i64]) -> Result<Tensor> {
    Ok(match bits {
        Bits::I64 => context.copy(values)?,
        Bits::I32 => context.copy(&values.iter().map(|&value| i32::try_from(value)).collect::<Result<Vec<_>, _>>()?)?,
    })
}

pub struct Request {
    indices: Tensor,
    offsets: Tensor,
    weights: Option<Tensor>,
}

impl Request {
    pub fn batch<'a>(&'a self, spec: &'a Spec) -> Batch<'a> {
        let batch = Batch::new(&self.indices, &self.offsets);
        let batch = self.weights.as_ref().map_or(batch, |weights| batch.with_weights(weights));
        if spec.variable { batch.with_batch_sizes(&spec.batch_sizes) } else { batch }
    }

    pub fn lookups(&self) -> usize {
        self.indices.view().len()
    }

    fn bytes(&self) -> f64 {
        let tensors = [&self.indices, &self.offsets].into_iter().chain(&self.weights);
        tensors.map(|tensor| (tensor.view().len() * tensor.dtype().size()) as f64).sum()
    }
}

/// The first batch on the host. Results are checked on it, and its bytes are counted.
pub struct First {
    pub indices: Vec<i64>,
    offsets: Vec<i64>,
    /// Of each feature, and the end of the last.
    first_bags: Vec<usize>,
}

impl First {
    /// The positions of the indices in some of a feature's bags.
    pub fn positions(&self, feature: usize, bags: Range<usize>) -> Range<usize> {
        let offsets = &self.offsets[self.first_bags[feature]..];
        offsets[bags.start] as usize..offsets[bags.end] as usize
    }

    /// The lookups of each feature.
    fn lookups(&self) -> Vec<f64> {
        self.first_bags.windows(2).map(|pair| (self.offsets[pair[1]] - self.offsets[pair[0]]) as f64).collect()
    }

    /// How many rows of each table are looked up.
    fn distinct_rows(&self, spec: &Spec) -> Vec<f64> {
        let mut seen: Vec<_> = spec.tables.iter().map(|(rows, _)| vec![0u64; rows.div_ceil(64)]).collect();
        for (feature, &table) in spec.features.iter().enumerate() {
            for &row in &self.indices[self.positions(feature, 0..spec.sources[feature].bags)] {
                seen[table][row as usize / 64] |= 1 << (row % 64);
            }
        }
        seen.iter().map(|words| words.iter().map(|word| f64::from(word.count_ones())).sum()).collect()
    }

    /// What a lookup of this batch moves, with output elements of `size` bytes.
    pub fn bytes(&self, spec: &Spec, request: &Request, size: usize, row_bytes: impl Fn(usize) -> f64) -> Bytes {
        let lookups = self.lookups();
        let output = spec.output_len(&lookups) * size as f64;
        let counted =
            output + (0..lookups.len()).map(|feature| lookups[feature] * row_bytes(spec.dim(feature))).sum::<f64>();
        let distinct = self.distinct_rows(spec).into_iter().zip(spec.tables.iter().map(|&(_, dim)| dim)).collect();
        let bytes = Bytes { counted, least: request.bytes() + output, distinct };
        Bytes { least: bytes.least + bytes.rows(row_bytes), ..bytes }
    }

    /// The workload in one line, and as JSON.
    pub fn describe(&self, spec: &Spec, dtype: &str) -> (String, serde_json::Value) {
        let tables = spec.tables.len();
        let rows = spec.tables.iter().map(|&(rows, _)| rows).sum::<usize>();
        let bags = spec.bags();
        let lookups = self.indices.len();
        let distinct = self.distinct_rows(spec).iter().sum::<f64>() as u64;
        let kind = if spec.variable { "variable batch" } else { "batch" };
        let line = format!(
            "{tables} {dtype} tables, {rows} rows; a {kind} of {bags} bags, {lookups} lookups, {distinct} distinct"
        );
        let facts = serde_json::json!({
            "tables": spec.tables, "features": spec.features, "dtype": dtype, "batch_sizes": spec.batch_sizes, "vbe": spec.variable,
            "weighted": spec.weighted, "pooling": spec.pooling, "bags": bags, "lookups": lookups, "distinct_rows": distinct,
        });
        (line, facts)
    }
}

pub struct Bytes {
    /// As FBGEMM's benchmarks have it: the output, and a row for each lookup.
    pub counted: f64,
    /// The batch, the output, and each distinct row once.
    pub least: f64,
    /// Each table's distinct rows, and its dim.
    distinct: Vec<(f64, usize)>,
}

impl Bytes {
    /// The sum over the distinct rows of something that depends on the dim.
    pub fn rows(&self, row_bytes: impl Fn(usize) -> f64) -> f64 {
        self.distinct.iter().map(|&(rows, dim)| rows * row_bytes(dim)).sum()
    }
}

/// The weight of the lookup at this position of any batch.
pub fn weight(spec: &Spec, at: usize) -> f64 {
    if spec.weighted { noise(1, at) + 1.0 } else { 1.0 }
}

/// At least one batch.
pub fn draw(context: &Context, spec: &Spec, count: usize, rng: &mut Rng) -> Result<(First, Vec<Request>)> {
    let upload = |(indices, offsets): &(Vec<i64>, Vec<i64>)| {
        let weights = spec.weighted.then(|| floats(context, DType::F32, indices.len(), |at| weight(spec, at)));
        let indices = integers(context, spec.index_bits, indices)?;
        let offsets = integers(context, spec.offset_bits, offsets)?;
        Ok::<_, anyhow::Error>(Request { indices, offsets, weights: weights.transpose()? })
    };
    let first = draw_from(context, rng, &spec.sources);
    let mut requests = vec![upload(&first)?];
    for _ in 1..count {
        requests.push(upload(&draw_from(context, rng, &spec.sources))?);
    }
    let mut first_bags = vec![0];
    for source in &spec.sources {
        first_bags.push(first_bags[first_bags.len() - 1] + source.bags);
    }
    let (indices, offsets) = first;
    Ok((First { indices, offsets, first_bags }, requests))
}
