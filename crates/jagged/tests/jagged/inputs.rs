//! Seeded inputs, and their way to and from a device.

use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_testkit::{floats, integers, rounded, to_f64};
use std::ops::Range;

/// Segments with a few rows before the first and after the last.
pub struct Batch {
    pub offsets: Vec<i64>,
    pub rows: usize,
}

impl Batch {
    /// A third of the segments are empty, and the first of the others has the full length.
    pub fn new(rng: &mut Rng, segments: usize, longest: usize) -> Self {
        let mut offsets = vec![rng.i64(0..3)];
        for segment in 0..segments {
            let length = if segment == 0 { longest } else { rng.usize(..=longest) * usize::from(rng.u8(..3) > 0) };
            offsets.push(offsets[segment] + length as i64);
        }
        Self { rows: offsets[segments] as usize + rng.usize(..3), offsets }
    }

    /// The same lengths from row 0.
    pub fn flush(rng: &mut Rng, segments: usize, longest: usize) -> Self {
        let Self { offsets, rows } = Self::new(rng, segments, longest);
        Self { offsets: offsets.iter().map(|offset| offset - offsets[0]).collect(), rows }
    }

    pub fn segments(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The first `limit` rows of a segment.
    pub fn range(&self, segment: usize, limit: usize) -> Range<usize> {
        let start = self.offsets[segment] as usize;
        let end = self.offsets[segment + 1] as usize;
        start..end.min(start.saturating_add(limit))
    }

    pub fn lengths(&self) -> Vec<i64> {
        self.offsets.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

/// A list in either index type.
pub fn list(context: &Context, rng: &mut Rng, values: &[i64]) -> Tensor {
    integers(context, if rng.bool() { DType::I32 } else { DType::I64 }, values)
}

/// Values, and a tensor of them.
pub struct Data {
    pub values: Vec<f64>,
    tensor: Tensor,
    shape: Vec<usize>,
}

impl Data {
    pub fn of(context: &Context, dtype: DType, shape: &[usize], values: Vec<f64>) -> Self {
        let tensor = match dtype {
            DType::F64 => context.copy(&values).unwrap(),
            DType::U8 => context.copy(&values.iter().map(|&value| value as u8).collect::<Vec<_>>()).unwrap(),
            DType::I32 | DType::I64 => integers(context, dtype, &values.iter().map(|&v| v as i64).collect::<Vec<_>>()),
            _ => floats(context, dtype, &values),
        };
        Self { values, tensor, shape: shape.to_vec() }
    }

    /// Whole numbers whose sums and products every type holds exactly.
    pub fn whole(context: &Context, rng: &mut Rng, dtype: DType, shape: &[usize]) -> Self {
        Self::of(context, dtype, shape, (0..shape.iter().product()).map(|_| f64::from(rng.u8(1..16))).collect())
    }

    /// Floating-point numbers from `-scale` to `scale`.
    pub fn real(context: &Context, rng: &mut Rng, dtype: DType, shape: &[usize], scale: f64) -> Self {
        let values = (0..shape.iter().product()).map(|_| rounded(dtype, (2.0 * rng.f64() - 1.0) * scale));
        Self::of(context, dtype, shape, values.collect())
    }

    pub fn view(&self) -> View<'_> {
        self.tensor.view().reshape(&self.shape).unwrap()
    }
}

/// The elements of a result.
pub fn read(context: &Context, tensor: &Tensor) -> Vec<f64> {
    if tensor.dtype().size() > 1 {
        return to_f64(context, tensor);
    }
    context.to_vec::<u8>(tensor.view().reinterpret(DType::U8).unwrap()).unwrap().into_iter().map(f64::from).collect()
}

pub fn read_list(context: &Context, tensor: &Tensor) -> Vec<i64> {
    if tensor.dtype() == DType::I64 {
        return context.to_vec(tensor).unwrap();
    }
    read(context, tensor).into_iter().map(|value| value as i64).collect()
}
