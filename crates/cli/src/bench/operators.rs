//! The operators that `fbgemm bench ops` times, each with its input and a formula for any element of its result.

use super::flags::Bits::{Narrow, Wide};
use super::requests::{floats, integers, noise};
use anyhow::Result;
use fastrand::Rng;
use fbgemm::jagged::{self, Padding};
use fbgemm::quantize::{Format, dequantize, quantize};
use fbgemm::sparse::{self, Bags, Bucketing};
use fbgemm::{Context, DType, Tensor, layout, metrics};
use std::ops::Range;

const DIM: usize = 128;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub samples: usize,
    /// Of jagged values.
    pub dtype: DType,
    pub seed: u64,
}

pub struct Case<'a> {
    pub call: &'a dyn Fn() -> fbgemm::Result<Tensor>,
    /// The bytes that any implementation must read, and write beside the result.
    pub read: usize,
    pub expected: &'a dyn Fn(usize) -> f64,
    pub slack: f64,
}

/// Takes one case for each of a group's operators.
type Visitor<'a> = &'a mut dyn FnMut(&[Case<'_>]) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Group {
    pub module: &'static str,
    pub operators: &'static [&'static str],
    pub cases: fn(&Context, Sizes, Visitor<'_>) -> Result<()>,
}

pub const GROUPS: [Group; 5] = [
    Group {
        module: "jagged",
        operators: &[
            "to_padded_dense",
            "dense_to_jagged",
            "elementwise_add",
            "index_select",
            "softmax",
            "dense_bmm",
            "jagged_bmm",
        ],
        cases: jagged_cases,
    },
    Group {
        module: "sparse",
        operators: &["complete_cumsum", "permute_2D", "permute_1D", "block_bucketize", "offsets_range", "segment_sum"],
        cases: sparse_cases,
    },
    Group { module: "layout", operators: &["permute_pooled_embs"], cases: layout_cases },
    Group { module: "quantize", operators: &["to_int8", "from_int8", "to_int4", "from_int4"], cases: quantize_cases },
    Group { module: "metrics", operators: &["auc"], cases: metrics_cases },
];

fn case<'a>(
    read: usize,
    slack: f64,
    call: &'a dyn Fn() -> fbgemm::Result<Tensor>,
    expected: &'a dyn Fn(usize) -> f64,
) -> Case<'a> {
    Case { call, read, expected, slack }
}

/// Things that lie back to back.
struct Segments {
    lengths: Vec<i64>,
    offsets: Vec<i64>,
}

impl Segments {
    fn new(lengths: impl Iterator<Item = usize>) -> Self {
        let (lengths, mut offsets): (Vec<_>, _) = (lengths.map(|length| length as i64).collect(), vec![0]);
        lengths.iter().for_each(|length| offsets.push(offsets[offsets.len() - 1] + length));
        Self { lengths, offsets }
    }

    fn total(&self) -> usize {
        self.offsets[self.lengths.len()] as usize
    }

    fn range(&self, segment: usize) -> Range<usize> {
        self.offsets[segment] as usize..self.offsets[segment + 1] as usize
    }

    /// The segment of a row, and its place there.
    fn locate(&self, row: usize) -> (usize, usize) {
        let segment = self.offsets.partition_point(|&offset| offset as usize <= row) - 1;
        (segment, row - self.range(segment).start)
    }

    /// A random order of the runs of `run` segments, and where each row of the result comes from.
    fn shuffled(&self, run: usize, rng: &mut Rng) -> (Vec<i64>, impl Fn(usize) -> usize + use<>) {
        let mut order: Vec<_> = (0..(self.lengths.len() / run) as i64).collect();
        rng.shuffle(&mut order);
        let starts: Vec<_> = order.iter().map(|&at| self.offsets[at as usize * run] as usize).collect();
        let moved = Self::new(
            order.iter().zip(&starts).map(|(&at, start)| self.offsets[(at as usize + 1) * run] as usize - start),
        );
        (order, move |row| starts[moved.locate(row).0] + moved.locate(row).1)
    }
}

