//! The jagged, sparse and layout operators.

use super::{DIM, Sizes, Visitor, case};
use crate::bench::flags::Bits::{I32, I64};
use crate::bench::requests::{floats, integers, noise};
use anyhow::Result;
use fastrand::Rng;
use fbgemm::jagged::{self, Padding};
use fbgemm::sparse::{self, Bags, Bucketing};
use fbgemm::{Context, DType, Tensor, layout};
use std::ops::Range;

/// Consecutive segments.
struct Segments {
    lengths: Vec<i64>,
    offsets: Vec<i64>,
}

impl Segments {
    fn new(lengths: impl Iterator<Item = usize>) -> Self {
        let lengths: Vec<_> = lengths.map(|length| length as i64).collect();
        let mut offsets = vec![0];
        for length in &lengths {
            offsets.push(offsets[offsets.len() - 1] + length);
        }
        Self { lengths, offsets }
    }

    fn total(&self) -> usize {
        self.offsets[self.lengths.len()] as usize
    }

    fn range(&self, segment: usize) -> Range<usize> {
        self.offsets[segment] as usize..self.offsets[segment + 1] as usize
    }

    fn segment_of(&self, row: usize) -> usize {
        self.offsets.partition_point(|&offset| offset as usize <= row) - 1
    }

    /// A row's position in its segment.
    fn position_of(&self, row: usize) -> usize {
        row - self.range(self.segment_of(row)).start
    }

    /// A random order of the groups of `group` segments, and where each row of the result comes from.
    fn shuffled(&self, group: usize, rng: &mut Rng) -> (Vec<i64>, impl Fn(usize) -> usize + use<>) {
        let mut order: Vec<_> = (0..(self.lengths.len() / group) as i64).collect();
        rng.shuffle(&mut order);
        let starts: Vec<_> = order.iter().map(|&at| self.offsets[at as usize * group] as usize).collect();
        let moved = Self::new(
            order.iter().zip(&starts).map(|(&at, start)| self.offsets[(at as usize + 1) * group] as usize - start),
        );
        (order, move |row| starts[moved.segment_of(row)] + moved.position_of(row))
    }
}

pub fn jagged_cases(context: &Context, Sizes { samples, dtype, seed }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const LONGEST: usize = 200;
    const HALF: usize = DIM / 2;
    let mut rng = Rng::with_seed(seed);
    let segments = Segments::new((0..samples).map(|_| rng.usize(..=LONGEST)));
    let (order, source) = segments.shuffled(1, &mut rng);
    let rows = segments.total();
    let x = |row: usize, column: usize| noise(seed, row * DIM + column);
    let other = |at| noise(!seed, at);
    let values = floats(context, dtype, rows * DIM, |at| noise(seed, at))?;
    let others = floats(context, dtype, samples * LONGEST * DIM, other)?;
    let part = |shape: &[usize]| others.view().narrow(0, 0, shape.iter().product())?.reshape(shape);
    let dense = part(&[samples, LONGEST, DIM])?;
    let matrices = part(&[samples, DIM, HALF])?;
    let halves = part(&[rows, HALF])?;
    let lists = [context.copy(&segments.offsets)?, context.copy(&segments.lengths)?, context.copy(&order)?];
    let [offsets, lengths, selected] = lists.each_ref().map(Tensor::view);
    let values = values.view().reshape(&[rows, DIM])?;
    let padded =
        |at: usize| other((segments.segment_of(at / DIM) * LONGEST + segments.position_of(at / DIM)) * DIM + at % DIM);
    let bytes = values.len() * dtype.size();
    visit(&[
        case(bytes, 0.0, &|| jagged::to_padded(context, values, &[offsets], &[LONGEST], Padding::ZERO), &|at| {
            segments.range(at / DIM / LONGEST).nth(at / DIM % LONGEST).map_or(0.0, |row| x(row, at % DIM))
        }),
        case(bytes, 0.0, &|| jagged::from_padded(context, dense, &[offsets], Some(rows)), &padded),
        case(2 * bytes, 0.0, &|| jagged::add_padded(context, values, &[offsets], &[dense]), &|at| {
            x(0, at) + padded(at)
        }),
        case(bytes, 0.0, &|| Ok(jagged::select(context, values, lengths, selected, Some(rows))?.values), &|at| {
            x(source(at / DIM), at % DIM)
        }),
        case(bytes, 1e-5, &|| jagged::softmax(context, values, offsets, LONGEST), &|at| {
            x(0, at).exp()
                / segments.range(segments.segment_of(at / DIM)).map(|row| x(row, at % DIM).exp()).sum::<f64>()
        }),
        case(
            bytes + matrices.len() * dtype.size(),
            1e-4,
            &|| jagged::product(context, values, offsets, matrices, LONGEST),
            &|at| {
                (0..DIM)
                    .map(|k| x(at / HALF, k) * other((segments.segment_of(at / HALF) * DIM + k) * HALF + at % HALF))
                    .sum()
            },
        ),
        case(bytes * 3 / 2, 1e-4, &|| jagged::transposed_product(context, values, halves, offsets, LONGEST), &|at| {
            segments.range(at / HALF / DIM).map(|row| x(row, at / HALF % DIM) * other(row * HALF + at % HALF)).sum()
        }),
    ])
}

