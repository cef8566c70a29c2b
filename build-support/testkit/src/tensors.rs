//! Moving test data between plain `f64` lists and tensors.

use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View, bf16, f16};

/// The nearest value of a floating-point type.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F16 => f16::from_f64(value).to_f64(),
        DType::BF16 => bf16::from_f64(value).to_f64(),
        _ => f64::from(value as f32),
    }
}

/// The largest relative gap between neighbours of a floating-point type.
pub fn unit(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::BF16 => 2f64.powi(-7),
        _ => 2f64.powi(-23),
    }
}

/// A one-dimensional tensor of a floating-point type.
pub fn floats(context: &Context, dtype: DType, values: &[f64]) -> Tensor {
    let values = values.iter().copied();
    match dtype {
        DType::F16 => context.copy(&values.map(f16::from_f64).collect::<Vec<_>>()),
        DType::BF16 => context.copy(&values.map(bf16::from_f64).collect::<Vec<_>>()),
        _ => context.copy(&values.map(|value| value as f32).collect::<Vec<_>>()),
    }
    .unwrap()
}

/// A one-dimensional tensor of an integer type.
pub fn integers(context: &Context, dtype: DType, values: &[i64]) -> Tensor {
    match dtype {
        DType::I32 => context.copy(&values.iter().map(|&value| i32::try_from(value).unwrap()).collect::<Vec<_>>()),
        _ => context.copy(&values.to_vec()),
    }
    .unwrap()
}

/// The elements of any view.
pub fn to_f64<'a>(context: &Context, view: impl Into<View<'a>>) -> Vec<f64> {
    let view = view.into();
    match view.dtype() {
        DType::F32 => context.to_vec::<f32>(view).unwrap().into_iter().map(f64::from).collect(),
        DType::F16 => context.to_vec::<f16>(view).unwrap().into_iter().map(f64::from).collect(),
        DType::BF16 => context.to_vec::<bf16>(view).unwrap().into_iter().map(f64::from).collect(),
        DType::I32 => context.to_vec::<i32>(view).unwrap().into_iter().map(f64::from).collect(),
        DType::I64 => context.to_vec::<i64>(view).unwrap().into_iter().map(|value| value as f64).collect(),
        _ => context.to_vec::<f64>(view).unwrap(),
    }
}

/// Views every `step`th element of a one-dimensional tensor, from the one at `start`.
pub fn spread(tensor: &Tensor, start: usize, step: usize) -> View<'_> {
    let len = tensor.shape()[0].saturating_sub(start).div_ceil(step);
    let data = tensor.view().as_ptr().wrapping_add(start * tensor.dtype().size());
    // SAFETY: the last element reached is inside the borrowed tensor.
    unsafe { View::from_raw_parts(data, tensor.dtype(), tensor.device(), &[len], &[step]) }.unwrap()
}

/// Each element must be within `absolute + relative * |expected|`. NaN never is.
#[track_caller]
pub fn assert_close(what: impl std::fmt::Display, found: &[f64], expected: &[f64], relative: f64, absolute: f64) {
    assert_eq!(found.len(), expected.len(), "{what}: lengths differ");
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= absolute + relative * expected.abs(),
            "{what}[{i}] is {found}, not {expected}"
        );
    }
}

/// The call must fail with this kind, and with a message that has all these parts.
#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("no error, where one with {parts:?} was due") };
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "`{part}` is not in: {error}");
    }
}
