//! The operators that move columns.

use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind, Tensor, View};
use fbgemm_layout::internal::split_columns_at;
use fbgemm_layout::*;
use fbgemm_testkit::{Suite, assert_error, floats, integers, to_f64};

/// Rows of small whole numbers. Some tensors have one more column in front, so that the view has gaps and is misaligned.
struct Matrix {
    rows: Vec<Vec<f64>>,
    tensor: Tensor,
    width: usize,
    margin: usize,
}

impl Matrix {
    fn new(context: &Context, rng: &mut Rng, dtype: DType, rows: usize, width: usize) -> Self {
        let margin = usize::from(rng.u8(..4) == 0);
        Self::with_margin(context, rng, dtype, rows, width, margin)
    }

    fn with_margin(context: &Context, rng: &mut Rng, dtype: DType, rows: usize, width: usize, margin: usize) -> Self {
        let all: Vec<Vec<_>> =
            (0..rows).map(|_| (0..margin + width).map(|_| f64::from(rng.u8(1..8))).collect()).collect();
        let tensor = match dtype {
            DType::F64 => context.copy(&all.concat()).unwrap(),
            _ => floats(context, dtype, &all.concat()),
        };
        Self { rows: all.iter().map(|row| row[margin..].to_vec()).collect(), tensor, width, margin }
    }

    fn view(&self) -> View<'_> {
        let whole = self.tensor.view().reshape(&[self.rows.len(), self.margin + self.width]).unwrap();
        whole.narrow(1, self.margin, self.width).unwrap()
    }
}

fn views(matrices: &[Matrix]) -> Vec<View<'_>> {
    matrices.iter().map(Matrix::view).collect()
}

fn offsets(widths: impl Iterator<Item = usize>) -> Vec<usize> {
    widths.fold(vec![0], |offsets, width| [&offsets[..], &[offsets[offsets.len() - 1] + width]].concat())
}

fn list(context: &Context, rng: &mut Rng, values: &[usize]) -> Tensor {
    integers(
        context,
        if rng.bool() { DType::I32 } else { DType::I64 },
        &values.iter().map(|&v| v as i64).collect::<Vec<_>>(),
    )
}

/// The results must be the sums of these pieces: source, target, first column in each, and width.
fn expect(context: &Context, found: &[Tensor], sources: &[Matrix], pieces: &[[usize; 5]], widths: &[usize]) {
    let rows = sources[0].rows.len();
    let mut expected: Vec<_> = widths.iter().map(|width| vec![0.0; rows * width]).collect();
    for &[source, target, from, to, len] in pieces {
        for (row, column) in (0..rows * len).map(|at| (at / len, at % len)) {
            expected[target][row * widths[target] + to + column] += sources[source].rows[row][from + column];
        }
    }
    assert!(found.iter().map(|matrix| matrix.shape().to_vec()).eq(widths.iter().map(|&width| vec![rows, width])));
    assert!(found.iter().map(|matrix| to_f64(context, matrix)).eq(expected), "{pieces:?}");
}

fn backwards(pieces: &[[usize; 5]]) -> Vec<[usize; 5]> {
    pieces.iter().map(|&[source, target, from, to, len]| [target, source, to, from, len]).collect()
}

/// The type, the rows, the features, and what their widths are multiples of.
type Case = (DType, usize, usize, usize);

fn permutes(context: &Context, (dtype, rows, features, step): Case) {
    let rng = &mut Rng::with_seed(features as u64);
    let widths: Vec<_> = (0..features).map(|_| rng.usize(..5) * step).collect();
    let from = offsets(widths.iter().copied());
    let mut shuffled = (0..features).collect::<Vec<_>>();
    rng.shuffle(&mut shuffled);
    let input = [Matrix::new(context, rng, dtype, rows, from[features])];
    let repeats = (0..features).map(|_| rng.usize(..features)).collect();
    for (order, operator) in [shuffled, repeats].into_iter().zip([permute_features, select_features]) {
        let to = offsets(order.iter().map(|&feature| widths[feature]));
        let pieces: Vec<_> =
            order.iter().zip(&to).map(|(&feature, &to)| [0, 0, from[feature], to, widths[feature]]).collect();
        let lists = [&from, &order, &to].map(|values| list(context, rng, values));
        let permutation = Permutation::new(&lists[0], &lists[1], &lists[2]);
        expect(context, &[operator(context, input[0].view(), &permutation).unwrap()], &input, &pieces, &to[features..]);
        let gradient = [Matrix::new(context, rng, dtype, rows, to[features])];
        let found = permute_features_backward(context, gradient[0].view(), &permutation, from[features]).unwrap();
        expect(context, &[found], &gradient, &backwards(&pieces), &from[features..]);
    }
}

