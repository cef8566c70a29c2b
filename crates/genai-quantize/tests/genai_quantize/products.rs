//! Products against sums in `f64`.

use crate::operands::{Format, Operand};
use crate::reference::{of_bytes, of_floats};
use DType::{BF16, F4E2M1X2, F8E4M3, F8E5M2, F8E8M0, F16, F32, I8};
use fbgemm_core::{Context, DType, ErrorKind};
use fbgemm_genai_quantize::{Groups, Matrix, Product};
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
    /// The rows, features and depth, which grow to what the formats need.
    pub shape: [usize; 3],
    pub cut: Cut,
    /// Of `x` and of `w`.
    pub transposed: [bool; 2],
    pub fast: bool,
    /// Whether the result is added to an F32 tensor.
    pub adds: bool,
}

impl Case {
    pub fn new(pair: (Format, Format), shape: [usize; 3], cut: Cut) -> Self {
        Self { pair, shape, cut, transposed: [false; 2], fast: true, adds: false }
    }

    pub fn check(&self, context: &Context) {
        let [rows, mut features, mut depth] = self.shape;
        match self.pair.1 {
            Format::Int4(_, size) => depth = depth.next_multiple_of(size),
            Format::Shuffled(_, size) => {
                (features, depth) = (features.next_multiple_of(16), depth.next_multiple_of(size))
            }
            Format::Micro(..) => depth = depth.next_multiple_of(2),
            _ => {}
        }
        let sizes = match self.cut {
            Cut::None => vec![rows],
            Cut::Batch(count) => vec![rows; count],
            Cut::Rows(sizes)
            | Cut::RowEnds(sizes)
            | Cut::Padded(sizes)
            | Cut::Columns(sizes)
            | Cut::ColumnEnds(sizes) => sizes.to_vec(),
        };
        let groups = sizes.len();
        let deep = matches!(self.cut, Cut::Columns(_) | Cut::ColumnEnds(_));
        let stacked = matches!(self.cut, Cut::Rows(_) | Cut::RowEnds(_));
        let x_stack = matches!(self.cut, Cut::Batch(_) | Cut::Padded(_));
        let start = |group: usize| sizes[..group].iter().sum::<usize>();
        let columns = |group| if deep { start(group)..start(group + 1) } else { 0..depth };
        let x_pieces: Vec<_> = (0..groups)
            .map(|g| {
                [
                    if stacked {
                        start(g)..start(g + 1)
                    } else if deep {
                        0..rows
                    } else {
                        g * rows..g * rows + sizes[g]
                    },
                    columns(g),
                ]
            })
            .collect();
        let w_pieces: Vec<_> = (0..groups)
            .map(|g| [if deep { 0..features } else { g * features..(g + 1) * features }, columns(g)])
            .collect();
        let mut random = fastrand::Rng::with_seed((rows * features + depth) as u64);
        let x_shape = [groups, rows, depth];
        let w_shape = [groups, features, depth];
        let x = Operand::draw(
            context,
            &mut random,
            self.pair.0,
            &x_shape[usize::from(!x_stack)..],
            &x_pieces,
            self.transposed[0],
        );
        let w = Operand::draw(
            context,
            &mut random,
            self.pair.1,
            &w_shape[usize::from(!x_stack && !stacked)..],
            &w_pieces,
            self.transposed[1],
        );

        let [bias, scale] = [groups * features, groups]
            .map(|len| (0..len).map(|_| f64::from(random.i8(1..9)) / 4.0).collect::<Vec<_>>());
        let biases = of_floats(context, BF16, &bias, &[groups, features]);
        let scales = of_floats(context, F32, &scale, &[groups]);
        let ends = matches!(self.cut, Cut::RowEnds(_) | Cut::ColumnEnds(_));
        let list: Vec<_> = (0..groups).map(|group| if ends { start(group + 1) } else { sizes[group] } as i64).collect();
        let list = integers(context, if ends { DType::I32 } else { DType::I64 }, &list);
        let product =
            Product::new(x.matrix(), w.matrix()).bias(&biases).scale(&scales).factor(0.5).fast_sums(self.fast);
        let product = match self.cut {
            Cut::None | Cut::Batch(_) => product,
            Cut::Rows(_) => product.groups(Groups::Rows(list.view())),
            Cut::RowEnds(_) => product.groups(Groups::RowEnds(list.view())),
            Cut::Padded(_) => product.groups(Groups::Padded(list.view())),
            Cut::Columns(_) => product.groups(Groups::Columns(list.view())),
            Cut::ColumnEnds(_) => product.groups(Groups::ColumnEnds(list.view())),
        };
        let shape = &[groups, rows, features][usize::from(!x_stack && !deep)..];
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

        // Errors are in proportion to the root of the terms' squares: from 16-bit weights, or from short sums of FP8.
        let coarse = matches!(self.pair.1, Format::Int4(..) | Format::Shuffled(..));
        let slack = if coarse || matches!(self.pair.0, Format::Rows(_) | Format::Blocks(_)) { 0.02 } else { 1e-4 };
        let mut expected = vec![(if self.adds { 3.0 } else { 0.0 }, 0.0); result.view().len()];
        for (group, ([lines, columns], [of_w, _])) in x_pieces.iter().zip(&w_pieces).enumerate() {
            for (line, feature) in lines.clone().flat_map(|line| (0..features).map(move |feature| (line, feature))) {
                let a = &x.values[line * depth..][columns.clone()];
                let b = &w.values[(of_w.start + feature) * depth..][columns.clone()];
                let (sum, squares) =
                    a.iter().zip(b).fold((0.0, 0.0), |(sum, squares), (a, b)| (sum + a * b, squares + a * b * a * b));
                let cell = &mut expected[(line + if deep { group * rows } else { 0 }) * features + feature];
                *cell =
                    (cell.0 + sum * scale[group] * 0.5 + bias[group * features + feature], slack * f64::sqrt(squares));
            }
        }
        for (at, (found, (due, room))) in to_f64(context, &result).into_iter().zip(expected).enumerate() {
            assert!(
                (found - due).abs() <= room + unit(dtype) * due.abs(),
                "{self:?}: element {at} is {found}, not {due}"
            );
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

/// Shapes that reach each width of tile, each kind of cluster, and several tiles in a block.
pub fn large_shapes(context: &Context, pair: (Format, Format)) {
    let shapes =
        [[1, 136, 4224], [17, 3000, 272], [50, 131, 2064], [100, 9000, 144], [700, 5000, 128], [2200, 2600, 144]];
    for (i, shape) in shapes.into_iter().enumerate() {
        Case { fast: i % 3 != 1, transposed: [false, i % 2 == 1], ..Case::new(pair, shape, Cut::None) }.check(context);
    }
    Case::new(pair, [1500, 392, 400], Cut::Rows(&[0, 300, 1, 1000, 0, 190])).check(context);
    Case::new(pair, [40, 264, 400], Cut::RowEnds(&[2, 0, 35, 0, 1])).check(context);
    Case { fast: false, ..Case::new(pair, [150, 136, 256], Cut::Batch(3)) }.check(context);
    if !matches!(pair.0, Format::Micro(..)) {
        Case::new(pair, [150, 136, 256], Cut::Padded(&[150, 0, 70])).check(context);
    }
    if let (Format::Plain(_), Format::Plain(_)) = pair {
        for adds in [false, true] {
            Case { transposed: [true; 2], adds, ..Case::new(pair, [392, 264, 700], Cut::Columns(&[70, 0, 500, 128])) }
                .check(context);
        }
    }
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
    assert_error(grouped(Matrix::new(narrow), plain_w, &[1, 1]), invalid, &["`x`", "16 elements deep"]);
    assert_error(grouped(plain_x.with_block_scales(&five, [1, 0]), plain_w, &[1, 1]), invalid, &["block size"]);
    assert_error(
        grouped(plain_x.with_block_scales(&five, [1, 8]), plain_w, &[1, 1]),
        invalid,
        &["`x_scale`", "[6, 2]"],
    );
    assert_error(grouped(Matrix::new(&five), plain_w, &[1, 1]), invalid, &["`x`", "f32"]);
    let packed = w.view().reinterpret(I8).unwrap();
    assert_error(grouped(plain_x, Matrix::int4(packed, &five, None), &[1, 1]), invalid, &["`w_scale`", "8 wide"]);
    // There are scales for one group of rows, and not for two.
    let tile = of_bytes(context, F8E8M0, &[127; 512], &[512]);
    assert_error(grouped(plain_x.with_micro_scales(&tile), plain_w, &[1, 1]), invalid, &["`x_scale`", "512"]);
    grouped(plain_x.with_micro_scales(&tile), plain_w, &[0, 6]).unwrap();
}
