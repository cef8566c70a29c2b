//! The tests of this crate.

mod hard;
mod reference;

use fbgemm_core::{Context, DType, Tensor, bf16};
use fbgemm_quantize::{ExponentRounding, dequantize, dequantize_mixed, quantize, quantize_mixed};
use fbgemm_testkit::{Suite, floats, integers, rounded, to_f64};
use reference::Kind;

const KINDS: [Kind; 15] = [
    Kind::Int8 { padded: false },
    Kind::Nbit { bits: 8, first: true },
    Kind::Nbit { bits: 4, first: false },
    Kind::Int8 { padded: true },
    Kind::Nbit { bits: 2, first: false },
    Kind::Fp8 { forward: true, group: None },
    Kind::Mx4 { group: 32, exponent_bits: 2, rounding: ExponentRounding::Even },
    Kind::Hfp8,
    Kind::Fp8 { forward: false, group: Some(20) },
    Kind::Mx4 { group: 6, exponent_bits: 3, rounding: ExponentRounding::Ceil },
    Kind::Bf16,
    Kind::Msfp { group: 12 },
    Kind::Mx4 { group: 16, exponent_bits: 2, rounding: ExponentRounding::Nearest },
    Kind::Nbit { bits: 2, first: true },
    Kind::Mx4 { group: 1024, exponent_bits: 2, rounding: ExponentRounding::Floor },
];

fn bytes_of(context: &Context, tensor: &Tensor) -> Vec<u8> {
    match tensor.dtype() {
        DType::BF16 => bytemuck::cast_slice(&context.to_vec::<bf16>(tensor).unwrap()).to_vec(),
        DType::F32 => bytemuck::cast_slice(&context.to_vec::<f32>(tensor).unwrap()).to_vec(),
        _ => context.to_vec(tensor).unwrap(),
    }
}

/// Rows of many sizes. Some are constant, and some have few bits, so that there are ties.
fn draw(dtype: DType, rows: usize, width: usize) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed((rows + width) as u64);
    let mut value = |row: usize| match row % 7 {
        1 => f64::from(random.i32(-40..40)) / 16.0,
        4 => 0.0,
        5 => -2.7,
        size => (random.f64() - 0.4) * 10f64.powi(size as i32 - 3),
    };
    (0..rows * width).map(|at| rounded(dtype, value(at / width))).collect()
}

fn check(context: &Context, kind: Kind, dtype: DType, [rows, width]: [usize; 2], skipped: usize) {
    let values = draw(dtype, rows, width);
    let what = format!("{kind:?} on {rows} x {width} of {dtype}");
    let stored = floats(context, dtype, &[&vec![9.0; skipped], &values[..]].concat());
    let input = stored.view().narrow(0, skipped, values.len()).unwrap().reshape(&[rows, width]).unwrap();
    let row = |row: &[f64]| kind.row(&row.iter().map(|&value| value as f32).collect::<Vec<_>>());
    let (bytes, back): (Vec<_>, Vec<_>) = values.chunks(width).map(row).unzip();

    let quantized = quantize(context, input, &kind.format()).unwrap();
    assert!(bytes_of(context, &quantized) == bytes.concat(), "the bytes of {what}");
    let dtype = if matches!(kind, Kind::Msfp { .. }) { DType::F32 } else { dtype };
    let found = dequantize(context, &quantized, &kind.format(), dtype).unwrap();
    assert_eq!(found.shape(), [rows, back[0].len()], "{what}");
    let back: Vec<_> = back.concat().into_iter().map(|value| rounded(dtype, value.into())).collect();
    assert!(to_f64(context, &found) == back, "the values of {what}");
}

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("quantize");
    suite.on_devices("formats_match_reference", |context| {
        for (i, kind) in KINDS.into_iter().enumerate() {
            // One type per format has aligned rows, which keeps the emulator's variants few.
            for shape in [[9, 4], [21, 64], [70, 64], [3, 200], [2, 644], [2, 4200]] {
                check(context, kind, TYPES[i % 3], shape, 0);
            }
            let step = if let Kind::Nbit { bits, .. } = kind { 8 / bits as usize } else { 1 };
            for (j, width) in [1, 7, 45, 531].into_iter().enumerate() {
                check(context, kind, TYPES[(i + j) % 3], [8, width * step], 1);
            }
        }
    });
    suite.on_real_gpus("every_type_matches_reference", |context| {
        KINDS.into_iter().for_each(|kind| TYPES.into_iter().for_each(|dtype| check(context, kind, dtype, [30, 96], 0)));
    });
    suite.on_hardware("large_batches_match_reference", |context| {
        [0, 2, 6].into_iter().for_each(|i| check(context, KINDS[i], DType::F32, [1500, 128], 0));
    });
    suite.on_devices("mixed_widths_are_rows_side_by_side", |context| {
        let widths = [5, 700, 1, 16];
        let values = draw(DType::F32, 6, 722);
        let mut bytes = Vec::new();
        let mut back = Vec::new();
        let mut rest = values.iter().map(|&value| value as f32);
        for width in widths.repeat(6) {
            let (own, values) = KINDS[0].row(&rest.by_ref().take(width).collect::<Vec<_>>());
            bytes.extend(own);
            back.extend(values.into_iter().map(f64::from));
        }
        let input = floats(context, DType::F32, &values);
        let offsets = integers(context, DType::I32, &[0, 13, 721, 730, 754]);
        let quantized = quantize_mixed(context, input.view().reshape(&[6, 722]).unwrap(), &offsets).unwrap();
        assert!(bytes_of(context, &quantized) == bytes);
        assert!(to_f64(context, &dequantize_mixed(context, &quantized, &offsets, DType::F32).unwrap()) == back);
    });
    hard::add(&mut suite);
    suite.run()
}
