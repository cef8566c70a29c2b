//! A task takes whole sequences, and goes through each head's rows once.

use super::{Job, PoolOperands};
use crate::rows::{MAX_DIM, Rows};
use fbgemm_core::{DType, Result};
use fbgemm_segments::{Operator, check};
use fbgemm_simd::{Task, Vector, dispatch, load, store};
use std::ops::Range;

/// About the elements that are worth a task.
const TASK_ELEMENTS: usize = 1 << 16;

/// The forward pass, or the backward pass if the operands have an output gradient.
pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let operands = &job.operands;
    let tokens = operands.keys.tokens as usize;
    let sequences = operands.queries.tokens as usize;
    let heads = operands.heads as usize;
    check::offsets(op, &job.offsets, tokens)?;
    let offsets = job.offsets.host()?;
    let offset = |at: usize| offsets.get(at) as usize;
    for result in [&operands.key_gradient, &operands.value_gradient].into_iter().filter(|rows| !rows.data.is_null()) {
        for unused in [0..offset(0), offset(sequences)..tokens] {
            // SAFETY: the result has these tokens, and no task has started.
            unsafe { result.zero(operands.dtype, heads, unused) };
        }
    }
    let elements_per_item = tokens.div_ceil(sequences.max(1)).max(1) * operands.keys.dim as usize;
    op.parallel_ranges(sequences * heads, TASK_ELEMENTS.div_ceil(elements_per_item), &|items| {
        for item in items {
            let sequence = item / heads;
            let tokens = offset(sequence)..offset(sequence + 1);
            dispatch(op, Head { operands: &job.operands, sequence, head: item % heads, tokens });
        }
    });
    Ok(())
}

/// One head of one sequence, whose tokens have passed their check. No other task writes its rows of the results.
struct Head<'a> {
    operands: &'a PoolOperands,
    sequence: usize,
    head: usize,
    tokens: Range<usize>,
}

/// One head's elements of one token, with zeros after them up to a whole vector.
struct Row {
    values: [f32; MAX_DIM],
    dim: usize,
}

impl Row {
    #[inline(always)]
    fn zeros(rows: &Rows) -> Self {
        Self { values: [0.0; MAX_DIM], dim: rows.dim as usize }
    }

    #[inline(always)]
    fn get<V: Vector>(&self, at: usize) -> V {
        // SAFETY: the slice is a whole vector.
        unsafe { V::load_f32(self.values[at..at + V::LANES].as_ptr()) }
    }

    /// Sets each vector to `make` of its position and its value.
    #[inline(always)]
    fn update<V: Vector>(&mut self, make: impl Fn(usize, V) -> V) {
        for at in (0..self.dim).step_by(V::LANES) {
            let value = make(at, self.get(at));
            // SAFETY: the slice is a whole vector.
            unsafe { value.store_f32(self.values[at..at + V::LANES].as_mut_ptr()) };
        }
    }

    #[inline(always)]
    fn dot<V: Vector>(&self, other: &Self) -> f32 {
        let mut sums = V::splat(0.0);
        for at in (0..self.dim).step_by(V::LANES) {
            sums = self.get::<V>(at).mul_add(other.get(at), sums);
        }
        sums.sum()
    }

    /// `self = own * self + factor * other`.
    #[inline(always)]
    fn mix<V: Vector>(&mut self, own: f32, factor: f32, other: &Self) {
        self.update(
            #[inline(always)]
            |at, value: V| other.get::<V>(at).mul_add(V::splat(factor), value * V::splat(own)),
        );
    }
}

