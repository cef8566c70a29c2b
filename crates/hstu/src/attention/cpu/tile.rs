//! The work of one task.

use super::TILE;
use super::weights::{Gradient, OnlineSoftmax, RunningSum, Silu};
use crate::attention::problem::{Problem, Score};
use crate::attention::sequences::Sequence;
use crate::rows::Rows;
use fbgemm_core::internal::HostInts;
use fbgemm_core::{Context, DType};
use fbgemm_simd::gemm::{Gemm, Matrix};
use fbgemm_simd::{dispatch, narrow, widen};
use std::ops::Range;

/// Consecutive rows of a sequence as `f32`, under their numbers in it.
#[derive(Default)]
struct Block {
    values: Vec<f32>,
    first: usize,
    width: usize,
}

impl Block {
    /// Keeps whatever values were there.
    fn reshape(&mut self, rows: &Range<usize>, width: usize) {
        self.first = rows.start;
        self.width = width;
        self.values.resize(rows.len() * width, 0.0);
    }

    fn zero(&mut self, rows: &Range<usize>, width: u32) {
        self.values.clear();
        self.reshape(rows, width as usize);
    }

    fn rows(&mut self, rows: &Range<usize>) -> &mut [f32] {
        &mut self.values[(rows.start - self.first) * self.width..][..rows.len() * self.width]
    }

    fn row(&mut self, row: usize) -> &mut [f32] {
        self.rows(&(row..row + 1))
    }

    fn matrix(&mut self, rows: &Range<usize>) -> Matrix {
        let width = self.width;
        Matrix::row_major(self.rows(rows).as_mut_ptr().cast_const().cast(), DType::F32, rows.len(), width, width)
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    gemm: Gemm,
    queries: Block,
    keys: Block,
    values: Block,
    output_gradient: Block,
    /// Queries by keys. They become the weights of the values.
    scores: Block,
    /// Likewise, the gradients of the weights. They become those of the scores.
    slopes: Block,
    sums: Block,
    value_sums: Block,
    bias: Vec<f32>,
    visible: Vec<bool>,
}

/// A rectangle of the scores.
struct Area {
    queries: Range<usize>,
    keys: Range<usize>,
}

fn blocks(count: i32) -> impl Iterator<Item = Range<usize>> {
    let count = count as usize;
    (0..count).step_by(TILE).map(move |first| first..count.min(first + TILE))
}

/// One head of one sequence. Every query and key that its methods take is inside the sequence.
pub(super) struct Head<'a> {
    context: &'a Context,
    problem: &'a Problem,
    sequence: &'a Sequence,
    head: usize,
    deltas: &'a [f32],
}

impl<'a> Head<'a> {
    /// # Safety
    /// The problem must be on the CPU and have this head, and the sequence must have passed its checks. Nothing else may
    /// use the rows of the results that this is asked to write.
    pub unsafe fn new(
        context: &'a Context,
        problem: &'a Problem,
        sequence: &'a Sequence,
        head: usize,
        deltas: &'a [f32],
    ) -> Self {
        Self { context, problem, sequence, head, deltas }
    }

    pub fn write_output(&self, queries: Range<usize>, buffers: &mut Buffers) {
        let problem = self.problem;
        self.load_queries(&queries, buffers);
        buffers.sums.zero(&queries, problem.values.dim);
        let mut running = [RunningSum::EMPTY; TILE];
        for area in blocks(self.sequence.keys).filter_map(|keys| self.visible_area(&queries, &keys)) {
            self.load_keys(&area.keys, buffers);
            self.find_scores(&area, buffers);
            let Buffers { gemm, values, scores, sums, visible, .. } = buffers;
            for query in area.queries.clone() {
                self.mark_visible(query, &area.keys, visible);
                let scores = scores.row(query);
                let alpha = problem.alpha;
                if problem.score == Score::Silu {
                    dispatch(self.context, Silu { scores, visible, alpha });
                } else {
                    let running = &mut running[query - queries.start];
                    dispatch(self.context, OnlineSoftmax { scores, visible, alpha, running, output: sums.row(query) });
                }
            }
            let weights = scores.matrix(&area.queries);
            // SAFETY: the three are different buffers, of queries by keys, keys by dim, and queries by dim.
            unsafe {
                gemm.multiply(self.context, weights, values.matrix(&area.keys), sums.matrix(&area.queries), true)
            };
        }
        for (query, running) in queries.zip(running) {
            let mut factor = self.scale(query);
            if problem.score == Score::Softmax {
                factor = if running.sum == 0.0 { 0.0 } else { factor / running.sum };
                // SAFETY: the promise of `new`.
                unsafe { problem.log_sums.add(self.statistic(query)).write(running.maximum + running.sum.ln()) };
            }
            let row = buffers.sums.row(query);
            row.iter_mut().for_each(|sum| *sum *= factor);
            self.store(row, problem.output.at(self.query_token(query), self.head));
        }
    }

