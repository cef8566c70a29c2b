//! Conversions between `f32` and the 16-bit floats.

use crate::{Task, Vector, dispatch, load, store};
use fbgemm_core::{Context, DType};

/// Copies `rows` rows of `columns` elements. One of the two types is F32, and the other F32, F16 or BF16.
///
/// Whoever makes one vouches that both sides have these rows, and that nothing else is using those of `to`.
pub(crate) struct Convert {
    pub from: *const u8,
    pub from_type: DType,
    /// The elements from one row to the next.
    pub from_pitch: usize,
    pub to: *mut u8,
    pub to_type: DType,
    pub to_pitch: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Convert {
    /// A single row.
    fn row(from: *const u8, from_type: DType, to: *mut u8, to_type: DType, columns: usize) -> Self {
        Self { from, from_type, from_pitch: 0, to, to_type, to_pitch: 0, rows: 1, columns }
    }

    #[inline(always)]
    fn run_as<V: Vector>(&self, from_type: DType, to_type: DType) {
        for row in 0..self.rows {
            for column in (0..self.columns).step_by(V::LANES) {
                let rest = self.columns - column;
                // SAFETY: both sides have this row, and `rest` elements from this column on.
                unsafe {
                    let from = self.from.add((row * self.from_pitch + column) * from_type.size());
                    let to = self.to.add((row * self.to_pitch + column) * to_type.size());
                    store(load::<V>(from_type, from, rest), to_type, to, rest);
                }
            }
        }
    }
}

impl Task for Convert {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        match (self.from_type, self.to_type) {
            (DType::F16, _) => self.run_as::<V>(DType::F16, DType::F32),
            (DType::BF16, _) => self.run_as::<V>(DType::BF16, DType::F32),
            (_, DType::F16) => self.run_as::<V>(DType::F32, DType::F16),
            (_, DType::BF16) => self.run_as::<V>(DType::F32, DType::BF16),
            _ => self.run_as::<V>(DType::F32, DType::F32),
        }
    }
}

/// Fills `to` from F32, F16 or BF16 elements.
///
/// # Safety
/// `from` must be valid for as many elements of one of those types.
pub unsafe fn widen(context: &Context, dtype: DType, from: *const u8, to: &mut [f32]) {
    dispatch(context, Convert::row(from, dtype, to.as_mut_ptr().cast(), DType::F32, to.len()));
}

/// Writes `from` as F32, F16 or BF16 elements, rounding to nearest.
///
/// # Safety
/// `to` must be valid for as many elements of one of those types, and nothing else may be using them.
pub unsafe fn narrow(context: &Context, from: &[f32], dtype: DType, to: *mut u8) {
    dispatch(context, Convert::row(from.as_ptr().cast(), DType::F32, to, dtype, from.len()));
}
