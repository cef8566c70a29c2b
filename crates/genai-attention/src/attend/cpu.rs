//! Threads take parts of sequences, of a fixed length so that no sum depends on their number, and then join them.

use super::{Splits, Work};
use crate::CacheFormat;
use crate::decode::decode_row;
use crate::layout::MAX_WIDTH;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_genai_quantize::internal::{narrow, widen};
use fbgemm_segments::check::Violation;
use fbgemm_segments::{HostInts, Operator};
use fbgemm_simd::{Task, Vector, dispatch, prefetch};

/// The most positions, and the most query heads, of a task.
const PART: usize = 512;
const BAND: usize = 8;
/// The rows that are decoded and used together.
const ROWS: usize = 8;

/// Elements past a head's width stay zero.
type Row = [f32; MAX_WIDTH];

/// Some query heads of one key head, over the positions `first..first + len` of a sequence.
struct Part<'a> {
    work: &'a Work<'a>,
    table: Option<HostInts<'a>>,
    sequence: usize,
    key_head: usize,
    first: usize,
    len: usize,
    queries: &'a [Row],
    sums: &'a mut [Row],
}

impl Part<'_> {
    /// Decodes the keys or the values from position `first + from`, with zeros past the part's end.
    #[inline(always)]
    fn decode<V: Vector>(&self, which: usize, from: usize, rows: &mut [Row; ROWS]) -> Result<()> {
        let work = self.work;
        let layout = &self.work.layout;
        let mut page = 0;
        let mut offset = layout.page_size;
        for (at, row) in (from..).zip(rows) {
            if at >= self.len {
                row.fill(0.0);
                continue;
            }
            if offset == layout.page_size {
                let position = self.first + at;
                (page, offset) = (layout.page(self.table, self.sequence, position)?, position % layout.page_size);
            }
            let [stored, headers] = [work.rows, work.headers].map(|rows| rows.at(which, page, offset, self.key_head));
            prefetch(stored.wrapping_add(ROWS * work.rows.stride), layout.row_bytes);
            // SAFETY: the page, the offset and the head are within the cache, and a row has room for any head.
            unsafe { decode_row::<V>(layout, stored, headers, row.as_mut_ptr()) };
            offset += 1;
        }
        Ok(())
    }
}

impl Task for Part<'_> {
    /// Each head's highest score, and the sum of its weights.
    type Output = Result<[[f32; 2]; BAND]>;

    #[inline(always)]
    fn run<V: Vector>(self) -> Self::Output {
        let mut rows = [[0.0; MAX_WIDTH]; ROWS];
        let mut weights = [[0.0; PART]; BAND];
        let columns = (0..self.work.layout.width).step_by(V::LANES);
        #[inline(always)]
        fn get<V: Vector>(row: &Row, at: usize) -> V {
            // SAFETY: the slice has a whole vector.
            unsafe { V::load_f32(row[at..at + V::LANES].as_ptr()) }
        }
        for from in (0..self.len).step_by(ROWS) {
            self.decode::<V>(0, from, &mut rows)?;
            for (query, scores) in self.queries.iter().zip(&mut weights) {
                let mut products = [V::splat(0.0); ROWS];
                for at in columns.clone() {
                    for (product, key) in products.iter_mut().zip(&rows) {
                        *product = get::<V>(query, at).mul_add(get(key, at), *product);
                    }
                }
                for (score, product) in scores[from..from + ROWS].iter_mut().zip(products) {
                    *score = product.sum();
                }
            }
        }
        let scale = self.work.scale * self.work.head_scale(0, self.sequence, self.key_head);
        let mut tallies = [[0.0; 2]; BAND];
        for (scores, tally) in weights.iter_mut().zip(&mut tallies).take(self.queries.len()) {
            let (scores, rest) = scores.split_at_mut(self.len);
            let highest = scores.iter().fold(f32::MIN, |highest, score| highest.max(score * scale));
            scores.iter_mut().for_each(|score| *score = (*score * scale - highest).exp());
            rest.fill(0.0);
            *tally = [highest, scores.iter().sum()];
        }
        for from in (0..self.len).step_by(ROWS) {
            self.decode::<V>(1, from, &mut rows)?;
            for (sums, weights) in self.sums.iter_mut().zip(&weights) {
                let weights = &weights[from..from + ROWS];
                for at in columns.clone() {
                    let mut sum = get::<V>(sums, at);
                    for (&weight, value) in weights.iter().zip(&rows) {
                        sum = V::splat(weight).mul_add(get(value, at), sum);
                    }
                    // SAFETY: the slice has a whole vector.
                    unsafe { sum.store_f32(sums[at..at + V::LANES].as_mut_ptr()) };
                }
            }
        }
        Ok(tallies)
    }
}

