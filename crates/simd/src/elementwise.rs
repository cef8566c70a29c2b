//! Sums and products of two runs of elements.

use crate::{Task, Vector, dispatch, load, store};
use fbgemm_core::{Context, DType};

/// The types that [`combine`] takes.
pub const NUMBERS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64];

/// Writes the sums, or the products, of `count` elements of `a` and of `b`, each rounded once. Integers wrap.
///
/// # Safety
/// `dtype` must be one of [`NUMBERS`], and the three addresses valid for `count` such elements. `to` may equal an
/// input, and must otherwise be apart from both.
#[inline]
pub unsafe fn combine(
    context: &Context,
    dtype: DType,
    multiply: bool,
    [a, b]: [*const u8; 2],
    to: *mut u8,
    count: usize,
) {
    dispatch(context, Combine { dtype, multiply, a, b, to, count });
}

/// Only [`combine`] makes one, from addresses that its caller vouches for.
struct Combine {
    dtype: DType,
    multiply: bool,
    a: *const u8,
    b: *const u8,
    to: *mut u8,
    count: usize,
}

impl Combine {
    #[inline(always)]
    fn floats<V: Vector>(&self, dtype: DType) {
        for at in (0..self.count).step_by(V::LANES) {
            let byte = at * dtype.size();
            let rest = self.count - at;
            // SAFETY: `rest` elements follow each address.
            unsafe {
                let a: V = load(dtype, self.a.add(byte), rest);
                let b: V = load(dtype, self.b.add(byte), rest);
                store(if self.multiply { a * b } else { a + b }, dtype, self.to.add(byte), rest);
            }
        }
    }

    #[inline(always)]
    fn plain<T>(&self, add: impl Fn(T, T) -> T, multiply: impl Fn(T, T) -> T) {
        for at in 0..self.count {
            // SAFETY: `at` is below the count, and `T` is the elements' type.
            unsafe {
                let a = self.a.cast::<T>().add(at).read();
                let b = self.b.cast::<T>().add(at).read();
                self.to.cast::<T>().add(at).write(if self.multiply { multiply(a, b) } else { add(a, b) });
            }
        }
    }
}

impl Task for Combine {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        match self.dtype {
            DType::F32 => self.floats::<V>(DType::F32),
            DType::F16 => self.floats::<V>(DType::F16),
            DType::BF16 => self.floats::<V>(DType::BF16),
            DType::F64 => self.plain(|a: f64, b| a + b, |a, b| a * b),
            DType::I32 => self.plain(i32::wrapping_add, i32::wrapping_mul),
            _ => self.plain(i64::wrapping_add, i64::wrapping_mul),
        }
    }
}
