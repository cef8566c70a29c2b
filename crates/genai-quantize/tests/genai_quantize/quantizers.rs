//! Quantizers against their formulas in `f64`.

use crate::reference::{bytes, int4, nearest, of_bytes, of_floats, tiled, unpack, value};
use DType::{BF16, F4E2M1X2, F8E4M3, F8E5M2, F8E8M0, F16, F32, I8};
use fbgemm_core::{Context, DType, ErrorKind, Tensor};
use fbgemm_genai_quantize::{Granularity, Product, Quantizer, dequantize, pack_int4, shuffle_int4};
use fbgemm_testkit::{assert_close, assert_error, integers, rounded, to_f64};

/// Rows of many sizes, one of which is zero.
fn draw(context: &Context, dtype: DType, [rows, width]: [usize; 2]) -> (Tensor, Vec<f64>) {
    let mut random = fastrand::Rng::with_seed((rows + width) as u64);
    let size = |row: usize| if row == 2 { 0.0 } else { 4f64.powi(row as i32 % 7 - 4) };
    let values: Vec<_> = (0..rows * width).map(|at| rounded(dtype, (random.f64() - 0.4) * size(at / width))).collect();
    (of_floats(context, dtype, &values, &[rows, width]), values)
}

/// Which block an element is in, in row-major order.
fn block_of(at: usize, width: usize, block: [usize; 2]) -> usize {
    at / width / block[0] * width.div_ceil(block[1]) + at % width / block[1]
}

/// The lowest and highest value of each block.
fn ranges(values: &[f64], width: usize, block: [usize; 2]) -> Vec<(f64, f64)> {
    let mut ranges = vec![(f64::MAX, f64::MIN); block_of(values.len() - 1, width, block) + 1];
    for (at, &value) in values.iter().enumerate() {
        let range = &mut ranges[block_of(at, width, block)];
        *range = (range.0.min(value), range.1.max(value));
    }
    ranges
}

/// The code must be as near to `wanted` as any, give or take the rounding of a quotient in `f32`.
#[track_caller]
fn assert_nearest(dtype: DType, code: u8, wanted: f64) {
    let others = [code.wrapping_sub(1), code.wrapping_add(1)]
        .map(|other| value(dtype, if dtype == F4E2M1X2 { other % 16 } else { other }));
    let miss = (value(dtype, code) - wanted).abs();
    let is_best = others.iter().all(|other| other.is_nan() || miss <= (other - wanted).abs() + 1e-6 * wanted.abs());
    assert!(is_best && value(dtype, code) * wanted >= 0.0, "{dtype} code {code} is not the nearest to {wanted}");
}

pub fn scaled_by_the_largest(context: &Context) {
    let shapes = [[9, 1], [5, 43], [70, 128], [3, 1104], [2, 8200 + 8192]];
    let granularities = [
        Granularity::Row,
        Granularity::Tensor,
        Granularity::Column,
        Granularity::Blocks([4, 24]),
        Granularity::Blocks([1, 5]),
    ];
    for (i, ([rows, width], granularity)) in
        shapes.into_iter().flat_map(|shape| granularities.map(|g| (shape, g))).enumerate()
    {
        let input = [BF16, F32, BF16, F16][i % 4];
        let (dtype, top) = [(F8E4M3, 448.0), (F8E5M2, 57344.0), (I8, 127.0)][i % 3];
        let (tensor, values) = draw(context, input, [rows, width]);
        let limit = if i % 2 == 1 { 0.75 } else { f64::MAX };
        let bound = of_floats(context, F32, &[limit], &[]);
        let transposed = context.copy(tensor.view().transpose().unwrap()).unwrap();
        let quantizer = if dtype == I8 { Quantizer::int8(granularity) } else { Quantizer::fp8(dtype, granularity) };
        let quantizer = if i % 2 == 1 { quantizer.upper_bound(&bound) } else { quantizer };
        let found = quantizer
            .run(context, if i % 7 == 3 { transposed.view().transpose().unwrap() } else { tensor.view() })
            .unwrap();
        let (block, shape) = match granularity {
            Granularity::Row => ([1, width], vec![rows]),
            Granularity::Column => ([rows, 1], vec![width]),
            Granularity::Blocks(size) => (size, vec![rows.div_ceil(size[0]), width.div_ceil(size[1])]),
            _ => ([rows, width], vec![]),
        };
        let floor = if dtype == I8 { 1e-30 } else { 1.0 / 512.0 };
        let due: Vec<_> =
            ranges(&values, width, block).iter().map(|(low, high)| high.max(-low).clamp(floor, limit) / top).collect();
        let scales = found.scales.as_ref().unwrap();
        let codes = bytes(context, &found.codes);
        assert_eq!((found.codes.dtype(), found.codes.shape(), scales.shape()), (dtype, tensor.shape(), &shape[..]));
        assert_close(format!("{granularity:?}"), &to_f64(context, scales), &due, 2e-7, 0.0);
        let scale = |at| due[block_of(at, width, block)];
        codes.iter().enumerate().for_each(|(at, &code)| {
            assert_nearest(dtype, code, (values[at] / scale(at)).clamp(-top - f64::from(dtype == I8), top))
        });
        let back: Vec<_> = codes.iter().enumerate().map(|(at, &code)| value(dtype, code) * scale(at)).collect();
        assert_close(
            "back",
            &to_f64(context, &dequantize(context, &found.codes, scales, block, F32).unwrap()),
            &back,
            4e-7,
            0.0,
        );
    }
}

