//! Numbers of any type, read and written as `f64`. `reals.cuh` is the same for kernels.

use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{DType, Result, Tensor, View, bf16, f16};
use fbgemm_segments::Operator;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("reals.cuh");

pub(crate) const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64];

/// A contiguous input on the operator's device.
pub(crate) fn input<'a>(op: &Operator<'_>, name: &str, view: View<'a>, types: Option<&[DType]>) -> Result<Dense<'a>> {
    validate::device(name, &view, op)?;
    types.map_or(Ok(()), |types| validate::dtype(name, &view, types))?;
    Dense::new(op, view)
}

/// The elements of a contiguous view on the CPU.
#[derive(Clone, Copy)]
pub(crate) enum Reals<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    F64(&'a [f64]),
    I8(&'a [i8]),
    I16(&'a [i16]),
    I32(&'a [i32]),
    I64(&'a [i64]),
    Bytes(&'a [u8]),
}

impl<'a> Reals<'a> {
    pub fn new(view: View<'a>) -> Result<Self> {
        match view.dtype() {
            DType::F32 => view.as_slice().map(Self::F32),
            DType::F16 => view.as_slice().map(Self::F16),
            DType::BF16 => view.as_slice().map(Self::BF16),
            DType::F64 => view.as_slice().map(Self::F64),
            DType::I8 => view.as_slice().map(Self::I8),
            DType::I16 => view.as_slice().map(Self::I16),
            DType::I32 => view.as_slice().map(Self::I32),
            DType::I64 => view.as_slice().map(Self::I64),
            _ => view.reinterpret(DType::U8)?.as_slice().map(Self::Bytes),
        }
    }

    #[inline(always)]
    pub fn get(self, at: usize) -> f64 {
        match self {
            Self::F32(all) => all[at].into(),
            Self::F16(all) => all[at].into(),
            Self::BF16(all) => all[at].into(),
            Self::F64(all) => all[at],
            Self::I8(all) => all[at].into(),
            Self::I16(all) => all[at].into(),
            Self::I32(all) => all[at].into(),
            Self::I64(all) => all[at] as f64,
            Self::Bytes(all) => all[at].into(),
        }
    }
}

/// # Safety
/// The tensor must be on the CPU, of one of [`FLOATS`], and have this element, which nobody else may be using.
#[inline(always)]
pub(crate) unsafe fn store(tensor: &Tensor, at: usize, value: f64) {
    // SAFETY: the caller's promise.
    unsafe {
        match tensor.dtype() {
            DType::F16 => tensor.data::<f16>().add(at).write(f16::from_f32(value as f32)),
            DType::BF16 => tensor.data::<bf16>().add(at).write(bf16::from_f32(value as f32)),
            DType::F64 => tensor.data::<f64>().add(at).write(value),
            _ => tensor.data::<f32>().add(at).write(value as f32),
        }
    }
}
