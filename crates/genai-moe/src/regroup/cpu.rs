//! Works out the source of each row, and copies ranges of rows.

use super::CheckedRegrouping;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::within;
use std::ops::Range;

const BYTES_PER_TASK: usize = 1 << 18;

/// The rows that each count stands for, in the order by rank.
fn rows_by_rank(regrouping: &CheckedRegrouping<'_>) -> Result<Vec<Range<usize>>> {
    let CheckedRegrouping { ref counts, experts, rows_per_rank, rows, .. } = *regrouping;
    let values = counts.host()?;
    let mut ranges = Vec::new();
    let mut next = 0;
    for at in 0..counts.len() {
        let rank = at / experts;
        let mut end = rows;
        if let Some(rows_per_rank) = rows_per_rank {
            next = next.max(rank * rows_per_rank);
            end = (rank + 1) * rows_per_rank;
        }
        let count = within(counts.name(), at, values.get(at), 0, end - next)?;
        ranges.push(next..next + count);
        next += count;
    }
    Ok(ranges)
}

pub(super) fn run(
    op: &Operator<'_>,
    regrouping: &CheckedRegrouping<'_>,
    result: &Tensor,
    totals: &Tensor,
) -> Result<()> {
    let CheckedRegrouping { ranks, experts, ref kept, rows, row_bytes, .. } = *regrouping;
    let rows_by_rank = rows_by_rank(regrouping)?;
    let mut sources = filled(None, rows)?;
    let mut sums = Vec::new();
    let mut row_by_expert = 0;
    for expert in kept.clone() {
        let start = row_by_expert;
        for row_by_rank in (0..ranks).flat_map(|rank| rows_by_rank[rank * experts + expert].clone()) {
            if regrouping.to_expert_order {
                sources[row_by_expert] = Some(row_by_rank);
            } else {
                sources[row_by_rank] = Some(row_by_expert);
            }
            row_by_expert += 1;
        }
        sums.push(row_by_expert - start);
    }
    sums.push(row_by_expert);
    for (at, sum) in sums.into_iter().enumerate() {
        // SAFETY: there is a total for each kept expert, and one more.
        unsafe {
            if totals.dtype() == DType::I64 {
                totals.data::<i64>().add(at).write(sum as i64)
            } else {
                totals.data::<i32>().add(at).write(sum as i32)
            }
        }
    }
    let from = regrouping.tokens.as_bytes()?;
    let to = Shared(result.data::<u8>());
    // SAFETY: the result has these rows, and they are this task's.
    op.parallel_ranges(rows, BYTES_PER_TASK.div_ceil(row_bytes.max(1)), &|range| unsafe {
        for row in range {
            let to = to.at(row * row_bytes);
            match sources[row] {
                Some(source) => {
                    to.copy_from_nonoverlapping(from[source * row_bytes..][..row_bytes].as_ptr(), row_bytes)
                }
                None => to.write_bytes(0, row_bytes),
            }
        }
    });
    Ok(())
}
