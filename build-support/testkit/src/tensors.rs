//! Moving test data between plain `f64` lists and tensors.

use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View, bf16, f16};

fn e4m3_value(code: u8) -> f64 {
    let fraction = f64::from(code & 7) / 8.0;
    let magnitude = match code >> 3 & 15 {
        _ if code & 127 == 127 => f64::NAN,
        0 => fraction / 64.0,
        exponent => (1.0 + fraction) * 2f64.powi(i32::from(exponent) - 7),
    };
    if code < 128 { magnitude } else { -magnitude }
}

/// The nearest code of E4M3, with ties to even. What is too large saturates.
pub(crate) fn e4m3_code(value: f64) -> u8 {
    if value.is_nan() {
        return 127;
    }
    let magnitude = value.abs().min(448.0);
    let exponent = magnitude.log2().floor().max(-6.0);
    let steps = (magnitude / (exponent - 3.0).exp2()).round_ties_even();
    (8.0 * (exponent + 6.0) + steps) as u8 | u8::from(value.is_sign_negative()) << 7
}

/// A one-dimensional tensor of a type whose elements are bytes.
pub fn from_bytes(context: &Context, dtype: DType, bytes: &[u8]) -> Tensor {
    context.copy(View::from(bytes).reinterpret(dtype).unwrap()).unwrap()
}

/// The nearest value of a floating-point type.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F16 => f16::from_f64(value).to_f64(),
        DType::BF16 => bf16::from_f64(value).to_f64(),
        DType::F8E4M3 => e4m3_value(e4m3_code(value)),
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
        DType::F8E4M3 => return from_bytes(context, dtype, &values.map(e4m3_code).collect::<Vec<_>>()),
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
        DType::F8E4M3 => {
            context.to_vec::<u8>(view.reinterpret(DType::U8).unwrap()).unwrap().into_iter().map(e4m3_value).collect()
        }
        DType::U8 => context.to_vec::<u8>(view).unwrap().into_iter().map(f64::from).collect(),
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
