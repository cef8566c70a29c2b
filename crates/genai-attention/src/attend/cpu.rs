//! Split-K attention: tasks take splits of sequences, and then merge them. A split has a fixed length, so that no sum
//! depends on the number of threads.

use super::{Job, Splits};
use crate::CacheFormat;
use crate::cache::{KEYS, VALUES};
use crate::layout::MAX_HEAD_DIM;
use crate::reader::read_row;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::check::Violation;
use fbgemm_segments::{HostInts, Operator};
use fbgemm_simd::{Task, Vector, dispatch, prefetch};
use fbgemm_simd::{narrow, widen};

/// The most positions, and the most query heads, of a task.
const SPLIT_LEN: usize = 512;
const HEAD_GROUP: usize = 8;
/// The rows that are dequantized and used together.
const TILE: usize = 8;
/// In a partial result, the floats of a [`SoftmaxStats`] that follow the unnormalized output.
const STATS_LEN: usize = 2;

/// Elements past the head dim stay zero.
type Row = [f32; MAX_HEAD_DIM];

/// The maximum score, and the sum of `exp(score - max)`.
#[derive(Clone, Copy)]
struct SoftmaxStats {
    max: f32,
    sum: f32,
}

impl SoftmaxStats {
    const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };
}

/// Some query heads of one KV head, over the positions `first..first + len` of a sequence.
struct Split<'a> {
    job: &'a Job<'a>,
    block_table: Option<HostInts<'a>>,
    sequence: usize,
    kv_head: usize,
    first: usize,
    len: usize,
    queries: &'a [Row],
    /// Unnormalized, and zero at first.
    outputs: &'a mut [Row],
}

impl Split<'_> {
    /// Dequantizes the keys or the values from position `first + from`, with zeros past the split's end.
    #[inline(always)]
    fn load_tile<V: Vector>(&self, kv: usize, from: usize, tile: &mut [Row; TILE]) -> Result<()> {
        let job = self.job;
        let layout = &job.layout;
        let mut page = 0;
        let mut offset = layout.page_size;
        for (at, row) in (from..).zip(tile) {
            if at >= self.len {
                row.fill(0.0);
                continue;
            }
            if offset == layout.page_size {
                let position = self.first + at;
                page = layout.page(self.block_table, self.sequence, position)?;
                offset = position % layout.page_size;
            }
            let stored = job.rows.at(kv, page, offset, self.kv_head);
            let headers = job.headers.at(kv, page, offset, self.kv_head);
            prefetch(stored.wrapping_add(TILE * job.rows.stride), layout.row_bytes);
            // SAFETY: the page, the offset and the head are within the cache, and a row has room for any head.
            unsafe { read_row::<V>(layout, stored, headers, row.as_mut_ptr()) };
            offset += 1;
        }
        Ok(())
    }
}

#[inline(always)]
fn vector_at<V: Vector>(row: &Row, at: usize) -> V {
    // SAFETY: the slice has a whole vector.
    unsafe { V::load_f32(row[at..at + V::LANES].as_ptr()) }
}

impl Task for Split<'_> {
    /// One for each head.
    type Output = Result<[SoftmaxStats; HEAD_GROUP]>;

    #[inline(always)]
    fn run<V: Vector>(self) -> Self::Output {
        let mut tile = [[0.0; MAX_HEAD_DIM]; TILE];
        // The scores at first, and then their exponentials.
        let mut weights = [[0.0; SPLIT_LEN]; HEAD_GROUP];
        let columns = (0..self.job.layout.head_dim).step_by(V::LANES);
        for from in (0..self.len).step_by(TILE) {
            self.load_tile::<V>(KEYS, from, &mut tile)?;
            for (query, scores) in self.queries.iter().zip(&mut weights) {
                let mut dots = [V::splat(0.0); TILE];
                for at in columns.clone() {
                    for (dot, key) in dots.iter_mut().zip(&tile) {
                        *dot = vector_at::<V>(query, at).mul_add(vector_at(key, at), *dot);
                    }
                }
                for (score, dot) in scores[from..from + TILE].iter_mut().zip(dots) {
                    *score = dot.sum();
                }
            }
        }
        let scale = self.job.scale * self.job.head_scale(KEYS, self.sequence, self.kv_head);
        let mut all_stats = [SoftmaxStats::EMPTY; HEAD_GROUP];
        for (scores, stats) in weights.iter_mut().zip(&mut all_stats).take(self.queries.len()) {
            let (scores, padding) = scores.split_at_mut(self.len);
            let max = scores.iter().fold(f32::MIN, |max, score| max.max(score * scale));
            scores.iter_mut().for_each(|score| *score = (*score * scale - max).exp());
            padding.fill(0.0);
            *stats = SoftmaxStats { max, sum: scores.iter().sum() };
        }
        for from in (0..self.len).step_by(TILE) {
            self.load_tile::<V>(VALUES, from, &mut tile)?;
            for (output, weights) in self.outputs.iter_mut().zip(&weights) {
                let weights = &weights[from..from + TILE];
                for at in columns.clone() {
                    let mut sum = vector_at::<V>(output, at);
                    for (&weight, value) in weights.iter().zip(&tile) {
                        sum = V::splat(weight).mul_add(vector_at(value, at), sum);
                    }
                    // SAFETY: the slice has a whole vector.
                    unsafe { sum.store_f32(output[at..at + V::LANES].as_mut_ptr()) };
                }
            }
        }
        Ok(all_stats)
    }
}