impl Head<'_> {
    /// The token is this sequence's, among `rows`, and `row` has their dim.
    #[inline(always)]
    fn read<V: Vector>(&self, dtype: DType, rows: &Rows, token: usize, row: &mut Row) {
        let from = rows.at(token, self.head);
        let dim = row.dim;
        row.update(
            #[inline(always)]
            // SAFETY: the row has `dim` elements.
            |at, _: V| unsafe { load(dtype, from.add(at * dtype.size()), dim - at) },
        );
    }

    #[inline(always)]
    fn own_row<V: Vector>(&self, dtype: DType, rows: &Rows) -> Row {
        let mut row = Row::zeros(rows);
        self.read::<V>(dtype, rows, self.sequence, &mut row);
        row
    }

    /// Writes the sum of the terms, each a factor and a row. The token is this sequence's, among `rows`.
    #[inline(always)]
    fn write<V: Vector>(&self, dtype: DType, rows: &Rows, token: usize, terms: &[(f32, &Row)]) {
        let to = rows.at(token, self.head);
        let dim = rows.dim as usize;
        for at in (0..dim).step_by(V::LANES) {
            let mut sum = V::splat(0.0);
            for (factor, row) in terms {
                sum = row.get::<V>(at).mul_add(V::splat(*factor), sum);
            }
            // SAFETY: the row has `dim` elements, and is this task's.
            unsafe { store(sum, dtype, to.add(at * dtype.size()), dim - at) };
        }
    }

    /// Reads a token's key and its value.
    #[inline(always)]
    fn read_both<'r, V: Vector>(
        &self,
        dtype: DType,
        token: usize,
        key: &'r mut Row,
        value: &'r mut Row,
    ) -> [&'r Row; 2] {
        self.read::<V>(dtype, &self.operands.keys, token, key);
        if self.operands.tied {
            return [key, key];
        }
        self.read::<V>(dtype, &self.operands.values, token, value);
        [key, value]
    }

    fn log_sum(&self) -> *mut f32 {
        self.operands.log_sums.wrapping_add(self.head * self.operands.queries.tokens as usize + self.sequence)
    }

    #[inline(always)]
    fn forward<V: Vector>(&self, dtype: DType) {
        let operands = self.operands;
        let query = self.own_row::<V>(dtype, &operands.queries);
        let mut key = Row::zeros(&operands.keys);
        let mut value = Row::zeros(&operands.values);
        let mut output = Row::zeros(&operands.values);
        let mut maximum = f32::MIN;
        let mut sum = 0.0;
        for token in self.tokens.clone() {
            let [key, value] = self.read_both::<V>(dtype, token, &mut key, &mut value);
            let score = operands.alpha * query.dot::<V>(key);
            let ratio = (-(score - maximum).abs()).exp();
            let (decay, weight) = if score > maximum { (ratio, 1.0) } else { (1.0, ratio) };
            maximum = maximum.max(score);
            output.mix::<V>(decay, weight, value);
            sum = decay * sum + weight;
        }
        self.write::<V>(dtype, &operands.output, self.sequence, &[(if sum == 0.0 { 0.0 } else { 1.0 / sum }, &output)]);
        // SAFETY: the log sums have this element, which is this task's.
        unsafe { self.log_sum().write(maximum + f32::ln(sum)) };
    }

    #[inline(always)]
    fn backward<V: Vector>(&self, dtype: DType) {
        let operands = self.operands;
        let query = self.own_row::<V>(dtype, &operands.queries);
        let gradient = self.own_row::<V>(dtype, &operands.output_gradient);
        let delta = gradient.dot::<V>(&self.own_row::<V>(dtype, &operands.output));
        // SAFETY: the log sums have this element.
        let log_sum = unsafe { self.log_sum().read() };
        let mut key = Row::zeros(&operands.keys);
        let mut value = Row::zeros(&operands.values);
        let mut query_gradient = Row::zeros(&operands.queries);
        for token in self.tokens.clone() {
            let [key, value] = self.read_both::<V>(dtype, token, &mut key, &mut value);
            let weight = (operands.alpha * query.dot::<V>(key) - log_sum).exp();
            let slope = operands.alpha * weight * (gradient.dot::<V>(value) - delta);
            query_gradient.mix::<V>(1.0, slope, key);
            if operands.tied {
                self.write::<V>(dtype, &operands.key_gradient, token, &[(slope, &query), (weight, &gradient)]);
            } else {
                self.write::<V>(dtype, &operands.key_gradient, token, &[(slope, &query)]);
                self.write::<V>(dtype, &operands.value_gradient, token, &[(weight, &gradient)]);
            }
        }
        self.write::<V>(dtype, &operands.query_gradient, self.sequence, &[(1.0, &query_gradient)]);
    }
}

impl Task for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let dtype = self.operands.dtype;
        if self.operands.is_backward() { self.backward::<V>(dtype) } else { self.forward::<V>(dtype) }
    }
}