    /// And that of the bias.
    pub fn write_query_gradient(&self, queries: Range<usize>, buffers: &mut Buffers) {
        let problem = self.problem;
        self.load_queries(&queries, buffers);
        buffers.sums.zero(&queries, problem.keys.dim);
        for area in blocks(self.sequence.keys).filter_map(|keys| self.visible_area(&queries, &keys)) {
            self.load_keys(&area.keys, buffers);
            self.find_gradients(&area, buffers);
            let Buffers { gemm, keys, slopes, sums, .. } = buffers;
            let weights = slopes.matrix(&area.queries);
            // SAFETY: the three are different buffers, of queries by keys, keys by dim, and queries by dim.
            unsafe { gemm.multiply(self.context, weights, keys.matrix(&area.keys), sums.matrix(&area.queries), true) };
            if problem.bias_gradient.data.is_null() {
                continue;
            }
            for query in area.queries {
                let row = problem.bias_gradient.row(self.sequence, self.head, query);
                self.store(slopes.row(query), row.wrapping_add(area.keys.start * problem.dtype.size()));
            }
        }
        for query in queries {
            self.store(buffers.sums.row(query), problem.query_gradient.at(self.query_token(query), self.head));
        }
    }

    /// Those of the keys and of the values.
    pub fn write_key_gradients(&self, keys: Range<usize>, buffers: &mut Buffers) {
        let problem = self.problem;
        self.load_keys(&keys, buffers);
        buffers.sums.zero(&keys, problem.keys.dim);
        buffers.value_sums.zero(&keys, problem.values.dim);
        for area in blocks(self.sequence.queries).filter_map(|queries| self.visible_area(&queries, &keys)) {
            self.load_queries(&area.queries, buffers);
            self.find_gradients(&area, buffers);
            let Buffers { gemm, queries, output_gradient, scores, slopes, sums, value_sums, .. } = buffers;
            for (weights, rows, sums) in [(slopes, queries, sums), (scores, output_gradient, value_sums)] {
                let weights = weights.matrix(&area.queries).transposed();
                // SAFETY: the three are different buffers, of keys by queries, queries by dim, and keys by dim.
                unsafe {
                    gemm.multiply(self.context, weights, rows.matrix(&area.queries), sums.matrix(&area.keys), true)
                };
            }
        }
        for key in keys {
            self.store(buffers.sums.row(key), problem.key_gradient.at(self.key_token(key), self.head));
            self.store(buffers.value_sums.row(key), problem.value_gradient.at(self.key_token(key), self.head));
        }
    }

    fn query_token(&self, query: usize) -> usize {
        self.sequence.query_start as usize + query
    }

    fn key_token(&self, key: usize) -> usize {
        (self.sequence.key_start + key as i32) as usize
    }

    fn statistic(&self, query: usize) -> usize {
        self.head * self.problem.queries.tokens as usize + self.query_token(query)
    }

    fn scale(&self, query: usize) -> f32 {
        let Problem { scale, query_scales, query_scale_stride, .. } = *self.problem;
        if query_scales.is_null() {
            return scale;
        }
        // SAFETY: the promise of `new`.
        scale * unsafe { query_scales.add(self.query_token(query) * query_scale_stride).read() }
    }

    /// `to` is in a result, which has room for the row there.
    fn store(&self, row: &[f32], to: *mut u8) {
        // SAFETY: the promise of `new`.
        unsafe { narrow(self.context, row, self.problem.dtype, to) }
    }

    /// `address` gives a row of an input with this dim.
    fn load(&self, block: &mut Block, rows: &Range<usize>, dim: u32, address: impl Fn(usize) -> *mut u8) {
        block.reshape(rows, dim as usize);
        for row in rows.clone() {
            // SAFETY: the promise of `new`.
            unsafe { widen(self.context, self.problem.dtype, address(row), block.row(row)) };
        }
    }

    /// And in a backward pass the output's gradient.
    fn load_queries(&self, queries: &Range<usize>, buffers: &mut Buffers) {
        let load = |block, rows: &Rows| {
            self.load(block, queries, rows.dim, |query| rows.at(self.query_token(query), self.head));
        };
        load(&mut buffers.queries, &self.problem.queries);
        if self.problem.is_backward() {
            load(&mut buffers.output_gradient, &self.problem.output_gradient);
        }
    }