pub fn four_bit_integers(context: &Context) {
    for ([rows, width], group, with_zeros) in
        [([5, 256], 128, true), ([7, 18], 6, true), ([4, 4096], 2048, true), ([9, 96], 32, false)]
    {
        let (tensor, values) = draw(context, BF16, [rows, width]);
        let quantizer = if with_zeros { Quantizer::int4_with_zeros(group) } else { Quantizer::int4(group) };
        let found = quantizer.run(context, &tensor).unwrap();
        let by_rows = |numbers: &Tensor| to_f64(context, numbers.view().transpose().unwrap());
        let rule = |&(low, high): &(f64, f64)| match (high - low).max(1e-6) / 15.0 {
            scale if with_zeros => (scale, low + 8.0 * scale),
            _ => (high.max(-low).max(1e-6) / 8.0, 0.0),
        };
        let (scales, zeros): (Vec<_>, Vec<_>) = ranges(&values, width, [1, group]).iter().map(rule).unzip();
        assert_close("scales", &by_rows(found.scales.as_ref().unwrap()), &scales, 3e-7, 0.0);
        assert_close("zeros", &found.zeros.as_ref().map_or(vec![0.0; zeros.len()], by_rows), &zeros, 0.0, 1e-5);
        for (at, code) in unpack(&bytes(context, &found.codes)).into_iter().enumerate() {
            let wanted = ((values[at] - zeros[at / group]) / scales[at / group]).clamp(-8.0, 7.0);
            assert!((int4(code) - wanted).abs() < 0.50001, "element {at} is {code}, not {wanted}");
        }
        let loose = quantizer.unpacked().run(context, &tensor).unwrap().codes;
        assert_eq!(bytes(context, &pack_int4(context, &loose).unwrap()), bytes(context, &found.codes));
    }
    let (tensor, _) = draw(context, F32, [2, 12]);
    assert_error(
        Quantizer::int4(8).run(context, &tensor),
        ErrorKind::InvalidArgument,
        &["quantize", "`input`", "[2, 12]"],
    );
    assert_error(Quantizer::int4(0).run(context, &tensor), ErrorKind::InvalidArgument, &["block size"]);
    assert_error(
        Quantizer::fp8(I8, Granularity::Row).run(context, &tensor),
        ErrorKind::InvalidArgument,
        &["`dtype`", "i8"],
    );
}

pub fn micro_scales(context: &Context) {
    let [rows, width] = [131, 176];
    let global = of_floats(context, F32, &[20.0], &[1]);
    let (tensor, values) = draw(context, F16, [rows, width]);
    let formats = [
        (Quantizer::nvfp4(&global), F4E2M1X2, 6.0),
        (Quantizer::mx(F4E2M1X2), F4E2M1X2, 4.0),
        (Quantizer::mx(F8E4M3), F8E4M3, 448.0),
    ];
    for (quantizer, dtype, top) in formats {
        let found = quantizer.run(context, &tensor).unwrap();
        let (kind, stored) = found.scales.as_ref().map(|scales| (scales.dtype(), bytes(context, scales))).unwrap();
        let (size, global) = if kind == F8E8M0 { (32, 1.0) } else { (16, 20.0) };
        let code = |&(low, high): &(f64, f64)| match high.max(-low) / top {
            most if kind == F8E8M0 => (most.log2().ceil() + 127.0).max(0.0) as u8,
            most => nearest(F8E4M3, f64::from(20.0 * most as f32)),
        };
        let due: Vec<_> = ranges(&values, width, [1, size]).iter().map(code).collect();
        let in_tiles: Vec<_> =
            tiled(rows, width.div_ceil(size)).into_iter().map(|at| at.map_or(0, |at| due[at])).collect();
        assert_eq!(stored, in_tiles);
        let codes = bytes(context, &found.codes);
        for (at, code) in if dtype == F4E2M1X2 { unpack(&codes) } else { codes }.into_iter().enumerate() {
            let scale = value(kind, due[block_of(at, width, [1, size])]) / global;
            assert_nearest(dtype, code, if scale == 0.0 { 0.0 } else { values[at] / scale });
        }
    }
}

