//! The formats, written out plainly.

use fbgemm_core::{Context, DType, Tensor, View};

/// The value of a code of a small float type or of I8.
pub fn value(dtype: DType, code: u8) -> f64 {
    let (exponent_bits, mantissa_bits, bias) = match dtype {
        DType::F8E4M3 if code & 127 == 127 => return f64::NAN,
        DType::F8E5M2 if code & 124 == 124 => return f64::NAN,
        DType::F8E4M3 => (4, 3, 7),
        DType::F8E5M2 => (5, 2, 15),
        DType::F4E2M1X2 => (2, 1, 1),
        DType::F8E8M0 => return 2f64.powi(i32::from(code) - 127),
        _ => return f64::from(code as i8),
    };
    let code = i32::from(code);
    let steps = 1 << mantissa_bits;
    let exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    let fraction = f64::from(code % steps) / f64::from(steps);
    let magnitude =
        if exponent == 0 { fraction * 2f64.powi(1 - bias) } else { (1.0 + fraction) * 2f64.powi(exponent - bias) };
    if code >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
}

/// The finite code that is nearest to `wanted`, with ties to the even one.
pub fn nearest(dtype: DType, wanted: f64) -> u8 {
    let codes = (0..=if dtype == DType::F4E2M1X2 { 15 } else { 255 }).filter(|&code| value(dtype, code).is_finite());
    let key = |code: u8| ((value(dtype, code) - wanted.clamp(-1e6, 1e6)).abs(), code % 2);
    codes.min_by(|&a, &b| key(a).partial_cmp(&key(b)).unwrap()).unwrap()
}

pub fn int4(code: u8) -> f64 {
    f64::from(code % 8) - f64::from(code & 8)
}

pub fn pack(codes: &[u8]) -> Vec<u8> {
    codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect()
}

pub fn unpack(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect()
}

/// A matrix of micro scales in the order of its tiles, as positions in the matrix. Padding has none.
pub fn tiled(rows: usize, columns: usize) -> Vec<Option<usize>> {
    let mut order = Vec::new();
    for (top, left) in (0..rows).step_by(128).flat_map(|top| (0..columns).step_by(4).map(move |left| (top, left))) {
        for row in (0..32).flat_map(|first| (top + first..top + 128).step_by(32)) {
            order.extend(
                (left..left + 4).map(|column| (row < rows && column < columns).then_some(row * columns + column)),
            );
        }
    }
    order
}

pub fn bytes(context: &Context, tensor: &Tensor) -> Vec<u8> {
    context.to_vec(tensor.view().reinterpret(DType::U8).unwrap()).unwrap()
}

/// A tensor of a type of one byte.
pub fn of_bytes(context: &Context, dtype: DType, bytes: &[u8], shape: &[usize]) -> Tensor {
    context.copy(View::from(bytes).reinterpret(dtype).unwrap().reshape(shape).unwrap()).unwrap()
}

pub fn of_floats(context: &Context, dtype: DType, values: &[f64], shape: &[usize]) -> Tensor {
    context.copy(fbgemm_testkit::floats(context, dtype, values).view().reshape(shape).unwrap()).unwrap()
}