    /// And the values.
    fn load_keys(&self, keys: &Range<usize>, buffers: &mut Buffers) {
        let pages = &self.problem.pages;
        let address = |rows: &Rows, cached: &Rows, key: usize| {
            if !self.problem.is_paged() || key >= self.sequence.history as usize {
                return rows.at(self.key_token(key), self.head);
            }
            let position = self.sequence.first_page as usize + key / pages.page_size();
            // SAFETY: the checks have found an id for every page of the history, in a dense list of this type.
            let ids = unsafe {
                if pages.wide_ids {
                    HostInts::I64(std::slice::from_raw_parts(pages.ids.cast(), position + 1))
                } else {
                    HostInts::I32(std::slice::from_raw_parts(pages.ids.cast(), position + 1))
                }
            };
            cached.at(key % pages.page_size(), self.head).wrapping_add(ids.get(position) as usize * pages.page_pitch)
        };
        let load = |block, rows: &Rows, cached| self.load(block, keys, rows.dim, |key| address(rows, cached, key));
        load(&mut buffers.keys, &self.problem.keys, &pages.keys);
        load(&mut buffers.values, &self.problem.values, &pages.values);
    }

    /// Calls `visit` with the ranges among `keys` that a query sees.
    fn each_visible(&self, query: usize, keys: &Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        let visit_part = |range: Range<usize>| {
            let part = range.start.max(keys.start)..range.end.min(keys.end);
            if !part.is_empty() {
                visit(part);
            }
        };
        // SAFETY: the promise of `new`.
        unsafe { self.problem.rule.each_visible(self.sequence, self.head, query, visit_part) };
    }

    fn mark_visible(&self, query: usize, keys: &Range<usize>, visible: &mut Vec<bool>) {
        visible.clear();
        visible.resize(keys.len(), false);
        self.each_visible(query, keys, |part| visible[part.start - keys.start..part.end - keys.start].fill(true));
    }

    /// The smallest area that has all visible scores of these queries and keys.
    fn visible_area(&self, queries: &Range<usize>, keys: &Range<usize>) -> Option<Area> {
        let mut found = None;
        for query in queries.clone() {
            self.each_visible(query, keys, |part| {
                let area = found.get_or_insert(Area { queries: query..query, keys: part.clone() });
                area.queries.end = query + 1;
                area.keys = area.keys.start.min(part.start)..area.keys.end.max(part.end);
            });
        }
        found
    }

    /// `product = rows * columns^T` over the area.
    fn multiply(&self, area: &Area, gemm: &mut Gemm, [rows, columns, product]: [&mut Block; 3]) {
        product.reshape(&area.queries, area.keys.len());
        let columns = columns.matrix(&area.keys).transposed();
        // SAFETY: the three are different buffers, of queries by dim, dim by keys, and queries by keys.
        unsafe {
            gemm.multiply(self.context, rows.matrix(&area.queries), columns, product.matrix(&area.queries), false)
        };
    }

    /// With their bias.
    fn find_scores(&self, area: &Area, buffers: &mut Buffers) {
        let Buffers { gemm, queries, keys, scores, bias, .. } = buffers;
        self.multiply(area, gemm, [queries, keys, scores]);
        if !self.problem.has_bias() {
            return;
        }
        let dtype = self.problem.dtype;
        bias.resize(area.keys.len(), 0.0);
        for query in area.queries.clone() {
            let row = self.problem.bias.row(self.sequence, self.head, query);
            // SAFETY: the checks have found that the bias covers the sequence.
            unsafe { widen(self.context, dtype, row.add(area.keys.start * dtype.size()), bias) };
            scores.row(query).iter_mut().zip(&*bias).for_each(|(score, bias)| *score += bias);
        }
    }

    /// Leaves the scaled weights in `scores`, and the gradients of the scores in `slopes`.
    fn find_gradients(&self, area: &Area, buffers: &mut Buffers) {
        self.find_scores(area, buffers);
        let Buffers { gemm, output_gradient, values, scores, slopes, visible, .. } = buffers;
        self.multiply(area, gemm, [output_gradient, values, slopes]);
        for query in area.queries.clone() {
            self.mark_visible(query, &area.keys, visible);
            let at = self.statistic(query);
            // SAFETY: the promise of `new`, and a softmax has log sums.
            let softmax =
                (self.problem.score == Score::Softmax).then(|| unsafe { self.problem.log_sums.add(at).read() });
            let gradient = Gradient {
                scores: scores.row(query),
                slopes: slopes.row(query),
                visible,
                alpha: self.problem.alpha,
                scale: self.scale(query),
                softmax: softmax.map(|log_sum| (log_sum, self.deltas[at])),
            };
            dispatch(self.context, gradient);
        }
    }
}
