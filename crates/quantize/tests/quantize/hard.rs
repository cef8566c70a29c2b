//! Unusual and wrong input.

use crate::reference::Kind;
use crate::{KINDS, bytes_of};
use fbgemm_core::ErrorKind::{InvalidArgument, OutOfBounds};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_quantize::*;
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, integers, spread, to_f64};

/// One misaligned row, which takes the general kernel.
fn encode(context: &Context, format: &Format, row: &[f64]) -> Result<Tensor> {
    let stored = floats(context, DType::F32, &[&[0.0], row].concat());
    quantize(context, stored.view().narrow(0, 1, row.len())?, format)
}

fn round_trip(context: &Context, format: &Format, row: &[f64]) -> Vec<f64> {
    to_f64(context, &dequantize(context, &encode(context, format, row).unwrap(), format, DType::F32).unwrap())
}

fn extremes(context: &Context) {
    for (kind, bad) in
        KINDS.into_iter().flat_map(|kind| [f64::NAN, -f64::NAN, f64::INFINITY, -f64::INFINITY].map(|bad| (kind, bad)))
    {
        let back = round_trip(context, &kind.format(), &[1.0, bad, 2.0, 3.0]);
        match kind {
            Kind::Hfp8 => assert_eq!(back, [1.0, 96f64.copysign(bad), 2.0, 3.0]),
            Kind::Msfp { .. } if bad.is_infinite() => assert_eq!(back[1], 50f64.copysign(bad)),
            Kind::Bf16 | Kind::Msfp { .. } => assert!(back[1] == bad || back[1].is_nan() && bad.is_nan()),
            _ => assert!(back.iter().all(|value| value.is_nan()), "{kind:?} gives {back:?}"),
        }
    }
    let huge = [-3e38, 1e38, 0.0, 3e38];
    // Rounding to nearest errs by half a step. FP8 with three mantissa bits has a relative step of at most 1/8.
    for format in [Format::int8(), Format::int8_padded()] {
        assert_close("a huge range", &round_trip(context, &format, &huge), &huge, 0.0, 6e38 / 255.0 / 2.0 * 1.001);
    }
    assert_close(
        "a huge range",
        &round_trip(context, &Format::fp8_rowwise(Fp8::Forward), &huge),
        &huge,
        1.0 / 16.0,
        0.0,
    );
    assert_close("MX", &round_trip(context, &KINDS[6].format(), &huge)[..4], &huge, 0.25, 0.0);
    assert_error(
        encode(context, &KINDS[2].format(), &huge),
        InvalidArgument,
        &["quantize", "`input`", "-3e38 to 3e38 in row 0"],
    );
}

/// The scaled formats add an epsilon to a range before they divide by it, so a range far below that has only code 0.
fn subnormals(context: &Context) {
    let tiny = [1e-40f32, -1e-42, 0.0, 3e-39];
    let row = tiny.map(f64::from);
    let scale = (tiny[3] - tiny[1]) / 255.0;
    for format in [Format::int8(), Format::int8_padded()] {
        let bytes = bytes_of(context, &encode(context, &format, &row).unwrap());
        assert_eq!(bytes, [[0; 4], scale.to_le_bytes(), tiny[1].to_le_bytes()].concat());
        assert_eq!(round_trip(context, &format, &row), [row[1]; 4]);
    }
    let fp8 = Format::fp8_rowwise(Fp8::Forward);
    let bytes = bytes_of(context, &encode(context, &fp8, &row).unwrap());
    assert_eq!(bytes, [[0, 0x80, 0, 0], (0.9375f32 / 1e-20).to_le_bytes(), [0; 4]].concat());

    // These two have no epsilon. BF16's subnormal step is 2^-133, and MX's smallest scale is 2^-127.
    assert_close("BF16", &round_trip(context, &Format::bf16(), &row), &row, 0.0, 2f64.powi(-134));
    let mx = Format::mx4(4, 2, ExponentRounding::Even).unwrap();
    assert_eq!(round_trip(context, &mx, &row), [0.0, 0.0, 0.0, 0.5 * 2f64.powi(-127)]);
}

/// The smallest ranges that each epsilon leaves their full precision.
fn small_ranges(context: &Context) {
    let scaled = |size: f64| [1.0, -0.01, 0.0, 30.0].map(|value| value * size);
    for (format, size) in [(Format::int8(), 1e-6), (Format::int8_padded(), 1e-18)] {
        // Half a step from rounding, and 255 * epsilon / range, under a tenth of a step, from the epsilon.
        let step = 30.01 * size / 255.0;
        assert_close("8 bits", &round_trip(context, &format, &scaled(size)), &scaled(size), 0.0, 0.6 * step);
    }
    let row = scaled(1e-18);
    assert_close("FP8", &round_trip(context, &Format::fp8_rowwise(Fp8::Forward), &row), &row, 1.0 / 16.0, 0.0);
}

