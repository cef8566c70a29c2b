//! Seeded cases for table-batched embeddings, and a plain `f64` reference that shares no code with the kernels.
#![allow(missing_docs)]

use crate::tables::{decode_tables, encode_tables, extent};
use crate::{floats, integers, rounded, unit};
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor};
use fbgemm_tbe_common::internal::workload::{Traffic, draw};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling};
use std::collections::BTreeMap;

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// The table types of 8 bits, which have tests of their own.
pub const BYTES: [DType; 2] = [DType::F8E4M3, DType::U8];
pub const INDICES: [DType; 2] = [DType::I32, DType::I64];
pub const POOLINGS: [Pooling; 3] = [Pooling::Sum, Pooling::Mean, Pooling::None];

/// Sets of widths that between them reach every kernel shape: whole runs of eight, narrow rows, odd rows, rows with
/// several runs per lane, and rows too wide for registers.
pub const WIDTHS: [&[usize]; 5] =
    [&[128, 8, 64], &[4, 16, 92, 32], &[1, 7, 130, 33, 2], &[384, 160, 1024], &[1100, 12]];

/// What a case is made from.
#[derive(Clone, Debug)]
pub struct Spec {
    pub seed: u64,
    pub dims: Vec<usize>,
    pub table_dtype: DType,
    pub output_dtype: DType,
    pub pooling: Pooling,
    pub bounds_check: BoundsCheck,
    pub weighted: bool,
    pub variable: bool,
    pub index_dtypes: [DType; 2],
    /// About how many bags each feature has.
    pub bags: usize,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            seed: 0,
            dims: vec![8, 5],
            table_dtype: DType::F32,
            output_dtype: DType::F32,
            pooling: Pooling::Sum,
            bounds_check: BoundsCheck::Fatal,
            weighted: false,
            variable: false,
            index_dtypes: [DType::I64; 2],
            bags: 20,
        }
    }
}

impl Spec {
    /// The numbers of choices that [`Spec::pick`] takes.
    pub const CHOICES: [usize; 8] = [WIDTHS.len(), 3, 3, 3, 2, 2, 2, 2];

    pub fn pick(seed: usize, picks: &[usize]) -> Self {
        let widths = WIDTHS[picks[0]];
        let pooling = POOLINGS[picks[3]];
        Self {
            seed: seed as u64,
            dims: if pooling == Pooling::None { vec![widths[seed % widths.len()]; 2] } else { widths.to_vec() },
            table_dtype: FLOATS[picks[1]],
            output_dtype: FLOATS[picks[2]],
            pooling,
            weighted: picks[4] == 1,
            variable: picks[5] == 1,
            index_dtypes: [INDICES[picks[6]], INDICES[picks[7]]],
            ..Self::default()
        }
    }
}

/// Tables and one batch, as plain lists.
pub struct Case {
    pub spec: Spec,
    pub plan: Plan,
    /// The table of each feature.
    pub features: Vec<usize>,
    pub tables: Vec<f64>,
    pub indices: Vec<i64>,
    pub offsets: Vec<i64>,
    pub weights: Option<Vec<f64>>,
    /// By feature, then rank.
    pub sizes: Vec<usize>,
    pub rng: Rng,
}

/// A case's batch on a device.
pub struct Inputs {
    pub indices: Tensor,
    pub offsets: Tensor,
    pub weights: Option<Tensor>,
    sizes: Option<Vec<usize>>,
}

impl Inputs {
    pub fn batch(&self) -> Batch<'_> {
        let batch = Batch::new(&self.indices, &self.offsets);
        let batch = self.weights.as_ref().map_or(batch, |weights| batch.with_weights(weights));
        self.sizes.as_ref().map_or(batch, |sizes| batch.with_batch_sizes(sizes))
    }
}

/// One lookup that means a row.
pub struct Use {
    pub position: usize,
    /// The row's number among the rows of all tables, where it starts among their elements, and its width.
    pub key: usize,
    pub element: usize,
    pub dim: usize,
    /// Where the output that it goes into starts.
    pub output: usize,
    pub pooling_scale: f64,
    pub weight: f64,
}

impl Case {
    /// Tables from 3 to 200 rows, the first of them shared by the first and last features.
    pub fn new(spec: Spec) -> Self {
        let mut rng = Rng::with_seed(spec.seed);
        let features: Vec<_> = (0..spec.dims.len()).chain([0]).collect();
        let tables =
            spec.dims.iter().enumerate().fold(Plan::builder(), |plan, (t, &dim)| plan.table([40, 3, 200][t % 3], dim));
        let plan = tables.features(features.clone()).table_dtype(spec.table_dtype).output_dtype(spec.output_dtype);
        let plan = plan.pooling(spec.pooling).bounds_check(spec.bounds_check).build().unwrap();
        let mut tables: Vec<_> = (0..plan.values()).map(|_| rounded(spec.table_dtype, rng.f64() * 2.0 - 1.0)).collect();
        if spec.table_dtype == DType::U8 {
            let host = Context::cpu();
            tables = decode_tables(&host, &plan, &encode_tables(&host, &plan, &tables));
        }
        let mut case =
            Self { spec, plan, features, tables, indices: vec![], offsets: vec![], weights: None, sizes: vec![], rng };
        case.draw_batch();
        case
    }

