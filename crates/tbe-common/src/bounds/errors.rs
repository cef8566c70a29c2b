//! Counting and wording the bad indices and offsets of a batch.

use super::BoundsCheck;
use fbgemm_core::internal::{lock, validate};
use fbgemm_core::{Context, DType, Error, Result, ViewMut};
use std::sync::Mutex;

/// The bad values that CPU kernels have met. `BoundsReport` is the GPU's twin.
#[derive(Default)]
pub struct BoundsErrors(Mutex<Tally>);

#[derive(Clone, Copy, Default)]
struct Tally {
    count: i64,
    /// The least, so that threads do not change it. It is the argument of `describe_fault`.
    first: Option<[i64; 4]>,
}

impl BoundsErrors {
    #[cold]
    pub(crate) fn offset(&self, position: usize, given: i64, repaired: i64) {
        self.record([-1, position as i64, given, repaired]);
    }

    /// Records a bad index.
    #[cold]
    pub fn index(&self, feature: usize, position: usize, given: i64, rows: usize) {
        self.record([feature as i64, position as i64, given, rows as i64]);
    }

    fn record(&self, fault: [i64; 4]) {
        let mut tally = lock(&self.0);
        tally.count += 1;
        tally.first = Some(tally.first.map_or(fault, |first| first.min(fault)));
    }

    /// Stores the count, and raises or logs the first fault as `mode` says.
    pub fn finish(&self, operator: &'static str, mode: BoundsCheck, counter: Option<ViewMut<'_>>) -> Result<()> {
        let Tally { count, first } = *lock(&self.0);
        if let Some(counter) = counter {
            counter.into_slice()?.fill(count);
        }
        match (first.map(|fault| describe_fault(fault).during(operator)), mode) {
            (Some(error), BoundsCheck::Fatal) => return Err(error),
            (Some(error), BoundsCheck::Warning) => log::warn!("{error}"),
            _ => {}
        }
        Ok(())
    }
}

/// Checks the tensor that bad values are counted in, which only [`BoundsCheck::Warning`] uses.
pub fn warning_counter<'a>(
    context: &Context,
    mode: BoundsCheck,
    counter: Option<ViewMut<'a>>,
) -> Result<Option<ViewMut<'a>>> {
    let counter = counter.filter(|_| mode == BoundsCheck::Warning);
    if let Some(counter) = &counter {
        validate::storage("warning", &counter.view(), DType::I64, 1, context)?;
    }
    Ok(counter)
}

/// Words a feature (or -1 for an offset), a position, the value there, and the table's rows or the repaired offset.
pub(super) fn describe_fault([feature, position, value, limit]: [i64; 4]) -> Error {
    if feature < 0 {
        let expected = format_args!("{limit}, for the offsets to rise from 0 to the length of `indices`");
        return Error::out_of_bounds("offsets", position, expected, value);
    }
    Error::out_of_bounds("indices", position, format_args!("-1 or one of the {limit} rows of feature {feature}"), value)
}
