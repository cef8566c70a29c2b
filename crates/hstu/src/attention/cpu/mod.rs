//! A task owns a tile of one head's queries, or of its keys, and goes through the other side in blocks. Each block takes
//! two to four GEMMs in `f32`. So no two tasks add to one element, and no sum depends on the threads.

mod tile;
mod weights;

use super::Job;
use super::problem::{Problem, Score};
use super::sequences::Sequence;
use crate::rows::Rows;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_simd::{narrow, widen};
use std::cmp::Reverse;
use std::ops::Range;
use tile::{Buffers, Head};

/// The queries, or the keys, of a task's tile and of a block.
const TILE: usize = 128;
/// About the scores that are worth a task.
const TASK_SCORES: usize = 1 << 14;

/// Which rows a task owns.
#[derive(Clone, Copy)]
enum Side {
    Queries,
    Keys,
}

impl Side {
    fn tokens(self, sequence: &Sequence) -> Range<usize> {
        let (start, count) = match self {
            Self::Queries => (sequence.query_start, sequence.queries),
            Self::Keys => (sequence.key_start, sequence.keys),
        };
        start as usize..(start + count) as usize
    }
}

/// The forward pass, or the backward pass if the problem has an output gradient.
pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let problem = &job.problem;
    let mut sequences = lists::with_capacity(job.batch.len())?;
    for at in 0..job.batch.len() {
        sequences.push(job.batch.sequence(problem, at)?);
    }
    if problem.heads == 0 {
        return Ok(());
    }
    zero_unused_results(problem, &sequences);
    sequences.sort_by_key(|sequence| Reverse(sequence.keys));
    let deltas = find_deltas(op, job)?;
    let deltas = deltas.view().as_slice()?;
    run_side(op, job, &sequences, deltas, Side::Queries)?;
    if problem.is_backward() {
        run_side(op, job, &sequences, deltas, Side::Keys)?;
    }
    Ok(())
}

fn run_side(op: &Operator<'_>, job: &Job<'_>, sequences: &[Sequence], deltas: &[f32], side: Side) -> Result<()> {
    let heads = job.problem.heads as usize;
    let tiles_of = |sequence: &Sequence| side.tokens(sequence).len().div_ceil(TILE);
    let mut tiles = lists::with_capacity(sequences.iter().map(tiles_of).sum())?;
    for sequence in sequences {
        tiles.extend((0..tiles_of(sequence)).map(|tile| (sequence, tile * TILE)));
    }
    let scores_per_tile =
        sequences.first().map_or(0, |longest| longest.keys as usize * TILE.min(longest.keys as usize));
    let grain = TASK_SCORES.div_ceil(scores_per_tile.max(256));
    op.parallel_ranges(tiles.len() * heads, grain, &|items| {
        let mut buffers = Buffers::default();
        for item in items {
            let (sequence, first) = tiles[item / heads];
            let rows = first..side.tokens(sequence).len().min(first + TILE);
            // SAFETY: the sequences have passed their checks, so they are apart, and each tile of a head has one task.
            unsafe {
                let head = Head::new(op, &job.problem, sequence, item % heads, deltas);
                match side {
                    Side::Queries if job.problem.is_backward() => head.write_query_gradient(rows, &mut buffers),
                    Side::Queries => head.write_output(rows, &mut buffers),
                    Side::Keys => head.write_key_gradients(rows, &mut buffers),
                }
            }
        }
    });
    Ok(())
}

/// The sequences are in the batch's order.
fn zero_unused_results(problem: &Problem, sequences: &[Sequence]) {
    let zero = |side: Side, result: &Rows, dtype: DType| {
        let tokens = result.tokens as usize;
        let mut next = 0;
        for used in sequences.iter().map(|sequence| side.tokens(sequence)).chain(std::iter::once(tokens..tokens)) {
            // SAFETY: the result has these tokens, and no task has started.
            unsafe { result.zero(dtype, problem.heads as usize, next..used.start) };
            next = used.end;
        }
    };
    if problem.is_backward() {
        zero(Side::Queries, &problem.query_gradient, problem.dtype);
        zero(Side::Keys, &problem.key_gradient, problem.dtype);
        zero(Side::Keys, &problem.value_gradient, problem.dtype);
        return;
    }
    zero(Side::Queries, &problem.output, problem.dtype);
    if problem.score == Score::Softmax {
        zero(Side::Queries, &problem.log_sum_rows(), DType::F32);
    }
}

/// What [`Problem::deltas`] describes. It is empty but in the backward pass of a softmax.
fn find_deltas(op: &Operator<'_>, job: &Job<'_>) -> Result<Tensor> {
    let tokens = job.problem.queries.tokens as usize;
    let is_needed = job.problem.is_backward() && job.problem.score == Score::Softmax;
    let count = if is_needed { job.problem.heads as usize * tokens } else { 0 };
    let deltas = op.zeros(DType::F32, &[count])?;
    let result = Shared(deltas.data::<f32>());
    op.parallel_ranges(count, 1 << 10, &|range| {
        let problem = &job.problem;
        let mut output = vec![0.0; problem.output.dim as usize];
        let mut gradient = output.clone();
        for at in range {
            // SAFETY: the output and its gradient have this row, the statistics this element, and the ranges are disjoint.
            unsafe {
                widen(op, problem.dtype, problem.output.at(at % tokens, at / tokens), &mut output);
                widen(op, problem.dtype, problem.output_gradient.at(at % tokens, at / tokens), &mut gradient);
                let product: f32 = output.iter().zip(&gradient).map(|(a, b)| a * b).sum();
                let own =
                    if problem.log_sum_gradient.is_null() { 0.0 } else { problem.log_sum_gradient.add(at).read() };
                result.at(at).write((product - own) / problem.scale);
            }
        }
    });
    Ok(deltas)
}

/// Adds up `terms` over its second axis.
pub(super) fn sum_heads(op: &Operator<'_>, terms: &Tensor, sums: &Tensor) -> Result<()> {
    let dtype = terms.dtype();
    let heads = terms.shape()[1];
    let rows = terms.shape()[2];
    let columns = terms.shape()[3];
    let row_bytes = columns * dtype.size();
    let from = Shared(terms.data::<u8>());
    let to = Shared(sums.data::<u8>());
    op.parallel_ranges(sums.view().len().checked_div(columns).unwrap_or(0), 64, &|range| {
        let mut term = vec![0.0; columns];
        let mut sum = vec![0.0; columns];
        for row in range {
            sum.fill(0.0);
            // SAFETY: `sums` has the shape of `terms` with one head, and the ranges are disjoint.
            unsafe {
                for head in 0..heads {
                    widen(op, dtype, from.at(((row / rows * heads + head) * rows + row % rows) * row_bytes), &mut term);
                    sum.iter_mut().zip(&term).for_each(|(sum, term)| *sum += term);
                }
                narrow(op, &sum, dtype, to.at(row * row_bytes));
            }
        }
    });
    Ok(())
}
