//! Turns the pieces into a list of steps, and takes them for each row.

use super::{Job, Matrix, Mode, Pieces, TABLE_COLUMNS};
use fbgemm_core::Result;
use fbgemm_segments::Operator;
use fbgemm_segments::check::{self, Violation};

/// The bytes that a task writes.
const TASK_BYTES: usize = 1 << 18;
/// A piece of up to this many bytes is prefetched one row ahead.
const PREFETCH_BYTES: usize = 1024;

/// `len` columns, from column `from` of a source to column `to` of a target.
#[derive(Clone, Copy)]
struct Piece {
    source: usize,
    target: usize,
    from: usize,
    to: usize,
    len: usize,
}

impl Piece {
    fn reversed(self) -> Self {
        Self { source: self.target, target: self.source, from: self.to, to: self.from, len: self.len }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        let same_matrices = self.source == next.source && self.target == next.target;
        same_matrices && self.from + self.len == next.from && self.to + self.len == next.to
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Zero,
    Copy,
    Add,
}

/// The pieces from inputs to outputs, each inside both.
fn checked_pieces(pieces: &Pieces<'_>, inputs: &[Matrix], outputs: &[Matrix]) -> Result<Vec<Piece>> {
    match pieces {
        Pieces::Table(table) => {
            let name = table.name();
            let values = table.host()?;
            let read_row = |at: usize| {
                let source = check::index(name, at, values.get(at), inputs.len())?;
                let target = check::index(name, at + 1, values.get(at + 1), outputs.len())?;
                let up_to = |column: usize, high| check::within(name, at + column, values.get(at + column), 0, high);
                let from = up_to(2, inputs[source].width)?;
                let to = up_to(3, outputs[target].width)?;
                let len = up_to(4, (inputs[source].width - from).min(outputs[target].width - to))?;
                Ok(Piece { source, target, from, to, len })
            };
            (0..table.len()).step_by(TABLE_COLUMNS).map(read_row).collect()
        }
        Pieces::Permutation { offsets, order, permuted_offsets: permuted } => {
            let input_starts = offsets.host()?;
            let features = order.host()?;
            let output_starts = permuted.host()?;
            let output_width = outputs[0].width;
            let input_start =
                |at: usize, low| check::within(offsets.name(), at, input_starts.get(at), low, inputs[0].width);
            let require_output_start = |at: usize, expected: usize| match output_starts.get(at) {
                found if found == expected as i64 => Ok(()),
                found => Err(Violation::Exactly.error(permuted.name(), at, found, expected as i64)),
            };
            let read_feature = |i: usize| {
                let feature = check::index(order.name(), i, features.get(i), offsets.len() - 1)?;
                let from = input_start(feature, 0)?;
                let len = input_start(feature + 1, from)? - from;
                let to =
                    check::within(permuted.name(), i, output_starts.get(i), 0, if i == 0 { 0 } else { output_width })?;
                // The next piece checks that this one ends inside the output.
                require_output_start(i + 1, to + len)?;
                if i + 1 == order.len() {
                    require_output_start(i + 1, output_width)?;
                }
                Ok(Piece { source: 0, target: 0, from, to, len })
            };
            (0..order.len()).map(read_feature).collect()
        }
        Pieces::Whole { is_side_by_side, .. } => {
            let mut next = 0;
            let whole = |(source, input): (usize, &Matrix)| {
                let to = if *is_side_by_side { next } else { 0 };
                next += input.width;
                Ok(Piece { source, target: 0, from: 0, to, len: input.width })
            };
            inputs.iter().enumerate().map(whole).collect()
        }
    }
}

/// Steps that write each column of each target once, and then perhaps add to it.
fn plan(job: &Job<'_>) -> Result<Vec<(Action, Piece)>> {
    let mut pieces = match job.mode {
        Mode::Backward => {
            checked_pieces(job.pieces, &job.targets, &job.sources)?.into_iter().map(Piece::reversed).collect()
        }
        _ => checked_pieces(job.pieces, &job.sources, &job.targets)?,
    };
    // An empty piece at the end of each target closes its last gap.
    let ends = job.targets.iter().enumerate();
    pieces.extend(ends.map(|(target, matrix)| Piece { source: 0, target, from: 0, to: matrix.width, len: 0 }));
    pieces.sort_by_key(|piece| (piece.target, piece.to));

    let mut steps = Vec::<(Action, Piece)>::new();
    let mut written = vec![0usize; job.targets.len()];
    for piece in pieces {
        let written = &mut written[piece.target];
        let overlap = written.saturating_sub(piece.to).min(piece.len);
        let gap = Piece { to: *written, len: piece.to.saturating_sub(*written), ..piece };
        let overlapping = Piece { len: overlap, ..piece };
        let fresh = Piece { from: piece.from + overlap, to: piece.to + overlap, len: piece.len - overlap, ..piece };
        let on_overlap = if job.mode == Mode::Copy { Action::Copy } else { Action::Add };
        let parts = [(Action::Zero, gap), (on_overlap, overlapping), (Action::Copy, fresh)];
        for (action, part) in parts.into_iter().filter(|(_, part)| part.len > 0) {
            match steps.last_mut() {
                Some((earlier, last)) if *earlier == action && last.is_continued_by(&part) => last.len += part.len,
                _ => steps.push((action, part)),
            }
        }
        *written = (piece.to + piece.len).max(*written);
    }
    Ok(steps)
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let steps = plan(job)?;
    let size = job.dtype.size();
    let dtype = job.dtype;
    let sources = &job.sources[..];
    let targets = &job.targets[..];
    let row_bytes: usize = steps.iter().map(|(_, piece)| piece.len * size).sum();
    if row_bytes == 0 {
        return Ok(());
    }
    op.parallel_ranges(job.rows, TASK_BYTES.div_ceil(row_bytes), &|rows| {
        for row in rows {
            let at = |matrix: &Matrix, column: usize| matrix.data.wrapping_add(row * matrix.pitch + column * size);
            for &(action, piece) in &steps {
                let from = at(&sources[piece.source], piece.from);
                let to = at(&targets[piece.target], piece.to);
                // Short pieces come in an order that the processor cannot predict.
                if action != Action::Zero && piece.len * size <= PREFETCH_BYTES {
                    fbgemm_simd::prefetch(from.wrapping_add(sources[piece.source].pitch), piece.len * size);
                }
                // SAFETY: `checked_pieces` has checked that pieces lie inside their matrices, tasks have disjoint rows, a step
                // adds only to columns that an earlier one wrote, and `fill` has checked the type for sums.
                unsafe {
                    match action {
                        Action::Zero => to.write_bytes(0, piece.len * size),
                        Action::Copy => to.copy_from_nonoverlapping(from, piece.len * size),
                        Action::Add => fbgemm_simd::combine(op, dtype, false, [to, from], to, piece.len),
                    }
                }
            }
        }
    });
    Ok(())
}
