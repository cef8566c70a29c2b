//! A task takes a range of rows, and copies each block of each row in one piece.

use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor, View};
use fbgemm_segments::check::{self, Violation};
use fbgemm_segments::{Ints, Operator};

/// The bytes that a task writes.
const TASK_BYTES: usize = 1 << 18;

pub(super) fn run(
    op: &Operator<'_>,
    matrix: View<'_>,
    widths: &Ints<'_>,
    starts: &Ints<'_>,
    to: &Tensor,
) -> Result<()> {
    let rows = matrix.shape()[0];
    let width = matrix.shape()[1];
    let size = matrix.dtype().size();
    let equals = |list: &Ints<'_>, at: usize, expected: usize| match list.host()?.get(at) {
        found if found == expected as i64 => Ok(()),
        found => Err(Violation::Exactly.error(list.name(), at, found, expected as i64)),
    };
    // The bytes of each block within a row.
    let mut blocks = Vec::new();
    let mut start = 0;
    for rank in 0..starts.len() {
        equals(starts, rank, start)?;
        if rank + 1 == widths.len() {
            equals(widths, rank, width - start)?;
        }
        let found = if rank < widths.len() { widths.host()?.get(rank) } else { 0 };
        let len = check::within(widths.name(), rank, found, 0, width - start)?;
        blocks.push(start * size..(start + len) * size);
        start += len;
    }
    let from = matrix.as_bytes()?;
    let to = Shared(to.data::<u8>());
    let pitch = width * size;
    op.parallel_ranges(if pitch == 0 { 0 } else { rows }, TASK_BYTES.div_ceil(pitch.max(1)), &|task_rows| {
        for row in task_rows {
            for block in &blocks {
                let part = &from[row * pitch..][block.clone()];
                // SAFETY: the blocks tile a row, so these ranges tile the result.
                unsafe {
                    to.at(block.start * rows + row * part.len()).copy_from_nonoverlapping(part.as_ptr(), part.len())
                };
            }
        }
    });
    Ok(())
}