fn shapes(context: &Context) {
    let stored = floats(context, DType::F32, &(0..32).map(f64::from).collect::<Vec<_>>());
    for format in [0, 1, 6, 7, 8, 11].map(|i| KINDS[i].format()) {
        let dense = encode(context, &format, &(0..15).map(|i| f64::from(2 * i + 2)).collect::<Vec<_>>()).unwrap();
        assert_eq!(
            bytes_of(context, &quantize(context, spread(&stored, 2, 2), &format).unwrap()),
            bytes_of(context, &dense)
        );
        for shape in [[0, 160], [3, 0]] {
            let quantized = quantize(context, &context.zeros(DType::F32, &shape).unwrap(), &format).unwrap();
            assert_eq!(quantized.shape(), format.quantized_shape(&shape).unwrap());
            assert_eq!(dequantize(context, &quantized, &format, DType::F32).unwrap().shape(), shape);
        }
    }
    let rows = stored.view().reshape(&[2, 16]).unwrap();
    let ranges = floats(context, DType::F32, &[1.0, 4.0, 0.0, 30.0]);
    let format = Format::nbit(2).unwrap();
    let quantized = quantize_with_ranges(context, rows, ranges.view().reshape(&[2, 2]).unwrap(), &format).unwrap();
    let back = to_f64(context, &dequantize(context, &quantized, &format, DType::F32).unwrap());
    assert_eq!([back[0], back[2], back[15], back[16], back[31]], [1.0, 2.0, 4.0, 20.0, 30.0]);
}

fn joined_streams(context: &Context) {
    let format = Format::fp8_padded(Fp8::Forward, 4).unwrap();
    let values = [0.9375, 0.5, 0.25, 0.125, 0.9375, -0.9375, 0.5];
    let mut bytes =
        [&values[..5], &values[5..]].map(|part| bytes_of(context, &encode(context, &format, part).unwrap())).concat();
    assert_eq!(bytes[8..12], (-1i32).to_le_bytes());
    let joined = context.copy(&bytes).unwrap();
    assert_eq!(to_f64(context, &dequantize_to_width(context, &joined, &format, DType::F32, 7).unwrap()), values);
    for width in [2, 4000] {
        let result = dequantize_to_width(context, &joined, &format, DType::F32, width);
        assert_error(result, InvalidArgument, &["dequantize", "`output_last_dim` must be", &format!("is {width}")]);
    }
    bytes[20] = 99;
    assert_error(
        dequantize(context, &context.copy(&bytes).unwrap(), &format, DType::F32),
        InvalidArgument,
        &["99 in its record 1"],
    );
}

fn bad_offsets(context: &Context) {
    let bytes = context.zeros(DType::U8, &[2, 30]).unwrap();
    let values = context.zeros(DType::F32, &[2, 14]).unwrap();
    for (offsets, position) in [
        ([1, 12, 30], "[0]"),
        ([0, 7, 30], "[1]"),
        ([0, i64::MAX, 30], "[1]"),
        ([0, i64::MIN, 30], "[1]"),
        ([0, 12, 1 << 28], "[2]"),
    ] {
        let offsets = integers(context, DType::I64, &offsets);
        assert_error(dequantize_mixed(context, &bytes, &offsets, DType::F32), OutOfBounds, &["D_offsets", position]);
        assert_error(quantize_mixed(context, &values, &offsets), OutOfBounds, &["D_offsets", position]);
    }
    let offsets = integers(context, DType::I32, &[0; 6]);
    assert_error(dequantize_mixed(context, &bytes, &offsets, DType::F32), InvalidArgument, &["5 records"]);
}

fn random_rounding(context: &Context) {
    let row = [5.0, 1.2, -0.1, 2.9].repeat(500);
    let codes = Format::mx4(4, 2, ExponentRounding::Floor).unwrap().with_stochastic_codes(3).unwrap();
    let back = round_trip(context, &codes, &row);
    let means: Vec<_> = (0..4).map(|i| back.iter().skip(i).step_by(4).sum::<f64>() / 500.0).collect();
    assert_close("means", &means, &row[..4], 0.03, 0.03);
    let on_cpu = bytes_of(&Context::cpu(), &encode(&Context::cpu(), &codes, &row).unwrap());
    assert!(bytes_of(context, &encode(context, &codes, &row).unwrap()) == on_cpu);

    // 7.5 lies three quarters of the way from 6 to 8: 375 of 500 round up, with a standard deviation of 9.7.
    let exponents = Format::mx4(2, 2, ExponentRounding::Stochastic(1)).unwrap();
    let bytes = bytes_of(context, &encode(context, &exponents, &[7.5; 1000]).unwrap());
    assert!((340..410).contains(&bytes.chunks(2).filter(|record| record[1] == 128).count()));
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("extreme_values_have_their_outcomes", extremes);
    suite.on_devices("subnormal_rows_have_their_exact_bytes", subnormals);
    suite.on_devices("small_ranges_keep_their_precision", small_ranges);
    suite.on_devices("strided_empty_and_ranged_rows_work", shapes);
    suite.on_devices("padded_streams_can_be_joined", joined_streams);
    suite.on_devices("bad_offsets_are_named", bad_offsets);
    suite.on_devices("random_rounding_is_right_on_average", random_rounding);
    suite.once("bad_formats_are_named", || {
        assert_error(Format::nbit(0), InvalidArgument, &["`bit_rate`", "is 0"]);
        assert_error(Format::mx4(3, 2, ExponentRounding::Even), InvalidArgument, &["`mx_group_size`", "is 3"]);
        assert_error(Minifloat::new(7, 0), InvalidArgument, &["`exponent_bias`", "from 23"]);
        let short = View::from(&[0u8; 5]);
        assert_error(
            dequantize(&Context::cpu(), short, &Format::int8(), DType::F32),
            InvalidArgument,
            &["8 bytes", "[5]"],
        );
    });
}