impl Job<'_> {
    fn head_scale(&self, kv: usize, sequence: usize, kv_head: usize) -> f32 {
        if self.layout.format != CacheFormat::Fp8PerHead {
            return 1.0;
        }
        // SAFETY: there is a scale for each sequence and KV head.
        unsafe { self.head_scales[kv].add(sequence * self.layout.kv_heads + kv_head).read() }
    }
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let offsets = split_offsets(op, job)?;
    let offsets = offsets.view().as_slice::<i64>()?;
    let partials = attend_splits(op, job, offsets)?;
    write_results(op, job, offsets, partials.view().as_slice()?, output, splits);
    Ok(())
}

/// Checks the positions, and returns the prefix sum of the sequences' numbers of splits.
fn split_offsets(op: &Operator<'_>, job: &Job<'_>) -> Result<Tensor> {
    let positions = job.positions.host()?;
    let last = job.layout.capacity as i64 - 1;
    let mut tensor = op.zeros(DType::I64, &[job.layout.sequences + 1])?;
    let offsets = tensor.view_mut().into_slice::<i64>()?;
    for sequence in 0..job.layout.sequences {
        let position = positions.get(sequence);
        if position < -1 {
            return Err(Violation::AtLeast.error("seq_positions", sequence, position, -1));
        }
        if position > last {
            return Err(Violation::AtMost.error("seq_positions", sequence, position, last));
        }
        offsets[sequence + 1] = offsets[sequence] + (position + SPLIT_LEN as i64) / SPLIT_LEN as i64;
    }
    Ok(tensor)
}

/// The partial results, as `[splits, heads, head_dim + STATS_LEN]`.
fn attend_splits(op: &Operator<'_>, job: &Job<'_>, offsets: &[i64]) -> Result<Tensor> {
    let layout = &job.layout;
    let heads = job.heads();
    let head_dim = layout.head_dim;
    let positions = job.positions.host()?;
    let block_table = layout.host_block_table()?;
    let splits = offsets[layout.sequences] as usize;
    let groups_per_kv = job.heads_per_kv.div_ceil(HEAD_GROUP);
    let head_groups = layout.kv_heads * groups_per_kv;
    let pitch = head_dim + STATS_LEN;
    let partials = op.zeros(DType::F32, &[splits, heads, pitch])?;
    let shared = Shared(partials.data::<f32>());
    op.try_ranges(splits * head_groups, 1, &|task| {
        let split = task.start / head_groups;
        let kv_head = task.start % head_groups / groups_per_kv;
        let head_offset = task.start % groups_per_kv * HEAD_GROUP;
        let first_head = kv_head * job.heads_per_kv + head_offset;
        let group_len = HEAD_GROUP.min(job.heads_per_kv - head_offset);
        let sequence = offsets.partition_point(|&offset| offset <= split as i64) - 1;
        let first = (split - offsets[sequence] as usize) * SPLIT_LEN;
        let len = SPLIT_LEN.min(positions.get(sequence) as usize + 1 - first);

        let queries = &mut [[0.0; MAX_HEAD_DIM]; HEAD_GROUP][..group_len];
        for (row, query) in (sequence * heads + first_head..).zip(&mut *queries) {
            // SAFETY: the queries have this row.
            unsafe { widen(op, DType::BF16, job.queries.add(2 * row * head_dim), &mut query[..head_dim]) };
        }
        let outputs = &mut [[0.0; MAX_HEAD_DIM]; HEAD_GROUP][..group_len];
        let all_stats = dispatch(op, Split { job, block_table, sequence, kv_head, first, len, queries, outputs })?;

        let value_scale = job.head_scale(VALUES, sequence, kv_head);
        for (row, (output, stats)) in (split * heads + first_head..).zip(outputs.iter().zip(all_stats)) {
            // SAFETY: this row of the partials is this task's.
            let partial = unsafe { std::slice::from_raw_parts_mut(shared.at(row * pitch), pitch) };
            for (to, from) in partial.iter_mut().zip(&output[..head_dim]) {
                *to = from * value_scale;
            }
            partial[head_dim..].copy_from_slice(&[stats.max, stats.sum]);
        }
        Ok(())
    })?;
    Ok(partials)
}

