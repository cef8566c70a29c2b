//! The batched GEMMs.

use crate::inputs::{Batch, Data, list, read};
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_jagged::*;
use fbgemm_testkit::{Suite, assert_close, unit};

/// The type, the segments, their greatest length, and two widths.
type Case = (DType, usize, usize, usize, usize);

fn compare(context: &Context, what: &str, case: Case, found: Tensor, expected: &[f64]) {
    let (dtype, _, longest, m, n) = case;
    let longest_k = longest.max(m).max(n) as f64;
    assert_close(
        format_args!("{what} of {case:?}"),
        &read(context, &found),
        expected,
        unit(dtype) / 2.0,
        5e-7 * longest_k,
    );
}

fn transposed<'a>(view: View<'a>) -> View<'a> {
    let &[count, height, width] = view.shape() else { unreachable!() };
    let &[each, pitch, step] = view.strides() else { unreachable!() };
    // SAFETY: these are the same elements.
    unsafe {
        View::from_raw_parts(view.as_ptr(), view.dtype(), view.device(), &[count, width, height], &[each, step, pitch])
    }
    .unwrap()
}

fn matrices(context: &Context, case: Case) {
    let (dtype, segments, longest, m, n) = case;
    let rng = &mut Rng::with_seed(1);
    let batch = Batch::new(rng, segments, longest);
    let limit = longest - longest / 8;
    let offsets = list(context, rng, &batch.offsets);
    let [x, y, w] = [&[batch.rows, m][..], &[batch.rows, n], &[segments, m, n]]
        .map(|shape| Data::real(context, rng, dtype, shape, 1.0));

    let mut xw = vec![0.0; y.values.len()];
    let mut yw = vec![0.0; x.values.len()];
    let mut xy = vec![0.0; w.values.len()];
    for segment in 0..segments {
        for (row, i) in batch.range(segment, limit).flat_map(|row| (0..m).map(move |i| (row, i))) {
            for j in 0..n {
                let in_x = row * m + i;
                let in_y = row * n + j;
                let in_w = (segment * m + i) * n + j;
                xw[in_y] += x.values[in_x] * w.values[in_w];
                yw[in_x] += y.values[in_y] * w.values[in_w];
                xy[in_w] += x.values[in_x] * y.values[in_y];
            }
        }
    }
    let times = |left: &Data, right| product(context, left.view(), offsets.view(), right, limit).unwrap();
    compare(context, "x w", case, times(&x, w.view()), &xw);
    compare(context, "y w'", case, times(&y, transposed(w.view())), &yw);
    compare(
        context,
        "x' y",
        case,
        transposed_product(context, x.view(), y.view(), offsets.view(), limit).unwrap(),
        &xy,
    );
}

fn vectors(context: &Context, case: Case) {
    let (dtype, segments, longest, heads, width) = case;
    let rng = &mut Rng::with_seed(2);
    let batch = Batch::new(rng, segments, longest);
    let limit = longest - longest / 8;
    let offsets = list(context, rng, &batch.offsets);
    let shapes = [[segments * heads, limit], [batch.rows, heads * width], [segments * heads, width]];
    let [v, a, g] = shapes.map(|shape| Data::real(context, rng, dtype, &shape, 1.0));

    let [mut product, mut of_v, mut of_a] = [&g, &v, &a].map(|like| vec![0.0; like.values.len()]);
    for vector in 0..segments * heads {
        for (position, row) in batch.range(vector / heads, limit).enumerate() {
            for column in 0..width {
                let in_v = vector * limit + position;
                let in_g = vector * width + column;
                let in_a = (row * heads + vector % heads) * width + column;
                product[in_g] += v.values[in_v] * a.values[in_a];
                of_v[in_v] += g.values[in_g] * a.values[in_a];
                of_a[in_a] += g.values[in_g] * v.values[in_v];
            }
        }
    }
    let found = vector_product(context, v.view(), a.view(), offsets.view()).unwrap();
    compare(context, "v a", case, found, &product);
    let (found_v, found_a) = vector_product_backward(context, g.view(), v.view(), a.view(), offsets.view()).unwrap();
    compare(context, "gradient of v", case, found_v, &of_v);
    compare(context, "gradient of a", case, found_a, &of_a);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("products_match_reference", |context| {
        // On a GPU the first two take `tiled_bmm.cu`, and the others `small_bmm.cu`.
        let full = [(2, 160, 72, 40), (2, 120, 45, 67)];
        let small = [(2, 80, 72, 8), (3, 9, 5, 67), (9, 40, 1, 1), (0, 3, 2, 2), (2, 0, 2, 2), (2, 3, 0, 2)];
        for (segments, longest, m, n) in full.into_iter().chain(small) {
            matrices(context, (DType::F16, segments, longest, m, n));
        }
        vectors(context, (DType::F16, 3, 80, 2, 8));
        vectors(context, (DType::F32, 3, 40, 3, 5));
        vectors(context, (DType::F16, 1, 1400, 2, 128));
    });
    suite.on_hardware("products_match_reference_on_large_inputs", |context| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for (segments, longest, m, n) in [(6, 200, 128, 64), (2, 700, 37, 9), (2, 12, 600, 70), (300, 5, 8, 12)] {
                matrices(context, (dtype, segments, longest, m, n));
            }
            vectors(context, (dtype, 5, 700, 2, 72));
            vectors(context, (dtype, 50, 20, 3, 7));
            vectors(context, (dtype, 2, 40_000, 2, 9));
        }
    });
    suite.on_devices("rows_beyond_the_limit_are_zero_beside_infinities", |context| {
        for side in [1, 48] {
            let x = Data::of(context, DType::F16, &[side + 2, side], vec![1.0; (side + 2) * side]);
            let y = Data::of(context, DType::F16, &[1, side, side], vec![f64::INFINITY; side * side]);
            let offsets = context.copy(&[0, side as i32 + 2]).unwrap();
            let found = product(context, x.view(), offsets.view(), y.view(), side).unwrap();
            assert_eq!(read(context, &found), [vec![f64::INFINITY; side * side], vec![0.0; 2 * side]].concat());
        }
    });
}