impl Work<'_> {
    fn head_scale(&self, which: usize, sequence: usize, key_head: usize) -> f32 {
        if self.layout.format != CacheFormat::Fp8PerHead {
            return 1.0;
        }
        // SAFETY: there is a scale for each sequence and key head.
        unsafe { self.head_scales[which].add(sequence * self.layout.heads + key_head).read() }
    }
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let layout = &work.layout;
    let heads = work.heads();
    let positions = work.positions.host()?;
    let width = layout.width;
    let table = layout.host_table()?;
    let bands = work.sharing.div_ceil(BAND);
    // Each sequence's first part, and then the number of parts.
    let mut starts = op.zeros(DType::I64, &[layout.sequences + 1])?;
    let starts = starts.view_mut().into_slice::<i64>()?;
    for sequence in 0..layout.sequences {
        let position = positions.get(sequence);
        let last = layout.capacity as i64 - 1;
        if !(-1..=last).contains(&position) {
            let (rule, bound) = if position < 0 { (Violation::AtLeast, -1) } else { (Violation::AtMost, last) };
            return Err(rule.error("seq_positions", sequence, position, bound));
        }
        starts[sequence + 1] = starts[sequence] + (position + PART as i64) / PART as i64;
    }
    let (starts, parts) = (&*starts, starts[layout.sequences] as usize);

    // For each part and query head: the weighted values, the highest score, and the sum of the weights.
    let partials = op.zeros(DType::F32, &[parts, heads, width + 2])?;
    let shared = Shared(partials.data::<f32>());
    let streams = layout.heads * bands;
    op.try_ranges(parts * streams, 1, &|task| {
        let part = task.start / streams;
        let key_head = task.start % streams / bands;
        let skipped = task.start % bands * BAND;
        let sequence = starts.partition_point(|&start| start <= part as i64) - 1;
        let first = (part - starts[sequence] as usize) * PART;
        let head = key_head * work.sharing + skipped;
        let len = PART.min(positions.get(sequence) as usize + 1 - first);
        let count = BAND.min(work.sharing - skipped);
        let [mut queries, mut sums] = [[[0.0; MAX_WIDTH]; BAND]; 2];
        for (row, query) in (sequence * heads + head..).zip(&mut queries[..count]) {
            // SAFETY: the queries have this row.
            unsafe { widen(op, DType::BF16, work.queries.add(2 * row * width), &mut query[..width]) };
        }
        let queries = &queries[..count];
        let scale = work.head_scale(1, sequence, key_head);
        let tallies =
            dispatch(op, Part { work, table, sequence, key_head, first, len, queries, sums: &mut sums[..count] })?;
        for (row, (sums, tally)) in (part * heads + head..).zip(sums.iter().zip(tallies)).take(count) {
            // SAFETY: this row of the partials is this task's.
            let to = unsafe { std::slice::from_raw_parts_mut(shared.at(row * (width + 2)), width + 2) };
            to.iter_mut()
                .zip(sums[..width].iter().map(|sum| sum * scale).chain(tally))
                .for_each(|(to, from)| *to = from);
        }
        Ok(())
    })?;

    let partials = partials.view().as_slice::<f32>()?;
    let output = Shared(output.data::<u8>());
    let splits =
        splits.map(|all| (Shared(all.sums.data::<f32>()), Shared(all.statistics.data::<f32>()), all.sums.shape()[1]));
    op.parallel_ranges(layout.sequences * heads, 64, &|rows| {
        for row in rows {
            let sequence = row / heads;
            let head = row % heads;
            let parts = starts[sequence] as usize..starts[sequence + 1] as usize;
            let (mut sums, highest, total) =
                join(parts.map(|part| &partials[(part * heads + head) * (width + 2)..][..width + 2]));
            // SAFETY: the results are new and have these rows, which are this task's.
            unsafe {
                for (to, statistics, count) in splits.iter() {
                    for split in 0..*count {
                        let (sums, tally) =
                            if split == 0 { (&sums, [highest, total]) } else { (&[0.0; MAX_WIDTH], [f32::MIN, 0.0]) };
                        to.at(((sequence * count + split) * heads + head) * width)
                            .copy_from_nonoverlapping(sums.as_ptr(), width);
                        (0..2).for_each(|i| {
                            statistics.at(((2 * sequence + i) * count + split) * heads + head).write(tally[i])
                        });
                    }
                }
                sums.iter_mut().for_each(|sum| *sum = if total == 0.0 { 0.0 } else { *sum / total });
                narrow(op, &sums[..width], DType::BF16, output.at(2 * row * width));
            }
        }
    });
    Ok(())
}

/// The weighted values, the highest score and the sum of the weights of all these parts together.
fn join<'a>(parts: impl Iterator<Item = &'a [f32]> + Clone) -> (Row, f32, f32) {
    let parts = parts.filter_map(<[f32]>::split_last_chunk);
    let highest = parts.clone().fold(f32::MIN, |all, (_, &[highest, _])| all.max(highest));
    let mut sums = [0.0; MAX_WIDTH];
    let mut total = 0.0;
    for (part, [its_highest, its_total]) in parts {
        let kept = (its_highest - highest).exp();
        total += kept * its_total;
        sums.iter_mut().zip(part).for_each(|(sum, value)| *sum += kept * value);
    }
    (sums, highest, total)
}