/// Merges each sequence's partial results, and normalizes them.
fn write_results(
    op: &Operator<'_>,
    job: &Job<'_>,
    offsets: &[i64],
    partials: &[f32],
    output: &Tensor,
    splits: Option<&Splits>,
) {
    let heads = job.heads();
    let head_dim = job.layout.head_dim;
    let pitch = head_dim + STATS_LEN;
    let output = Shared(output.data::<u8>());
    op.parallel_ranges(job.layout.sequences * heads, 64, &|rows| {
        for row in rows {
            let sequence = row / heads;
            let head = row % heads;
            let own_splits = offsets[sequence] as usize..offsets[sequence + 1] as usize;
            let (mut merged, stats) =
                merge(own_splits.map(|split| &partials[(split * heads + head) * pitch..][..pitch]));
            let merged = &mut merged[..head_dim];
            if let Some(splits) = splits {
                // SAFETY: the tensors are new, and this head of this sequence is this task's.
                unsafe { write_splits(splits, sequence, head, merged, stats) };
            }
            merged.iter_mut().for_each(|value| *value = if stats.sum == 0.0 { 0.0 } else { *value / stats.sum });
            // SAFETY: the output is new and has this row, which is this task's.
            unsafe { narrow(op, merged, DType::BF16, output.at(2 * row * head_dim)) };
        }
    });
}

/// Gives the first split a head's whole result, and leaves the others empty.
///
/// # Safety
/// The tensors must be on the CPU, with this sequence and head and the head dim of `merged`. Nothing else may use those
/// elements.
unsafe fn write_splits(splits: &Splits, sequence: usize, head: usize, merged: &[f32], stats: SoftmaxStats) {
    let count = splits.sums.shape()[1];
    let heads = splits.sums.shape()[2];
    for split in 0..count {
        let output = if split == 0 { merged } else { &[0.0; MAX_HEAD_DIM][..merged.len()] };
        let stats = if split == 0 { stats } else { SoftmaxStats::EMPTY };
        // SAFETY: the caller's promise.
        unsafe {
            let sums = splits.sums.data::<f32>().add(((sequence * count + split) * heads + head) * output.len());
            sums.copy_from_nonoverlapping(output.as_ptr(), output.len());
            let max = splits.statistics.data::<f32>().add((2 * sequence * count + split) * heads + head);
            max.write(stats.max);
            max.add(count * heads).write(stats.sum);
        }
    }
}

/// The unnormalized output of all these partial results together, and its statistics.
fn merge<'a>(partials: impl Iterator<Item = &'a [f32]> + Clone) -> (Row, SoftmaxStats) {
    let partials = partials.filter_map(<[f32]>::split_last_chunk::<STATS_LEN>);
    let max = partials.clone().fold(f32::MIN, |max, (_, &[split_max, _])| max.max(split_max));
    let mut merged = [0.0; MAX_HEAD_DIM];
    let mut sum = 0.0;
    for (output, [split_max, split_sum]) in partials {
        let correction = (split_max - max).exp();
        sum += correction * split_sum;
        for (to, from) in merged.iter_mut().zip(output) {
            *to += correction * from;
        }
    }
    (merged, SoftmaxStats { max, sum })
}
