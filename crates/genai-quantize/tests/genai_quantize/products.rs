//! GEMMs against sums in `f64`.

use crate::operands::{Format, Operand};
use crate::reference::{of_bytes, of_floats};
use DType::{BF16, F4E2M1X2, F8E4M3, F8E5M2, F8E8M0, F16, F32, I8};
use fbgemm_core::{Context, DType, Device, ErrorKind};
use fbgemm_genai_quantize::{Groups, Matrix, Product};
use fbgemm_gpu::Stream;
use fbgemm_testkit::{assert_error, integers, to_f64, unit};

pub const PAIRS: [(Format, Format); 15] = [
    (Format::Rows(F8E4M3), Format::Rows(F8E4M3)),
    (Format::Plain(BF16), Format::Int4(BF16, 64)),
    (Format::Plain(BF16), Format::Plain(BF16)),
    (Format::Plain(F16), Format::Plain(F16)),
    (Format::Rows(F8E5M2), Format::Plain(F8E4M3)),
    (Format::Plain(I8), Format::Rows(I8)),
    (Format::Blocks([1, 128]), Format::Blocks([128, 128])),
    (Format::Blocks([5, 24]), Format::Blocks([7, 100])),
    (Format::Plain(BF16), Format::Rows(F8E4M3)),
    (Format::Rows(F8E4M3), Format::Int4(F32, 128)),
    (Format::Plain(BF16), Format::Shuffled(BF16, 128)),
    (Format::Rows(F8E4M3), Format::Shuffled(F8E4M3, 128)),
    (Format::Micro(F4E2M1X2, F8E4M3), Format::Micro(F4E2M1X2, F8E4M3)),
    (Format::Micro(F4E2M1X2, F8E8M0), Format::Micro(F4E2M1X2, F8E8M0)),
    (Format::Micro(F8E4M3, F8E8M0), Format::Micro(F8E4M3, F8E8M0)),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    None,
    Batch(usize),
    Rows(&'static [usize]),
    RowEnds(&'static [usize]),
    Padded(&'static [usize]),
    Columns(&'static [usize]),
    ColumnEnds(&'static [usize]),
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub pair: (Format, Format),
    /// M, N and K, which grow to what the formats need.
    pub shape: [usize; 3],
    pub cut: Cut,
    /// Of `x` and of `w`.
    pub transposed: [bool; 2],
    pub fast: bool,
    /// Whether the result is added to an F32 tensor.
    pub adds: bool,
    /// Whether there is no bias, and no scale of the whole result.
    pub bare: bool,
    /// The most SMs to use.
    pub sms: usize,
}

impl Case {
    pub fn new(pair: (Format, Format), shape: [usize; 3], cut: Cut) -> Self {
        Self { pair, shape, cut, transposed: [false; 2], fast: true, adds: false, bare: false, sms: usize::MAX }
    }

    /// The error that is allowed before the result is rounded, as a share of the root of the terms' squares.
    fn tolerance(&self, context: &Context) -> f64 {
        let is_gpu = context.device() != Device::Cpu;
        let is_hopper = is_gpu && Stream::run(context, |stream| Ok(stream.info().target.is_hopper())).unwrap();
        let has_zero_points = matches!(self.pair.1, Format::Int4(..) | Format::Shuffled(BF16, _));
        let has_fp8_wgmma = matches!(self.pair.0, Format::Rows(F8E4M3 | F8E5M2) | Format::Blocks([_, 128 | 384]));
        if is_gpu && has_zero_points {
            // GPUs round each weight to BF16, by up to 2^-8 of it: five such units are over eight standard deviations.
            5.0 / 256.0
        } else if is_hopper && has_fp8_wgmma {
            // Its FP8 accumulators are cut to 14 bits after each 32 of K, which the longest case does 136 times.
            160.0 / 8192.0
        } else {
            // Exact products are added in F32, with 24 bits.
            1e-4
        }
    }

    pub fn check(&self, context: &Context) {
        let [m, mut n, mut k] = self.shape;
        match self.pair.1 {
            Format::Int4(_, size) => k = k.next_multiple_of(size),
            Format::Shuffled(_, size) => {
                n = n.next_multiple_of(16);
                k = k.next_multiple_of(size);
            }
            Format::Micro(..) => k = k.next_multiple_of(2),
            _ => {}
        }
        let sizes = match self.cut {
            Cut::None => vec![m],
            Cut::Batch(count) => vec![m; count],
            Cut::Rows(sizes)
            | Cut::RowEnds(sizes)
            | Cut::Padded(sizes)
            | Cut::Columns(sizes)
            | Cut::ColumnEnds(sizes) => sizes.to_vec(),
        };
        let groups = sizes.len();
        let along_k = matches!(self.cut, Cut::Columns(_) | Cut::ColumnEnds(_));
        let along_m = matches!(self.cut, Cut::Rows(_) | Cut::RowEnds(_));
        let x_is_batched = matches!(self.cut, Cut::Batch(_) | Cut::Padded(_));
        let start = |group: usize| sizes[..group].iter().sum::<usize>();
        let columns = |group| if along_k { start(group)..start(group + 1) } else { 0..k };
        let x_pieces: Vec<_> = (0..groups)
            .map(|g| {
                [
                    if along_m {
                        start(g)..start(g + 1)
                    } else if along_k {
                        0..m
                    } else {
                        g * m..g * m + sizes[g]
                    },
                    columns(g),
                ]
            })
            .collect();
        let w_pieces: Vec<_> =
            (0..groups).map(|g| [if along_k { 0..n } else { g * n..(g + 1) * n }, columns(g)]).collect();
        let mut random = fastrand::Rng::with_seed((m * n + k) as u64);
        let x_shape = [groups, m, k];
        let w_shape = [groups, n, k];
        let x = Operand::draw(
            context,
            &mut random,
            self.pair.0,
            &x_shape[usize::from(!x_is_batched)..],
            &x_pieces,
            self.transposed[0],
        );
        let w = Operand::draw(
            context,
            &mut random,
            self.pair.1,
            &w_shape[usize::from(!x_is_batched && !along_m)..],
            &w_pieces,
            self.transposed[1],
        );

        let [bias, scale] =
            [groups * n, groups].map(|len| (0..len).map(|_| f64::from(random.i8(1..9)) / 4.0).collect::<Vec<_>>());
        let biases = of_floats(context, BF16, &bias, &[groups, n]);
        let scales = of_floats(context, F32, &scale, &[groups]);
        let ends = matches!(self.cut, Cut::RowEnds(_) | Cut::ColumnEnds(_));
        let list: Vec<_> = (0..groups).map(|group| if ends { start(group + 1) } else { sizes[group] } as i64).collect();
        let list = integers(context, if ends { DType::I32 } else { DType::I64 }, &list);
        let product = Product::new(x.matrix(), w.matrix()).fast_sums(self.fast).processors(self.sms);
        let product = if self.bare { product } else { product.bias(&biases).scale(&scales).factor(0.5) };
        let product = match self.cut {
            Cut::None | Cut::Batch(_) => product,
            Cut::Rows(_) => product.groups(Groups::Rows(list.view())),
            Cut::RowEnds(_) => product.groups(Groups::RowEnds(list.view())),
            Cut::Padded(_) => product.groups(Groups::Padded(list.view())),
            Cut::Columns(_) => product.groups(Groups::Columns(list.view())),
            Cut::ColumnEnds(_) => product.groups(Groups::ColumnEnds(list.view())),
        };
        let shape = &[groups, m, n][usize::from(!x_is_batched && !along_k)..];
        let dtype = if self.adds {
            F32
        } else if self.pair.0 == Format::Plain(F16) {
            F16
        } else {
            BF16
        };
        let mut result =
            of_floats(context, dtype, &vec![if self.adds { 3.0 } else { f64::NAN }; shape.iter().product()], shape);
        if self.adds { product.add_to(context, &mut result) } else { product.run_into(context, &mut result) }.unwrap();

        let tolerance = self.tolerance(context);
        let mut expected = vec![if self.adds { 3.0 } else { 0.0 }; result.view().len()];
        let mut allowed = vec![0.0; expected.len()];
        for (group, ([x_rows, columns], [w_rows, _])) in x_pieces.iter().zip(&w_pieces).enumerate() {
            for (row, column) in x_rows.clone().flat_map(|row| (0..n).map(move |column| (row, column))) {
                let a = &x.values[row * k..][columns.clone()];
                let b = &w.values[(w_rows.start + column) * k..][columns.clone()];
                let mut sum = 0.0;
                let mut squares = 0.0;
                for term in a.iter().zip(b).map(|(a, b)| a * b) {
                    sum += term;
                    squares += term * term;
                }
                let at = (row + if along_k { group * m } else { 0 }) * n + column;
                expected[at] += if self.bare { sum } else { sum * scale[group] * 0.5 + bias[group * n + column] };
                allowed[at] = tolerance * f64::sqrt(squares);
            }
        }
        for (at, found) in to_f64(context, &result).into_iter().enumerate() {
            let due = expected[at];
            let is_close = (found - due).abs() <= allowed[at] + unit(dtype) * due.abs();
            assert!(is_close, "{self:?}: element {at} is {found}, not {due}");
        }
    }
}

pub fn every_format(context: &Context) {
    for (i, pair) in PAIRS.into_iter().enumerate() {
        Case::new(pair, [3, 70, 150], Cut::None).check(context);
        Case { transposed: [i % 2 == 0, true], fast: false, ..Case::new(pair, [9, 16, 64], Cut::Batch(2)) }
            .check(context);
        Case::new(pair, [73, 8, 32], Cut::Rows(&[0, 66, 0, 5])).check(context);
    }
}

pub fn every_grouping(context: &Context) {
    for pair in [PAIRS[0], PAIRS[2], PAIRS[12], PAIRS[14]] {
        for cut in
            [Cut::RowEnds(&[4, 0, 6]), Cut::Padded(&[10, 0, 3]), Cut::Columns(&[32, 0, 96]), Cut::ColumnEnds(&[0, 160])]
        {
            // The scales of a padded matrix are not those of its rows alone.
            if !matches!((pair.0, cut), (Format::Micro(..), Cut::Padded(_))) {
                Case::new(pair, [10, 9, 160], cut).check(context);
            }
        }
    }
    for cut in [Cut::Columns(&[3, 0, 70]), Cut::Rows(&[1, 2])] {
        Case { transposed: [true; 2], adds: true, ..Case::new(PAIRS[2], [24, 13, 75], cut) }.check(context);
    }
    for shape in [[0, 5, 16], [5, 0, 16], [5, 8, 0]] {
        [Cut::None, Cut::Batch(0), Cut::Rows(&[0]), Cut::Rows(&[])]
            .into_iter()
            .for_each(|cut| Case::new(PAIRS[0], shape, cut).check(context));
    }
}

/// Pairs that differ from those of `PAIRS` only in which of Hopper's main loops they take.
pub const HOPPER_PAIRS: [(Format, Format); 5] = [
    (Format::Blocks([128, 128]), Format::Blocks([256, 256])),
    (Format::Blocks([3, 384]), Format::Blocks([64, 128])),
    (Format::Plain(BF16), Format::Int4(F16, 384)),
    (Format::Plain(BF16), Format::Shuffled(BF16, 64)),
    (Format::Rows(F8E4M3), Format::Int4(BF16, 256)),
];

/// Shapes that reach each height of tile, each kind of cluster, and several tiles in a block.
pub fn large_shapes(context: &Context, pair: (Format, Format)) {
    let mut cases = Vec::new();
    let shapes =
        [[1, 136, 4224], [17, 3000, 272], [50, 131, 2064], [100, 9000, 144], [700, 5000, 128], [2200, 2600, 144]];
    for (i, shape) in shapes.into_iter().enumerate() {
        cases.push(Case { fast: i % 3 != 1, transposed: [false, i % 2 == 1], ..Case::new(pair, shape, Cut::None) });
    }
    // Two blocks split K, with one box of rows and with two. Then blocks take several short tiles each.
    for shape in [[16, 136, 2304], [60, 248, 2304], [120, 248, 4352], [70, 136, 4352], [13, 2600, 384]] {
        cases.push(Case { fast: shape[0] != 120, sms: 4, ..Case::new(pair, shape, Cut::None) });
    }
    // Blocks take several tall tiles each, of more steps than they have stages.
    cases.push(Case { bare: true, fast: false, sms: 4, ..Case::new(pair, [500, 776, 1408], Cut::None) });
    cases.push(Case::new(pair, [1500, 392, 400], Cut::Rows(&[0, 300, 1, 1000, 0, 190])));
    cases.push(Case::new(pair, [40, 264, 400], Cut::RowEnds(&[2, 0, 35, 0, 1])));
    cases.push(Case { fast: false, ..Case::new(pair, [150, 136, 256], Cut::Batch(3)) });
    if !matches!(pair.0, Format::Micro(..)) {
        cases.push(Case::new(pair, [150, 136, 256], Cut::Padded(&[150, 0, 70])));
    }
    if let (Format::Plain(_), Format::Plain(_)) = pair {
        for adds in [false, true] {
            cases.push(Case {
                transposed: [true; 2],
                adds,
                ..Case::new(pair, [392, 264, 700], Cut::Columns(&[70, 0, 500, 128]))
            });
        }
    }
    // Most of the time goes into compiling, which threads do side by side.
    std::thread::scope(|scope| {
        for share in cases.chunks(4) {
            scope.spawn(|| share.iter().for_each(|case| case.check(context)));
        }
    });
}

pub fn bad_arguments(context: &Context) {
    let x = of_bytes(context, F8E4M3, &[0; 96], &[6, 16]);
    let w = of_bytes(context, F8E4M3, &[0; 256], &[2, 8, 16]);
    let plain_x = Matrix::new(&x);
    let plain_w = Matrix::new(&w);
    let invalid = ErrorKind::InvalidArgument;
    let grouped = |x, w, sizes: &[i64]| {
        Product::new(x, w).groups(Groups::Rows(integers(context, DType::I64, sizes).view())).run(context)
    };
    assert_error(
        grouped(plain_x, plain_w, &[4, 3]),
        ErrorKind::OutOfBounds,
        &["product", "`sizes[1]`", "at most 2", "is 3"],
    );
    assert_error(grouped(plain_x, plain_w, &[-1, 3]), ErrorKind::OutOfBounds, &["`sizes[0]`", "at least 0"]);
    assert_error(grouped(plain_x, plain_w, &[1]), invalid, &["`sizes`", "2 elements"]);
    let five = of_floats(context, F32, &[1.0; 5], &[5]);
    let narrow = x.view().narrow(1, 0, 8).unwrap();
    assert_error(grouped(plain_x.with_scale(&five), plain_w, &[1, 1]), invalid, &["`x_scale`", "6 elements"]);
    assert_error(grouped(Matrix::new(narrow), plain_w, &[1, 1]), invalid, &["`x`", "K = 8", "K = 16"]);
    assert_error(grouped(plain_x.with_block_scales(&five, [1, 0]), plain_w, &[1, 1]), invalid, &["block size"]);
    assert_error(
        grouped(plain_x.with_block_scales(&five, [1, 8]), plain_w, &[1, 1]),
        invalid,
        &["`x_scale`", "[6, 2]"],
    );
    assert_error(grouped(Matrix::new(&five), plain_w, &[1, 1]), invalid, &["`x`", "f32"]);
    let packed = w.view().reinterpret(I8).unwrap();
    assert_error(grouped(plain_x, Matrix::int4(packed, &five, None), &[1, 1]), invalid, &["`w_scale`", "[groups, 8]"]);
    // There are scales for one group of rows, and not for two.
    let tile = of_bytes(context, F8E8M0, &[127; 512], &[512]);
    assert_error(grouped(plain_x.with_micro_scales(&tile), plain_w, &[1, 1]), invalid, &["`x_scale`", "512"]);
    grouped(plain_x.with_micro_scales(&tile), plain_w, &[0, 6]).unwrap();
}
