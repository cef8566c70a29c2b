//! Tasks take ranges of numbers, or of rows.

use super::{CHOICES, Firsts, Zipf};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::Violation;

pub(super) fn zipf(op: &Operator<'_>, law: Zipf, numbers: &Tensor) -> Result<()> {
    let to = Shared(numbers.data::<i64>());
    op.parallel_ranges(numbers.view().len(), 4096, &|range| {
        // SAFETY: the ranges are disjoint parts of the tensor.
        range.for_each(|at| unsafe { to.at(at).write(draw(law, mix(mix(law.seed, 1), at as u64))) });
    });
    Ok(())
}

fn draw(law: Zipf, key: u64) -> i64 {
    let uniform = |counter: u64| (mix(key, counter) >> 11) as f64 / (1u64 << 53) as f64;
    for counter in (1..128).step_by(2) {
        let number = (-(-uniform(counter) * law.reach).ln_1p() / law.tail).exp().floor();
        let growth = (law.tail * number.recip().ln_1p()).exp_m1();
        if uniform(counter + 1) * number * growth * law.ratio <= (1.0 + growth) * (law.ratio - 1.0) {
            return number as i64;
        }
    }
    1
}

pub(super) fn first_of_rows(op: &Operator<'_>, firsts: &Firsts<'_>) -> Result<()> {
    let &Firsts { width, each, distinct, .. } = firsts;
    let rows = firsts.rows.as_slice::<i64>()?;
    let to = Shared(firsts.result.data::<i64>());
    let offsets = firsts.offsets.map(|offsets| offsets.host()).transpose()?;
    let start = |row: usize| offsets.map_or(row * each, |offsets| offsets.get(row) as usize);
    op.try_ranges(firsts.count, (1usize << 14).div_ceil(width + 1), &|range| {
        let mut kept = Vec::new();
        for row in range {
            let wanted = start(row + 1) - start(row);
            let mut rest = &rows[row * width..][..width];
            kept.clear();
            // As many as are missing can never be too many.
            while kept.len() < wanted && !rest.is_empty() {
                kept.extend_from_slice(rest.split_off(..rest.len().min(wanted - kept.len())).unwrap_or_default());
                if distinct {
                    kept.sort();
                    kept.dedup();
                }
            }
            if kept.len() < wanted {
                return Err(Violation::AtLeast.error(CHOICES, row, kept.len() as i64, wanted as i64));
            }
            // SAFETY: the offsets are checked, so rows have disjoint parts of the result.
            unsafe { to.at(start(row)).copy_from_nonoverlapping(kept.as_ptr(), wanted) };
        }
        Ok(())
    })
}
