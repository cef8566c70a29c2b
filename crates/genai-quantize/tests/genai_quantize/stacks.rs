//! NVFP4 for groups of rows, against the quantizer of a single matrix.

use crate::reference::{bytes, of_floats};
use fbgemm_core::DType::{BF16, F32, I32, I64};
use fbgemm_core::{Context, ErrorKind, Result, Tensor, View};
use fbgemm_genai_quantize::internal::{RowPlaces, Source, Step, global_scales, locate_rows, swizzle_scales};
use fbgemm_genai_quantize::{Granularity, Quantizer};
use fbgemm_testkit::{assert_error, integers, rounded, to_f64};

const WIDTH: usize = 80;
/// The scales of a row, with their padding.
const PADDED: usize = 8;

fn views(places: &RowPlaces<Tensor>) -> RowPlaces<View<'_>> {
    RowPlaces { starts: places.starts.view(), groups: places.groups.view(), within: places.within.view() }
}

fn draw(seed: u64, rows: usize) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..rows * WIDTH).map(|at| rounded(BF16, (random.f64() - 0.5) * (1 + at / WIDTH) as f64)).collect()
}

pub fn each_group_is_a_matrix(context: &Context) {
    let sizes = [3, 0, 129, 128, 1];
    let rows = 263;
    let values = draw(1, rows);
    let tensor = of_floats(context, BF16, &values, &[rows, WIDTH]);
    for dtype in [I32, I64] {
        let size_list = integers(context, dtype, &sizes.map(|size| size as i64));
        let places = locate_rows(context, size_list.view(), rows).unwrap();
        let globals = global_scales(context, tensor.view(), size_list.view()).unwrap();
        let quantizer = Quantizer::nvfp4_stacked(Some(globals.view()), 16, views(&places));
        let found = quantizer.run(context, &tensor).unwrap();

        let mut codes = Vec::new();
        let mut scales = Vec::new();
        let mut first = 0;
        for (size, global) in sizes.into_iter().zip(to_f64(context, &globals)) {
            let amax = values[first * WIDTH..][..size * WIDTH].iter().fold(0.0, |amax, value| value.abs().max(amax));
            assert_eq!(global as f32, (2688.0 / amax as f32).min(f32::MAX));
            let global = of_floats(context, F32, &[global], &[]);
            let alone = Quantizer::nvfp4(&global).run(context, tensor.view().narrow(0, first, size).unwrap()).unwrap();
            codes.extend(bytes(context, &alone.codes));
            scales.extend(bytes(context, &alone.scales.unwrap()));
            first += size;
        }
        scales.resize((384 + 5 * 128) * PADDED, 0);
        let found_codes = bytes(context, &found.codes);
        assert_eq!(found_codes[..codes.len()], codes);
        assert!(found_codes[codes.len()..].iter().all(|pair| pair & 0x77 == 0), "the rows that are left are not zero");
        assert_eq!(bytes(context, &found.scales.unwrap()), scales);

        let plain = quantizer.transposed(false).run(context, &tensor).unwrap().scales.unwrap();
        let plain = plain.view().reinterpret(fbgemm_core::DType::U8).unwrap();
        assert_eq!(bytes(context, &swizzle_scales(context, plain, size_list.view()).unwrap()), scales);
    }
}

pub fn bad_lists(context: &Context) {
    fn refuses<T>(context: &Context, result: Result<T>, words: &str) {
        assert_error(result.and_then(|_| context.check()), ErrorKind::OutOfBounds, &[words]);
    }
    let tensor = of_floats(context, BF16, &draw(2, 2), &[2, WIDTH]);
    let list = |values: &[i64]| integers(context, I64, values);
    refuses(context, locate_rows(context, list(&[2, 1]).view(), 2), "`m_sizes[1]` must be at most 0");
    refuses(context, global_scales(context, tensor.view(), list(&[-1]).view()), "`m_sizes[0]` must be at least 0");
    for (starts, groups, within, words) in [
        ([0, 128], [0, 2], [0, 1], "`belong_indices[1]` must be"),
        ([256, 128], [0, 0], [0, 0], "`starting_row_after_padding[0]` must be at most 255"),
        ([128, 128], [0, 0], [0, 128], "`row_within_tensor[1]` must be at most 127"),
    ] {
        let places = RowPlaces { starts: list(&starts), groups: list(&groups), within: list(&within) };
        refuses(context, Quantizer::nvfp4_stacked(None, 16, views(&places)).run(context, &tensor), words);
    }
}

/// The largest magnitude of each block shows what the quantizer has read.
pub fn blocks_are_normalized(context: &Context) {
    let values = draw(3, 9);
    let weights = draw(4, 9);
    let [value_tensor, weight_tensor] = [&values, &weights].map(|list| of_floats(context, BF16, list, &[9, WIDTH]));
    let source =
        Source { step: Step::Normalize { weight: weight_tensor.view(), epsilon: 0.5 }, ..Source::new(&value_tensor) };
    for columns in [8, 32, 72] {
        let found = Quantizer::largest(Granularity::Blocks([1, columns])).measure(context, &source).unwrap();
        let rows = values.chunks(WIDTH).zip(weights.chunks(WIDTH));
        let blocks = rows.flat_map(|(values, weights)| values.chunks(columns).zip(weights.chunks(columns)));
        for ((values, weights), found) in blocks.zip(to_f64(context, &found)) {
            let root = (values.iter().map(|value| value * value).sum::<f64>() / columns as f64 + 0.5).sqrt();
            let amax = values.iter().zip(weights).map(|(value, weight)| (value * weight).abs()).fold(0.0, f64::max);
            assert!((found - amax / root).abs() <= 1e-5 * found, "{found} is not {}", amax / root);
        }
    }
}
