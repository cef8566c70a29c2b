//! Works out the source of each row, and copies ranges of rows.

use super::Work;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::within;

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, result: &Tensor, totals: &Tensor) -> Result<()> {
    let Work { ranks, experts, ref kept, share, rows, pitch, .. } = *work;
    let counts = work.counts.host()?;
    let mut spans = Vec::new();
    let mut next = 0;
    for at in 0..work.counts.len() {
        let rank = at / experts;
        let expert = at % experts;
        let end = share.map_or(rows, |share| (rank + 1) * share);
        next = share.filter(|_| expert == 0).map_or(next, |share| rank * share);
        let count = within(work.counts.name(), at, counts.get(at), 0, end - next)?;
        spans.push(next..next + count);
        next += count;
    }
    let mut sources = filled(None, rows)?;
    let mut sums = Vec::new();
    let mut next = 0;
    for expert in kept.clone() {
        let start = next;
        for row in (0..ranks).flat_map(|rank| spans[rank * experts + expert].clone()) {
            let (to, from) = if work.by_expert { (next, row) } else { (row, next) };
            sources[to] = Some(from);
            next += 1;
        }
        sums.push(next - start);
    }
    for (at, sum) in sums.into_iter().chain([next]).enumerate() {
        // SAFETY: there is a total for each kept expert, and one more.
        unsafe {
            if totals.dtype() == DType::I64 {
                totals.data::<i64>().add(at).write(sum as i64)
            } else {
                totals.data::<i32>().add(at).write(sum as i32)
            }
        }
    }
    let from = work.tokens.as_bytes()?;
    let to = Shared(result.data::<u8>());
    op.parallel_ranges(rows, (1usize << 18).div_ceil(pitch.max(1)), &|range| {
        // SAFETY: the result has these rows, and they are this task's.
        range.for_each(|row| unsafe {
            match sources[row] {
                Some(source) => {
                    to.at(row * pitch).copy_from_nonoverlapping(from[source * pitch..][..pitch].as_ptr(), pitch)
                }
                None => to.at(row * pitch).write_bytes(0, pitch),
            }
        });
    });
    Ok(())
}