fn jagged_cases(context: &Context, Sizes { samples, dtype, seed }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const LONGEST: usize = 200;
    const HALF: usize = DIM / 2;
    let mut rng = Rng::with_seed(seed);
    let own = Segments::new((0..samples).map(|_| rng.usize(..=LONGEST)));
    let ((order, source), rows) = (own.shuffled(1, &mut rng), own.total());
    let (x, other) = (|row: usize, column: usize| noise(seed, row * DIM + column), |at| noise(!seed, at));
    let values = floats(context, dtype, rows * DIM, |at| noise(seed, at))?;
    let others = floats(context, dtype, samples * LONGEST * DIM, other)?;
    let part = |shape: &[usize]| others.view().narrow(0, 0, shape.iter().product())?.reshape(shape);
    let (dense, matrices, halves) =
        (part(&[samples, LONGEST, DIM])?, part(&[samples, DIM, HALF])?, part(&[rows, HALF])?);
    let lists = [context.copy(&own.offsets)?, context.copy(&own.lengths)?, context.copy(&order)?];
    let ([offsets, lengths, picks], values) =
        (lists.each_ref().map(Tensor::view), values.view().reshape(&[rows, DIM])?);
    let padded = |at: usize| other((own.locate(at / DIM).0 * LONGEST + own.locate(at / DIM).1) * DIM + at % DIM);
    let bytes = values.len() * dtype.size();
    visit(&[
        case(bytes, 0.0, &|| jagged::to_padded(context, values, &[offsets], &[LONGEST], Padding::ZERO), &|at| {
            own.range(at / DIM / LONGEST).nth(at / DIM % LONGEST).map_or(0.0, |row| x(row, at % DIM))
        }),
        case(bytes, 0.0, &|| jagged::from_padded(context, dense, &[offsets], Some(rows)), &padded),
        case(2 * bytes, 0.0, &|| jagged::add_padded(context, values, &[offsets], &[dense]), &|at| {
            x(0, at) + padded(at)
        }),
        case(bytes, 0.0, &|| Ok(jagged::select(context, values, lengths, picks, Some(rows))?.values), &|at| {
            x(source(at / DIM), at % DIM)
        }),
        case(bytes, 1e-5, &|| jagged::softmax(context, values, offsets, LONGEST), &|at| {
            x(0, at).exp() / own.range(own.locate(at / DIM).0).map(|row| x(row, at % DIM).exp()).sum::<f64>()
        }),
        case(
            bytes + matrices.len() * dtype.size(),
            1e-4,
            &|| jagged::product(context, values, offsets, matrices, LONGEST),
            &|at| {
                (0..DIM).map(|k| x(at / HALF, k) * other((own.locate(at / HALF).0 * DIM + k) * HALF + at % HALF)).sum()
            },
        ),
        case(bytes * 3 / 2, 1e-4, &|| jagged::transposed_product(context, values, halves, offsets, LONGEST), &|at| {
            own.range(at / HALF / DIM).map(|row| x(row, at / HALF % DIM) * other(row * HALF + at % HALF)).sum()
        }),
    ])
}

fn sparse_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const FEATURES: usize = 128;
    const BLOCK: i64 = 125_000;
    let mut rng = Rng::with_seed(seed);
    let own = Segments::new((0..FEATURES * samples).map(|_| rng.usize(..=20)));
    let ((features, by_feature), (singles, by_bag)) = (own.shuffled(samples, &mut rng), own.shuffled(1, &mut rng));
    let (count, total) = (own.lengths.len(), own.total());
    let ids: Vec<_> = (0..total).map(|_| rng.i64(..).rem_euclid(8 * BLOCK)).collect();
    let dealt: Vec<_> =
        (0..8).flat_map(|bucket| ids.iter().filter(move |&id| id / BLOCK == bucket)).map(|id| id % BLOCK).collect();
    let [lengths, features, singles] = [&own.lengths, &features, &singles].map(|list| integers(context, Narrow, list));
    let [values, offsets, blocks] =
        [&ids[..], &own.offsets, &[BLOCK; FEATURES]].map(|list| integers(context, Wide, list));
    let (lengths, features, singles, values, offsets, blocks) =
        (lengths?, features?, singles?, values?, offsets?, blocks?);
    let (bags, terms) = (Bags::new(&lengths, &values), floats(context, DType::F32, total, |at| noise(seed, at))?);
    let (starts, permute) = (offsets.view().narrow(0, 0, count)?, |order, run| {
        Ok(sparse::permute(context, bags, order, run, Some(total))?.values)
    });
    visit(&[
        case(4 * count, 0.0, &|| sparse::complete_cumsum(context, &lengths), &|at| own.offsets[at] as f64),
        case(8 * (count + total), 0.0, &|| permute(&features, samples), &|at| ids[by_feature(at)] as f64),
        case(12 * count + 8 * total, 0.0, &|| permute(&singles, 1), &|at| ids[by_bag(at)] as f64),
        case(
            36 * count + 8 * total,
            0.0,
            &|| Ok(sparse::bucketize(context, bags, &Bucketing::in_blocks(8, &blocks))?.bags.values),
            &|at| dealt[at] as f64,
        ),
        case(8 * count, 0.0, &|| sparse::offsets_range(context, starts, total), &|at| own.locate(at).1 as f64),
        case(8 * count + 4 * total, 0.0, &|| sparse::segment_sum(context, &terms, &offsets, 1), &|at| {
            own.range(at).map(|row| noise(seed, row)).sum()
        }),
    ])
}