pub fn sparse_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const FEATURES: usize = 128;
    const BLOCK: i64 = 125_000;
    let mut rng = Rng::with_seed(seed);
    let segments = Segments::new((0..FEATURES * samples).map(|_| rng.usize(..=20)));
    let (features, by_feature) = segments.shuffled(samples, &mut rng);
    let (singles, by_bag) = segments.shuffled(1, &mut rng);
    let count = segments.lengths.len();
    let total = segments.total();
    let ids: Vec<_> = (0..total).map(|_| rng.i64(..).rem_euclid(8 * BLOCK)).collect();
    let bucketized: Vec<_> =
        (0..8).flat_map(|bucket| ids.iter().filter(move |&id| id / BLOCK == bucket)).map(|id| id % BLOCK).collect();
    let lengths = integers(context, I32, &segments.lengths)?;
    let features = integers(context, I32, &features)?;
    let singles = integers(context, I32, &singles)?;
    let values = integers(context, I64, &ids)?;
    let offsets = integers(context, I64, &segments.offsets)?;
    let blocks = integers(context, I64, &[BLOCK; FEATURES])?;
    let bags = Bags::new(&lengths, &values);
    let terms = floats(context, DType::F32, total, |at| noise(seed, at))?;
    let starts = offsets.view().narrow(0, 0, count)?;
    let permute = |order, group| Ok(sparse::permute(context, bags, order, group, Some(total))?.values);
    visit(&[
        case(4 * count, 0.0, &|| sparse::complete_cumsum(context, &lengths), &|at| segments.offsets[at] as f64),
        case(8 * (count + total), 0.0, &|| permute(&features, samples), &|at| ids[by_feature(at)] as f64),
        case(12 * count + 8 * total, 0.0, &|| permute(&singles, 1), &|at| ids[by_bag(at)] as f64),
        case(
            36 * count + 8 * total,
            0.0,
            &|| Ok(sparse::bucketize(context, bags, &Bucketing::in_blocks(8, &blocks))?.bags.values),
            &|at| bucketized[at] as f64,
        ),
        case(8 * count, 0.0, &|| sparse::offsets_range(context, starts, total), &|at| segments.position_of(at) as f64),
        case(8 * count + 4 * total, 0.0, &|| sparse::segment_sum(context, &terms, &offsets, 1), &|at| {
            segments.range(at).map(|row| noise(seed, row)).sum()
        }),
    ])
}

pub fn layout_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let segments = Segments::new([16, 64, 128, 32].into_iter().cycle().take(128));
    let (order, source) = segments.shuffled(1, &mut Rng::with_seed(seed));
    let width = segments.total();
    let moved = Segments::new(order.iter().map(|&feature| segments.range(feature as usize).len()));
    let offsets = context.copy(&segments.offsets)?;
    let order = context.copy(&order)?;
    let moved_offsets = context.copy(&moved.offsets)?;
    let values = floats(context, DType::F32, samples * width, |at| noise(seed, at))?;
    let matrix = values.view().reshape(&[samples, width])?;
    let permutation = layout::Permutation::new(&offsets, &order, &moved_offsets);
    visit(&[case(4 * matrix.len(), 0.0, &|| layout::permute_features(context, matrix, &permutation), &|at| {
        noise(seed, at - at % width + source(at % width))
    })])
}