    /// Replaces the batch: ragged and one-hot bags, empty ones, hot rows, and some indices of -1.
    pub fn draw_batch(&mut self) {
        let rng = &mut self.rng;
        let bags = self.spec.bags;
        let ranks = if self.spec.variable { rng.usize(1..4) } else { 1 };
        let fixed = rng.usize(bags / 2..=bags * 3 / 2);
        let mut size =
            || if self.spec.variable { rng.usize(..=2 * bags / ranks) * usize::from(rng.u8(..5) > 0) } else { fixed };
        self.sizes = (0..self.features.len() * ranks).map(|_| size()).collect();
        // Any segment can be empty, but not the whole batch.
        self.sizes[0] = self.sizes[0].max(bags / 2);
        let traffic = |(f, sizes): (usize, &[usize])| Traffic {
            bags: sizes.iter().sum(),
            pooling: [2.0, 9.0, 1.0][f % 3],
            ragged: f % 3 != 2,
            skew: [1.1, 2.0, 0.0][f % 3],
        };
        (self.indices, self.offsets) =
            draw(rng, &self.plan, &self.sizes.chunks(ranks).enumerate().map(traffic).collect::<Vec<_>>());
        self.indices.iter_mut().filter(|_| rng.u8(..30) == 0).for_each(|index| *index = -1);
        self.weights = self.spec.weighted.then(|| self.random(self.indices.len(), DType::F32));
    }

    /// Plants bad indices, and offsets that are out of range and, if `disorder`, out of order.
    pub fn corrupt(&mut self, disorder: bool) {
        let rng = &mut self.rng;
        let count = self.indices.len() as i64;
        let huge = |dtype| if dtype == DType::I32 { i32::MAX.into() } else { [i64::MAX, 1 << 32][count as usize % 2] };
        let [huge_index, huge_offset] = self.spec.index_dtypes.map(huge);
        for bad in [200, -2, huge_index, -huge_index] {
            self.indices[rng.usize(..count as usize)] = bad;
        }
        let last = self.offsets.len() - 1;
        self.offsets[0] = [-5, self.offsets[1]][rng.usize(..2)];
        self.offsets[last] = [huge_offset, count - 1, -1][rng.usize(..3)];
        if disorder {
            for (at, bad) in [(last / 5, -huge_offset), (last / 3, count / 2), (last / 2, 1), (last - 2, huge_offset)] {
                self.offsets[at] = bad;
            }
        }
    }

    /// Values from -1 to 1 that `dtype` holds exactly.
    pub fn random(&mut self, count: usize, dtype: DType) -> Vec<f64> {
        (0..count).map(|_| rounded(dtype, self.rng.f64() * 2.0 - 1.0)).collect()
    }

    pub fn inputs(&self, context: &Context) -> Inputs {
        Inputs {
            indices: integers(context, self.spec.index_dtypes[0], &self.indices),
            offsets: integers(context, self.spec.index_dtypes[1], &self.offsets),
            weights: self.weights.as_ref().map(|weights| floats(context, DType::F32, weights)),
            sizes: self.spec.variable.then(|| self.sizes.clone()),
        }
    }

    fn dim(&self, feature: usize) -> usize {
        self.spec.dims[self.features[feature]]
    }

    fn ranks(&self) -> usize {
        self.sizes.len() / self.features.len()
    }

    pub fn output_shape(&self) -> Vec<usize> {
        match (self.spec.pooling, self.spec.variable) {
            (Pooling::None, _) => vec![self.indices.len(), self.dim(0)],
            (_, true) => vec![self.sizes.iter().enumerate().map(|(s, size)| size * self.dim(s / self.ranks())).sum()],
            (_, false) => vec![self.sizes[0], (0..self.features.len()).map(|f| self.dim(f)).sum()],
        }
    }

    /// The indices and offsets after repair, and the number of values that changed.
    pub fn repaired(&self) -> (Vec<i64>, Vec<i64>, usize) {
        let mut indices = self.indices.clone();
        let mut offsets = self.offsets.clone();
        let count = self.indices.len() as i64;
        for bag in 0..offsets.len() {
            offsets[bag] = offsets[bag].max(if bag == 0 { 0 } else { offsets[bag - 1] }).min(count);
        }
        if self.spec.bounds_check != BoundsCheck::None {
            *offsets.last_mut().unwrap() = count;
        }
        for (bag, (feature, ..)) in self.bags().into_iter().enumerate() {
            let rows = self.plan.tables()[self.features[feature]].rows as i64;
            indices[offsets[bag] as usize..offsets[bag + 1] as usize]
                .iter_mut()
                .filter(|i| !(-1..rows).contains(i))
                .for_each(|i| *i = 0);
        }
        let changed = indices
            .iter()
            .chain(&offsets)
            .zip(self.indices.iter().chain(&self.offsets))
            .filter(|(a, b)| a != b)
            .count();
        (indices, offsets, changed)
    }