fn layout_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let own = Segments::new([16, 64, 128, 32].into_iter().cycle().take(128));
    let ((order, source), width) = (own.shuffled(1, &mut Rng::with_seed(seed)), own.total());
    let moved = Segments::new(order.iter().map(|&feature| own.range(feature as usize).len()));
    let lists = [context.copy(&own.offsets)?, context.copy(&order)?, context.copy(&moved.offsets)?];
    let values = floats(context, DType::F32, samples * width, |at| noise(seed, at))?;
    let (matrix, permutation) =
        (values.view().reshape(&[samples, width])?, layout::Permutation::new(&lists[0], &lists[1], &lists[2]));
    visit(&[case(4 * matrix.len(), 0.0, &|| layout::permute_features(context, matrix, &permutation), &|at| {
        noise(seed, at - at % width + source(at % width))
    })])
}

fn quantize_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    // Rows have both 0 and 15, so that the codes of 4 bits are the values, and those of 8 bits 17 times as much.
    let value =
        |at: usize| if at % DIM < 2 { 15.0 * (at % DIM) as f64 } else { (16.0 * noise(seed, at) + 8.0).floor() };
    let values = floats(context, DType::F32, 128 * samples * DIM, value)?;
    let (rows, int8, int4) = (values.view().reshape(&[128 * samples, DIM])?, Format::int8(), Format::nbit(4)?);
    let (bytes, nibbles) = (quantize(context, rows, &int8)?, quantize(context, rows, &int4)?);
    // After its codes a row has its scale, and a bias of zero.
    let byte_of = |at: usize, codes: usize, scale: &[u8], code: &dyn Fn(usize) -> f64| match (
        at / (codes + 2 * scale.len()),
        at % (codes + 2 * scale.len()),
    ) {
        (row, byte) if byte < codes => code(row * codes + byte),
        (_, byte) => scale.get(byte - codes).map_or(0.0, |&byte| byte.into()),
    };
    visit(&[
        case(4 * rows.len(), 0.0, &|| quantize(context, rows, &int8), &|at| {
            byte_of(at, DIM, &(15f32 / 255.0).to_le_bytes(), &|code| 17.0 * value(code))
        }),
        case(bytes.view().len(), 1e-5, &|| dequantize(context, &bytes, &int8, DType::F32), &value),
        case(4 * rows.len(), 0.0, &|| quantize(context, rows, &int4), &|at| {
            byte_of(at, DIM / 2, &fbgemm::f16::ONE.to_le_bytes(), &|pair| value(2 * pair) + 16.0 * value(2 * pair + 1))
        }),
        case(nibbles.view().len(), 0.0, &|| dequantize(context, &nibbles, &int4, DType::F32), &value),
    ])
}

fn metrics_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let mut order: Vec<_> = (0..1024 * samples as i64).collect();
    Rng::with_seed(seed).shuffle(&mut order);
    let label = |at: usize| f64::from(noise(seed, at) > 0.3);
    let (labels, weights) =
        (floats(context, DType::F32, order.len(), label)?, floats(context, DType::F32, order.len(), |_| 1.0)?);
    let ranks = context.copy(&order)?;
    visit(&[case(16 * order.len(), 1e-6, &|| metrics::auc(context, &ranks, &labels, &weights), &|_| {
        let count = |(positives, pairs): (f64, f64), label: f64| (positives + label, pairs + positives * (1.0 - label));
        let (positives, pairs) = order.iter().map(|&at| label(at as usize)).fold((0.0, 0.0), count);
        pairs / positives / (order.len() as f64 - positives)
    })])
}