fn regroups(context: &Context, (dtype, rows, count, step): Case) {
    let rng = &mut Rng::with_seed(count as u64);
    let name = |feature: usize| format!("f{feature}");
    let features: Vec<Vec<_>> =
        (0..count).map(|input| (0..3).map(|at| (name(3 * input + at), rng.usize(..4) * step)).collect()).collect();
    let chosen: Vec<Vec<_>> =
        (0..count + 1).map(|_| (0..rng.usize(..6)).map(|_| rng.usize(..3 * count)).collect()).collect();
    let mut pieces = Vec::new();
    for (output, chosen) in chosen.iter().enumerate() {
        let to = offsets(chosen.iter().map(|feature_index| features[feature_index / 3][feature_index % 3].1));
        let from = |feature_index: usize| {
            offsets(features[feature_index / 3].iter().map(|feature| feature.1))[feature_index % 3]
        };
        pieces.extend(
            chosen
                .iter()
                .enumerate()
                .map(|(i, &feature_index)| [feature_index / 3, output, from(feature_index), to[i], to[i + 1] - to[i]]),
        );
    }
    let groups: Vec<Vec<_>> = chosen.iter().map(|chosen| chosen.iter().copied().map(name).collect()).collect();
    let plan = Regrouping::new(&features, &groups).unwrap();
    let ins = plan.input_widths();
    let outs = plan.output_widths();
    let mut matrices = |widths: &[usize]| {
        widths.iter().map(|&width| Matrix::new(context, rng, dtype, rows, width)).collect::<Vec<_>>()
    };
    let inputs = matrices(ins);
    let gradients = matrices(outs);
    let addends = matrices(&[3 * step; 5]);
    expect(context, &regroup(context, &views(&inputs), &plan).unwrap(), &inputs, &pieces, outs);

    // A table may be in any order, and leave columns out.
    rng.shuffle(&mut pieces);
    pieces.pop();
    let table = list(context, rng, &pieces.iter().flat_map(|piece| [&piece[..], &[0]].concat()).collect::<Vec<_>>());
    let table = table.view().reshape(&[pieces.len(), 6]).unwrap();
    expect(context, &regroup_by_table(context, &views(&inputs), table, outs).unwrap(), &inputs, &pieces, outs);
    let found = regroup_by_table_backward(context, &views(&gradients), table, ins).unwrap();
    expect(context, &found, &gradients, &backwards(&pieces), ins);

    let starts = offsets(ins.iter().copied());
    let side_by_side: Vec<_> = (0..count).map(|input| [input, 0, 0, starts[input], ins[input]]).collect();
    let merged = [concatenate(context, &views(&inputs), 1).unwrap()];
    expect(context, &merged, &inputs, &side_by_side, &starts[count..]);
    let on_top: Vec<_> = (0..5).map(|input| [input, 0, 0, 0, 3 * step]).collect();
    expect(context, &[sum(context, &views(&addends)).unwrap()], &addends, &on_top, &[3 * step]);

    let end_to_end = |matrices: &[Matrix]| matrices.iter().flat_map(|matrix| matrix.rows.concat()).collect::<Vec<_>>();
    assert_eq!(to_f64(context, &concatenate(context, &views(&addends), 0).unwrap()), end_to_end(&addends));
    assert_eq!(to_f64(context, &split_columns(context, merged[0].view(), ins).unwrap()), end_to_end(&inputs));
    let widths = list(context, rng, ins);
    let starts = list(context, rng, &starts);
    let found = split_columns_at(context, merged[0].view(), widths.view(), starts.view()).unwrap();
    assert_eq!(to_f64(context, &found), end_to_end(&inputs));
}

