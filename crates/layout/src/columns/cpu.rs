//! Turns the pieces into a list of steps, and takes them for each row.

use super::{Job, Matrix, Pieces, Way};
use fbgemm_core::Result;
use fbgemm_segments::Operator;
use fbgemm_segments::check::{self, Violation};

/// The bytes that a task writes.
const SHARE: usize = 1 << 18;
/// A piece of up to this many bytes is prefetched one row ahead.
const SHORT: usize = 1024;

#[derive(Clone, Copy)]
struct Piece {
    source: usize,
    target: usize,
    from: usize,
    to: usize,
    len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Zero,
    Copy,
    Add,
}

/// The pieces from inputs to outputs, each inside both.
fn read(pieces: &Pieces<'_>, inputs: &[Matrix], outputs: &[Matrix]) -> Result<Vec<Piece>> {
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
            (0..table.len()).step_by(6).map(read_row).collect()
        }
        Pieces::Permutation { offsets, order, permuted_offsets: permuted } => {
            let starts = offsets.host()?;
            let features = order.host()?;
            let places = permuted.host()?;
            let start = |at: usize, low| check::within(offsets.name(), at, starts.get(at), low, inputs[0].width);
            let read_place = |i: usize| {
                let feature = check::index(order.name(), i, features.get(i), offsets.len() - 1)?;
                let from = start(feature, 0)?;
                let len = start(feature + 1, from)? - from;
                let to =
                    check::within(permuted.name(), i, places.get(i), 0, if i == 0 { 0 } else { outputs[0].width })?;
                // The next piece checks that this one ends inside the output.
                for due in [to + len, if i + 1 == order.len() { outputs[0].width } else { to + len }] {
                    if places.get(i + 1) != due as i64 {
                        return Err(Violation::Exactly.error(permuted.name(), i + 1, places.get(i + 1), due as i64));
                    }
                }
                Ok(Piece { source: 0, target: 0, from, to, len })
            };
            (0..order.len()).map(read_place).collect()
        }
    }
}

/// Steps that write each column of each target once, and then perhaps add to it.
fn plan(job: &Job<'_>) -> Result<Vec<(Action, Piece)>> {
    let mut pieces = match job.way {
        Way::Back => {
            let turn = |p: Piece| Piece { source: p.target, target: p.source, from: p.to, to: p.from, len: p.len };
            read(job.pieces, &job.targets, &job.sources)?.into_iter().map(turn).collect()
        }
        _ => read(job.pieces, &job.sources, &job.targets)?,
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
        let parts = [
            (Action::Zero, Piece { to: *written, len: piece.to.saturating_sub(*written), ..piece }),
            (if job.way == Way::Copy { Action::Copy } else { Action::Add }, Piece { len: overlap, ..piece }),
            (
                Action::Copy,
                Piece { from: piece.from + overlap, to: piece.to + overlap, len: piece.len - overlap, ..piece },
            ),
        ];
        for (action, part) in parts.into_iter().filter(|(_, part)| part.len > 0) {
            let follows = |p: &Piece| {
                (p.source, p.target, p.from + p.len, p.to + p.len) == (part.source, part.target, part.from, part.to)
            };
            match steps.last_mut() {
                Some((earlier, last)) if *earlier == action && follows(last) => last.len += part.len,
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
    op.parallel_ranges(job.rows, SHARE.div_ceil(row_bytes), &|rows| {
        for row in rows {
            let at = |matrix: &Matrix, column: usize| matrix.data.wrapping_add(row * matrix.pitch + column * size);
            for &(action, piece) in &steps {
                let from = at(&sources[piece.source], piece.from);
                let to = at(&targets[piece.target], piece.to);
                // Short pieces come in an order that the processor cannot predict.
                if action != Action::Zero && piece.len * size <= SHORT {
                    fbgemm_simd::prefetch(from.wrapping_add(sources[piece.source].pitch), piece.len * size);
                }
                // SAFETY: `read` has checked that pieces lie inside their matrices, tasks have disjoint rows, a step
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