pub fn stochastic_rounding_is_unbiased(context: &Context) {
    let wanted = [1.03125, -100.0, 0.0005, 2.0];
    let one = of_floats(context, F32, &[1.0], &[]);
    let tensor = of_floats(context, F32, &wanted.repeat(4096), &[4096, 4]);
    let run = |seed| {
        let seed = integers(context, DType::I64, &[seed]);
        bytes(context, &Quantizer::fixed(F8E4M3, &one).stochastic(&seed).run(context, &tensor).unwrap().codes)
    };
    let codes = run(1);
    assert!(codes == run(1) && codes != run(2));
    for (column, step) in [0.125, 8.0, 1.0 / 512.0, 1e-9].into_iter().enumerate() {
        let errors: Vec<_> =
            codes[column..].iter().step_by(4).map(|&code| value(F8E4M3, code) - wanted[column]).collect();
        assert!(errors.iter().all(|error| error.abs() < step));
        assert!((errors.iter().sum::<f64>() / 4096.0).abs() < 0.03 * step, "column {column} is biased");
    }
}

pub fn unusual_values(context: &Context) {
    let rowwise = Quantizer::fp8(F8E4M3, Granularity::Row);
    let bound = of_floats(context, F32, &[448.0], &[1]);
    let tensor = of_floats(context, F32, &[f64::NAN, 448.0, -1.0, f64::NEG_INFINITY, 3e38, 1e-40], &[2, 3]);
    let found = rowwise.upper_bound(&bound).run(context, &tensor).unwrap();
    assert_eq!(to_f64(context, &found.scales.unwrap()), [1.0, 1.0]);
    assert_eq!(bytes(context, &found.codes), [127, 126, 0xB8, 254, 126, 0]);
    for (shape, granularity) in
        [([0, 8], Granularity::Tensor), ([3, 0], Granularity::Row), ([0, 3], Granularity::Column)]
    {
        let found = Quantizer::fp8(F8E4M3, granularity).run(context, &context.zeros(BF16, &shape).unwrap()).unwrap();
        assert_eq!(found.codes.shape(), shape);
        assert!(to_f64(context, &found.scales.unwrap()).iter().all(|scale| *scale == 0.0));
    }
}

/// Checkpoints hold shuffled weights, so the order can never change.
pub fn shuffled_order_is_fixed(context: &Context) {
    let position = |dtype, row: usize, column: usize| {
        let mut codes = vec![0; 32 * 32];
        codes[row * 32 + column / 2] = 3 << (column % 2 * 4);
        let scales = context.zeros(dtype, &[1, 32]).unwrap();
        let codes = shuffle_int4(context, &of_bytes(context, I8, &codes, &[32, 32]), &scales).unwrap().codes;
        unpack(&bytes(context, &codes)).into_iter().enumerate().find(|(_, code)| *code != 0).unwrap()
    };
    let places = [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (0, 32), (1, 0), (8, 0), (16, 0)];
    assert_eq!(
        places.map(|(row, column)| position(BF16, row, column)),
        [4, 8, 16, 2, 512, 1024, 32, 1, 256].map(|at| (at, 3))
    );
    assert_eq!(
        places.map(|(row, column)| position(F8E4M3, row, column)),
        [1, 2, 16, 32, 8, 1024, 64, 4, 512].map(|at| (at, 5))
    );
    let ragged = of_bytes(context, I8, &[0; 64], &[8, 8]);
    assert_error(
        shuffle_int4(context, &ragged, &context.zeros(BF16, &[1, 8]).unwrap()),
        ErrorKind::InvalidArgument,
        &["16 rows"],
    );
}

pub fn quantized_product_is_close(context: &Context) {
    let (x, a) = draw(context, BF16, [5, 320]);
    let (w, b) = draw(context, BF16, [70, 320]);
    let [x, w] = [x, w].map(|tensor| Quantizer::fp8(F8E4M3, Granularity::Row).run(context, &tensor).unwrap());
    let found = to_f64(context, &Product::new(x.matrix(), w.matrix()).run(context).unwrap());
    let norm = |row: &[f64]| row.iter().map(|value| value * value).sum::<f64>().sqrt();
    for (found, (a, b)) in found.into_iter().zip(a.chunks(320).flat_map(|a| b.chunks(320).map(move |b| (a, b)))) {
        let due: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
        assert!((found - due).abs() <= 0.01 * norm(a) * norm(b), "{found} is not {due}");
    }
}