/// Rows that are aligned to 16 bytes, with and without gaps between them.
fn merges_aligned(context: &Context, dtype: DType, rows: usize, widths: &[usize]) {
    let rng = &mut Rng::with_seed(3);
    let mut matrices = |widths: &[usize]| -> Vec<_> {
        let matrix = |(at, &width)| Matrix::with_margin(context, rng, dtype, rows, width, at % 2 * 8);
        widths.iter().enumerate().map(matrix).collect()
    };
    let inputs = matrices(widths);
    let starts = offsets(widths.iter().copied());
    let side_by_side: Vec<_> = (0..widths.len()).map(|input| [input, 0, 0, starts[input], widths[input]]).collect();
    let merged = concatenate(context, &views(&inputs), 1).unwrap();
    expect(context, &[merged], &inputs, &side_by_side, &starts[widths.len()..]);
    let addends = matrices(&[widths[0]; 3]);
    let on_top = [0, 1, 2].map(|input| [input, 0, 0, 0, widths[0]]);
    expect(context, &[sum(context, &views(&addends)).unwrap()], &addends, &on_top, &widths[..1]);
}

fn refuses_bad_lists(context: &Context) {
    let matrix = context.zeros(DType::F32, &[2, 4]).unwrap();
    let beyond = ErrorKind::OutOfBounds;
    let matrix = matrix.view();
    let upload = |values: &[i64]| context.copy(values).unwrap();
    let faults: [([&[i64]; 3], &str); 5] = [
        ([&[0, 1, 4], &[1, 1 << 28], &[0, 3, 4]], "`permute_list[1]` must be at least 0 and below 2, but is 268435456"),
        ([&[0, 1, 9], &[1, 0], &[0, 3, 4]], "`offset_dim_list[2]` must be at most 4, but is 9"),
        ([&[i64::MIN, 1, 4], &[1, 0], &[0, 3, 4]], "`offset_dim_list[0]` must be at least 0"),
        ([&[0, 1, 4], &[1, 0], &[0, 3, i64::MAX]], "`inv_offset_dim_list[2]` must be 4, but is 9223372036854775807"),
        ([&[0, 1, 4], &[1], &[0, 3]], "`inv_offset_dim_list[1]` must be 4, but is 3"),
    ];
    for (lists, message) in faults {
        let lists = lists.map(upload);
        let permutation = Permutation::new(&lists[0], &lists[1], &lists[2]);
        assert_error(permute_features(context, matrix, &permutation), beyond, &["permute_pooled_embs:", message]);
        assert_error(permute_features_backward(context, matrix, &permutation, 4), beyond, &[message]);
    }
    for (at, value) in (0..5).flat_map(|at| [5, -1, i64::MIN, 1 << 32].map(|value| (at, value))) {
        let mut row = [0, 0, 0, 0, 4, 0];
        row[at] = value;
        let table = upload(&row);
        let parts = [&format!("`permutes[{at}]`")[..], &format!("but is {value}")];
        let table = table.view().reshape(&[1, 6]).unwrap();
        assert_error(regroup_by_table(context, &[matrix], table, &[4]), beyond, &parts);
        assert_error(regroup_by_table_backward(context, &[matrix], table, &[4]), beyond, &parts);
    }
    let faults = [
        ([1, 2], [0, 1], "`dim_sum_per_rank[1]` must be 3, but is 2"),
        ([i64::MIN, 4], [0, 0], "`dim_sum_per_rank[0]` must be at least 0"),
        ([2, 3], [0, 1], "`cumsum_dim_sum_per_rank[1]` must be 2, but is 1"),
    ];
    for (widths, starts, message) in faults {
        let found = split_columns_at(context, matrix, upload(&widths).view(), upload(&starts).view());
        assert_error(found, beyond, &[message]);
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_devices("moved_columns_match_reference", |context| {
        for case in [
            (DType::F32, 9, 22, 4),
            (DType::F32, 5, 3, 1),
            (DType::F16, 6, 4, 4),
            (DType::F32, 0, 2, 4),
            (DType::F32, 2, 2, 0),
        ] {
            permutes(context, case);
            regroups(context, case);
        }
    });
    suite.on_hardware("moved_columns_match_reference_on_large_inputs", |context| {
        for case in
            [(DType::F32, 300, 100, 8), (DType::BF16, 70, 300, 1), (DType::F16, 9000, 3, 8), (DType::F64, 33, 9, 3)]
        {
            permutes(context, case);
            regroups(context, case);
        }
    });
    suite.on_devices("aligned_merges_match_reference", |context| {
        merges_aligned(context, DType::F32, 256, &[28, 16, 4, 40]);
        merges_aligned(context, DType::F16, 3, &[8200, 8]);
        merges_aligned(context, DType::F32, 2, &[4; 45]);
        merges_aligned(context, DType::F32, 0, &[4, 8]);
    });
    suite.on_devices("bad_lists_are_errors", refuses_bad_lists);
}
