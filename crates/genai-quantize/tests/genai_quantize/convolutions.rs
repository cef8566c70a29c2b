//! Convolutions against their definition in `f64`.

use crate::reference::{of_bytes, of_floats, value};
use fbgemm_core::DType::{F8E4M3, F32};
use fbgemm_core::{Context, ErrorKind, View};
use fbgemm_genai_quantize::Convolution;
use fbgemm_testkit::{assert_error, to_f64};

#[derive(Clone, Copy, Debug)]
struct Case {
    input: [usize; 5],
    filters: [usize; 5],
    padding: [usize; 3],
    stride: [usize; 3],
    dilation: [usize; 3],
    /// Whether the input's memory has the channels before the width.
    transposed: bool,
    slab_bytes: usize,
}

const PLAIN: Case = Case {
    input: [2, 3, 4, 5, 32],
    filters: [8, 2, 3, 3, 32],
    padding: [0; 3],
    stride: [1; 3],
    dilation: [1; 3],
    transposed: false,
    slab_bytes: 1 << 20,
};

const CASES: [Case; 7] = [
    Case { padding: [1, 0, 2], stride: [2, 1, 3], slab_bytes: 7000, ..PLAIN },
    Case { input: [1, 1, 7, 9, 3], filters: [5, 1, 3, 2, 3], padding: [0, 3, 1], dilation: [1, 2, 4], ..PLAIN },
    Case { input: [1, 2, 3, 3, 208], filters: [3, 2, 2, 3, 208], ..PLAIN },
    Case { filters: [8, 1, 1, 1, 32], ..PLAIN },
    Case { filters: [8, 1, 1, 1, 32], transposed: true, ..PLAIN },
    Case { input: [0, 3, 4, 5, 32], ..PLAIN },
    Case { input: [1, 3, 4, 5, 0], filters: [2, 2, 3, 3, 0], ..PLAIN },
];

/// Every position in a shape, in row-major order.
fn positions<const N: usize>(shape: [usize; N]) -> impl Iterator<Item = [usize; N]> {
    (0..shape.iter().product()).map(move |mut rest: usize| {
        let mut position = [0; N];
        for axis in (0..N).rev() {
            position[axis] = rest % shape[axis];
            rest /= shape[axis];
        }
        position
    })
}

fn element(codes: &[u8], shape: [usize; 5], position: [usize; 5]) -> f64 {
    if position.iter().zip(shape).any(|(&at, extent)| at >= extent) {
        return 0.0;
    }
    value(F8E4M3, codes[position.iter().zip(shape).fold(0, |before, (at, extent)| before * extent + at)])
}

pub fn follow_the_definition(context: &Context) {
    let mut random = fastrand::Rng::with_seed(1);
    for case in CASES {
        // Magnitudes from 1/2 to 15/4, whose sums are exact in any accumulator of 14 bits but for their last few.
        let mut draw = |shape| positions(shape).map(|_| random.u8(0x30..0x48) | random.u8(..) & 128).collect();
        let input: Vec<u8> = draw(case.input);
        let filters: Vec<u8> = draw(case.filters);
        let [count, depth, height, width, channels] = case.filters;
        let scales: Vec<_> = (0..count).map(|filter| 0.25 * (filter + 1) as f64).collect();

        let plain = of_bytes(context, F8E4M3, &input, &case.input);
        let swapped = context.copy(plain.view().transpose().unwrap()).unwrap();
        let filter_tensor = of_bytes(context, F8E4M3, &filters, &case.filters);
        let scale_tensor = of_floats(context, F32, &scales, &[count]);
        let input_view = if case.transposed { swapped.view().transpose().unwrap() } else { plain.view() };
        let convolution = Convolution::new(input_view, &filter_tensor).scale(&scale_tensor).slab_bytes(case.slab_bytes);
        let found = convolution.padding(case.padding).stride(case.stride).dilation(case.dilation).run(context).unwrap();

        let stops = |axis: usize| {
            let reach = (case.filters[axis + 1] - 1) * case.dilation[axis];
            (reach..case.input[axis + 1] + 2 * case.padding[axis]).step_by(case.stride[axis]).len()
        };
        let shape = [case.input[0], stops(0), stops(1), stops(2), count];
        assert_eq!(found.shape(), shape, "{case:?}");
        let at = |axis: usize, stop: usize, tap: usize| {
            (stop * case.stride[axis] + tap * case.dilation[axis]).wrapping_sub(case.padding[axis])
        };
        for ([n, z, y, x, filter], found) in positions(shape).zip(to_f64(context, &found)) {
            let terms = positions([depth, height, width, channels]).map(|[t, r, s, c]| {
                let weight = element(&filters, case.filters, [filter, t, r, s, c]) * scales[filter];
                weight * element(&input, case.input, [n, at(0, z, t), at(1, y, r), at(2, x, s), c])
            });
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term: f64| (sum + term, size + term.abs()));
            let allowed = sum.abs() / 256.0 + size / 8192.0;
            assert!((found - sum).abs() <= allowed, "{found} is not {sum} at {:?} of {case:?}", [n, z, y, x, filter]);
        }
    }
}

pub fn bad_arguments(context: &Context) {
    let tensor = |shape: &[usize]| context.zeros(F8E4M3, shape).unwrap();
    let input = tensor(&[1, 1, 4, 4, 2]);
    let filters = tensor(&[3, 1, 2, 2, 2]);
    let refuses = |convolution: Convolution<'_>, words: &str| {
        assert_error(convolution.run(context), ErrorKind::InvalidArgument, &["f8f8bf16_conv", words]);
    };
    let plain = Convolution::new(&input, &filters);
    refuses(plain.stride([1, 0, 1]), "`stride` must be at least 1");
    refuses(plain.dilation([1, 1, 4]), "has 2 at a dilation of 4 for an extent of 4");
    refuses(plain.padding([0, usize::MAX, 0]), "below 2^30");
    refuses(plain.scale(&context.copy(View::from(&[1.0f32, 2.0])).unwrap()), "`scale`");
    refuses(Convolution::new(&input, &tensor(&[3, 1, 2, 2, 5])), "2 channels, but `filter` has 5");
    refuses(Convolution::new(&input, &tensor(&[3, 2, 2, 2])), "`filter`");
}