    /// The feature, rank and sample of each bag.
    fn bags(&self) -> Vec<(usize, usize, usize)> {
        let ranks = self.ranks();
        self.sizes
            .iter()
            .enumerate()
            .flat_map(|(s, &size)| (0..size).map(move |sample| (s / ranks, s % ranks, sample)))
            .collect()
    }

    pub fn uses(&self) -> Vec<Use> {
        let (indices, offsets, _) = self.repaired();
        let features = self.features.len();
        let mut uses = Vec::new();
        let width: usize = (0..features).map(|f| self.dim(f)).sum();
        for (bag, (feature, rank, sample)) in self.bags().into_iter().enumerate() {
            let dim = self.dim(feature);
            let earlier = &self.plan.tables()[..self.features[feature]];
            let pooled = if self.spec.variable {
                let before = (0..rank * features + feature).map(|i| (i % features, i / features));
                before.map(|(f, r)| self.sizes[f * self.ranks() + r] * self.dim(f)).sum::<usize>() + sample * dim
            } else {
                sample * width + (0..feature).map(|f| self.dim(f)).sum::<usize>()
            };
            let lookups = offsets[bag] as usize..offsets[bag + 1] as usize;
            for position in lookups.clone().filter(|&position| indices[position] >= 0) {
                let row = indices[position] as usize;
                uses.push(Use {
                    position,
                    key: earlier.iter().map(|table| table.rows).sum::<usize>() + row,
                    element: earlier.iter().map(|table| table.rows * table.dim).sum::<usize>() + row * dim,
                    dim,
                    output: if self.spec.pooling == Pooling::None { position * dim } else { pooled },
                    pooling_scale: if self.spec.pooling == Pooling::Mean { 1.0 / lookups.len() as f64 } else { 1.0 },
                    weight: self.weights.as_ref().map_or(1.0, |weights| weights[position]),
                });
            }
        }
        uses
    }

    pub fn output(&self) -> Vec<f64> {
        let mut output = vec![0.0; self.output_shape().iter().product()];
        for used in self.uses() {
            (0..used.dim).for_each(|c| {
                output[used.output + c] += used.pooling_scale * used.weight * self.tables[used.element + c]
            });
        }
        output
    }

    /// Each element may be off by its type's rounding, and by the classic bound on an F32 sum: a rounding of the sum
    /// of the terms' magnitudes for each term, and a few for their factors.
    #[track_caller]
    pub fn assert_output(&self, found: &[f64]) {
        let expected = self.output();
        let mut terms = vec![(8.0, 0.0); expected.len()];
        for used in self.uses() {
            let row = &self.tables[used.element..][..used.dim];
            // A value of U8 is the sum of two terms, which may cancel.
            let (bias, _) = if self.spec.table_dtype == DType::U8 { extent(row) } else { (0.0, 0.0) };
            for (c, (count, magnitude)) in terms[used.output..][..used.dim].iter_mut().enumerate() {
                *count += 1.0;
                *magnitude += (used.pooling_scale * used.weight).abs() * ((row[c] - bias).abs() + bias.abs());
            }
        }
        assert_eq!(found.len(), expected.len());
        for (i, (count, magnitude)) in terms.into_iter().enumerate() {
            // The last term is half of F16's smallest step.
            let of_type = unit(self.spec.output_dtype) * expected[i].abs() / 2.0 + 2f64.powi(-25);
            let allowed = of_type + count * magnitude * unit(DType::F32) / 2.0;
            assert!(
                (found[i] - expected[i]).abs() <= allowed,
                "{:?}[{i}] is {}, not {}",
                self.spec,
                found[i],
                expected[i]
            );
        }
    }

    /// Adds each touched row's gradient to `sums`, whose keys are the row's number and its first element.
    pub fn add_row_gradients(&self, gradient: &[f64], sums: &mut BTreeMap<(usize, usize), Vec<f64>>) {
        for used in self.uses() {
            let sum = sums.entry((used.key, used.element)).or_insert_with(|| vec![0.0; used.dim]);
            (0..used.dim).for_each(|c| sum[c] += used.pooling_scale * used.weight * gradient[used.output + c]);
        }
    }

    pub fn weight_gradients(&self, gradient: &[f64]) -> Vec<f64> {
        let mut result = vec![0.0; self.indices.len()];
        for used in self.uses() {
            let products = (0..used.dim).map(|c| gradient[used.output + c] * self.tables[used.element + c]);
            result[used.position] = used.pooling_scale * products.sum::<f64>();
        }
        result
    }
}
