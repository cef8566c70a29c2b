//! Attention, against a plain softmax in `f64` over caches of random codes.

use crate::cache::from_e4m3;
use fbgemm_core::{Context, DType, Device, ErrorKind, Result, Tensor, View, bf16, f16};
use fbgemm_genai_attention::CacheFormat::{self, BF16, Fp8, Fp8PerHead, Int4};
use fbgemm_genai_attention::{Attention, KvCache};
use fbgemm_testkit::{assert_close, assert_error, floats, integers, rounded, to_f64, unit};

#[derive(Clone, Copy, Debug)]
struct Setup {
    format: CacheFormat,
    separate_scales: bool,
    head_dim: usize,
    kv_heads: usize,
    heads_per_kv: usize,
    page_size: Option<usize>,
    /// The range of the queries' elements. Those of keys and values are from about -2 to 2, plus `offset`.
    queries: (f64, f64),
    offset: f64,
}

const PLAIN: Setup = Setup {
    format: BF16,
    separate_scales: false,
    head_dim: 128,
    kv_heads: 1,
    heads_per_kv: 8,
    page_size: None,
    queries: (-3.0, 3.0),
    offset: 0.0,
};

/// Keys or values: their bytes, their headers if those are separate, and what they stand for.
#[derive(Default)]
struct KvData {
    bytes: Vec<u8>,
    headers: Vec<i32>,
    head_scales: Vec<f32>,
    values: Vec<f32>,
}

impl KvData {
    /// Adds a row. One that is not in use is all ones, which is NaN in every format.
    fn push(&mut self, setup: Setup, random: &mut fastrand::Rng, used: bool) {
        let start = self.bytes.len();
        let first_header = self.headers.len();
        let groups = if let Int4(groups) = setup.format { groups } else { usize::from(setup.format == Fp8) };
        let [step, lowest] = if let Int4(_) = setup.format { [0.25, -2.0] } else { [0.01, 0.0] };
        let mut header =
            || [step * (0.5 + random.f64()), setup.offset + lowest + 0.3 * random.f64()].map(f16::from_f64);
        let headers: Vec<_> = (0..groups).map(|_| header()).collect();
        for [scale, shift] in &headers {
            let word = i32::from(scale.to_bits()) | i32::from(shift.to_bits()) << 16;
            if setup.separate_scales { self.headers.push(word) } else { self.bytes.extend(word.to_le_bytes()) }
        }
        for at in 0..setup.head_dim {
            let [scale, shift] =
                headers.get(at * groups / setup.head_dim).map_or([1.0, 0.0], |pair| pair.map(f64::from));
            let code = match setup.format {
                BF16 => {
                    let value = bf16::from_f64(setup.offset + 4.0 * random.f64() - 2.0);
                    self.bytes.extend(value.to_le_bytes());
                    value.into()
                }
                Int4(_) => {
                    self.bytes.extend((at % 2 == 0).then(|| random.u8(..)));
                    f64::from(self.bytes.last().unwrap() >> (at % 2 * 4) & 15)
                }
                _ => {
                    self.bytes.push(random.u8(..127) | random.u8(..2) << 7);
                    from_e4m3(*self.bytes.last().unwrap())
                }
            };
            self.values.push((code * scale + shift) as f32);
        }
        if !used {
            self.bytes[start..].fill(255);
            self.headers[first_header..].fill(-1);
        }
    }
}

struct Problem {
    setup: Setup,
    lengths: Vec<usize>,
    /// Of the cache, but for the rows.
    shape: [usize; 3],
    page_size: usize,
    block_table: Vec<Vec<usize>>,
    kv: [KvData; 2],
    queries: Vec<f64>,
}

impl Problem {
    fn new(setup: Setup, lengths: &[usize]) -> Self {
        let mut random = fastrand::Rng::with_seed(lengths.iter().sum::<usize>() as u64);
        let count = lengths.len();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let page_size = setup.page_size.unwrap_or(longest);
        let needs = |length: usize| setup.page_size.map_or(1, |size| length.div_ceil(size));
        let mut order: Vec<_> = (0..lengths.iter().map(|&length| needs(length)).sum()).collect();
        if setup.page_size.is_some() {
            random.shuffle(&mut order);
        }
        let mut free = order.iter().copied();
        let mut used = vec![false; order.len() * page_size];
        let block_table: Vec<Vec<_>> =
            lengths.iter().map(|&length| free.by_ref().take(needs(length)).collect()).collect();
        for (pages, &length) in block_table.iter().zip(lengths) {
            (0..length).for_each(|at| used[pages[at / page_size] * page_size + at % page_size] = true);
        }
        let kv = [(); 2].map(|()| {
            let mut data = KvData::default();
            (0..used.len() * setup.kv_heads).for_each(|row| data.push(setup, &mut random, used[row / setup.kv_heads]));
            let mut scale = || if setup.format == Fp8PerHead { 0.005 + 0.01 * random.f32() } else { 1.0 };
            KvData { head_scales: (0..count * setup.kv_heads).map(|_| scale()).collect(), ..data }
        });
        let (low, high) = setup.queries;
        let size = count * setup.kv_heads * setup.heads_per_kv * setup.head_dim;
        let queries = (0..size).map(|_| rounded(DType::BF16, low + (high - low) * random.f64())).collect();
        let [outer, positions] = if setup.page_size.is_some() { [1, used.len()] } else { [count, longest] };
        Self {
            setup,
            lengths: lengths.to_vec(),
            shape: [outer, positions, setup.kv_heads],
            page_size,
            block_table,
            kv,
            queries,
        }
    }

    /// For each sequence and query head: the output, and the log-sum-exp of the scores.
    fn reference(&self) -> Vec<(Vec<f64>, f64)> {
        let Setup { head_dim, kv_heads, heads_per_kv, .. } = self.setup;
        let attend = |(row, query): (usize, &[f64])| {
            let sequence = row / heads_per_kv / kv_heads;
            let head = row / heads_per_kv % kv_heads;
            let stored = |kv: usize, at: usize| {
                let position = self.block_table[sequence][at / self.page_size] * self.page_size + at % self.page_size;
                let data = &self.kv[kv];
                let start = (position * kv_heads + head) * head_dim;
                data.values[start..][..head_dim]
                    .iter()
                    .map(move |value| f64::from(value * data.head_scales[row / heads_per_kv]))
            };
            let score = |at| stored(0, at).zip(query).map(|(k, q)| k * q).sum::<f64>() / (head_dim as f64).sqrt();
            let scores: Vec<_> = (0..self.lengths[sequence]).map(score).collect();
            let max = scores.iter().copied().fold(f64::MIN, f64::max);
            let sum = scores.iter().map(|score| (score - max).exp()).sum::<f64>();
            let mut output = vec![0.0; head_dim];
            for (at, score) in scores.iter().enumerate() {
                let weight = (score - max).exp() / sum;
                output.iter_mut().zip(stored(1, at)).for_each(|(to, value)| *to += weight * value);
            }
            (output, max + sum.ln())
        };
        self.queries.chunks(head_dim).enumerate().map(attend).collect()
    }

    fn on(&self, context: &Context) -> Tensors {
        let shaped = |flat: View<'_>, shape: &[usize]| context.copy(flat.reshape(shape).unwrap()).unwrap();
        let Setup { format, head_dim, kv_heads, heads_per_kv, .. } = self.setup;
        let rows = self.kv.each_ref().map(|data| {
            let count = self.shape.iter().product::<usize>();
            let [a, b, c] = self.shape;
            if format == BF16 {
                let halves: Vec<_> = data.bytes.chunks(2).map(|two| bf16::from_le_bytes([two[0], two[1]])).collect();
                return shaped(View::from(&halves), &[a, b, c, head_dim]);
            }
            let dtype = if format == Fp8PerHead { DType::F8E4M3 } else { DType::U8 };
            shaped(View::from(&data.bytes).reinterpret(dtype).unwrap(), &[a, b, c, data.bytes.len() / count])
        });
        let scales = self.kv.each_ref().map(|data| match format {
            Fp8PerHead => context.copy(&data.head_scales).unwrap(),
            _ => context.copy(&data.headers).unwrap(),
        });
        // Entries that no position needs are bad.
        let count = self.lengths.len();
        let each = self.block_table.iter().map(Vec::len).max().unwrap_or(0);
        let entry = |at: usize| self.block_table[at / each].get(at % each).map_or(-7, |&page| page as i32);
        let positions: Vec<_> = self.lengths.iter().map(|&length| length as i64 - 1).collect();
        Tensors {
            setup: self.setup,
            rows,
            scales,
            block_table: shaped(View::from(&(0..count * each).map(entry).collect::<Vec<_>>()), &[count, each]),
            queries: shaped(
                floats(context, DType::BF16, &self.queries).view(),
                &[count, kv_heads * heads_per_kv, head_dim],
            ),
            positions: integers(context, if count.is_multiple_of(2) { DType::I32 } else { DType::I64 }, &positions),
        }
    }

    /// Compares each head by its norm.
    fn check(&self, context: &Context) {
        let splits = self.on(context).attention().run_in_splits(context, 3).unwrap();
        let [found, sums, statistics] = [&splits.output, &splits.sums, &splits.statistics].map(|t| to_f64(context, t));
        let Setup { head_dim, .. } = self.setup;
        // Rounding to BF16 moves an element by 2^-8 of it at most. The CPU rounds only the output. A GPU also rounds
        // the weights, and independent errors add in quadrature: sqrt(2) times that, and a little for F16 rows.
        let rounding = unit(DType::BF16) / 2.0;
        let tolerance = if context.device() == Device::Cpu { rounding } else { 1.5 * rounding };
        let heads = self.setup.kv_heads * self.setup.heads_per_kv;
        assert_eq!(splits.output.shape(), [self.lengths.len(), heads, head_dim]);
        for (row, (expected, log_sum_exp)) in self.reference().into_iter().enumerate() {
            let what = format!("row {row} of {:?}", self.setup);
            let found = &found[row * head_dim..][..head_dim];
            let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
            let error = norm(&mut found.iter().zip(&expected).map(|(a, b)| a - b));
            let size = norm(&mut expected.iter().copied());
            assert!(error <= tolerance * size, "{what}: off by {error} of {size}");

            let sequence = row / heads;
            let head = row % heads;
            let stats = |split: usize| [0, 1].map(|i| statistics[((2 * sequence + i) * 3 + split) * heads + head]);
            let sums = |split: usize| &sums[((sequence * 3 + split) * heads + head) * head_dim..][..head_dim];
            for split in usize::from(self.lengths[sequence] > 0)..3 {
                assert_eq!((stats(split), sums(split)), ([f32::MIN.into(), 0.0], &vec![0.0; head_dim][..]), "{what}");
            }
            if let [max, sum @ (0.5..)] = stats(0) {
                assert_close(&what, &[max + sum.ln()], &[log_sum_exp], 1e-3, 5e-3);
                assert_close(
                    &what,
                    &sums(0).iter().map(|value| value / sum).collect::<Vec<_>>(),
                    found,
                    rounding + 4.0 * unit(DType::F32),
                    1e-30,
                );
            } else {
                assert_eq!(self.lengths[sequence], 0, "{what}");
            }
        }
    }
}

struct Tensors {
    setup: Setup,
    rows: [Tensor; 2],
    scales: [Tensor; 2],
    block_table: Tensor,
    queries: Tensor,
    positions: Tensor,
}

impl Tensors {
    fn over<'a>(&'a self, [keys, values]: [View<'a>; 2]) -> Attention<'a> {
        let mut cache = KvCache::new(keys, values, self.setup.format);
        if self.setup.separate_scales || self.setup.format == Fp8PerHead {
            cache = cache.with_scales(&self.scales[0], &self.scales[1]);
        }
        let cache = self.setup.page_size.map_or(cache, |size| cache.with_pages(&self.block_table, size));
        Attention::new(&self.queries, cache, &self.positions)
    }

    fn attention(&self) -> Attention<'_> {
        self.over(self.rows.each_ref().map(Tensor::view))
    }
}

const SETUPS: [Setup; 6] = [
    PLAIN,
    Setup { format: Fp8, head_dim: 64, kv_heads: 3, heads_per_kv: 1, page_size: Some(16), ..PLAIN },
    Setup { format: Int4(4), heads_per_kv: 19, page_size: Some(21), ..PLAIN },
    Setup { format: Fp8, separate_scales: true, head_dim: 40, kv_heads: 2, heads_per_kv: 5, ..PLAIN },
    Setup { format: Fp8PerHead, head_dim: 64, kv_heads: 2, heads_per_kv: 2, page_size: Some(8), ..PLAIN },
    Setup { head_dim: 256, heads_per_kv: 3, ..PLAIN },
];

pub fn attention_matches_reference(context: &Context) {
    for setup in SETUPS {
        Problem::new(setup, &[1, 0, 17, 150]).check(context);
    }
}

pub fn attention_in_every_format(context: &Context) {
    let formats = [
        (BF16, false),
        (Fp8, false),
        (Fp8, true),
        (Fp8PerHead, false),
        (Int4(1), false),
        (Int4(8), false),
        (Int4(2), true),
    ];
    for (i, (format, separate_scales)) in formats.into_iter().enumerate() {
        for (j, head_dim) in [64, 128, 256].into_iter().enumerate() {
            let (kv_heads, heads_per_kv) = [(1, 8), (2, 12), (5, 1), (1, 33)][(i + j) % 4];
            for page_size in [None, Some([64, 1, 24][(i + j) % 3])] {
                let setup = Setup { format, separate_scales, head_dim, kv_heads, heads_per_kv, page_size, ..PLAIN };
                Problem::new(setup, &[700, 3, 0, 513, 64]).check(context);
            }
        }
    }
}

pub fn attention_over_long_and_many_sequences(context: &Context) {
    let mut random = fastrand::Rng::with_seed(1);
    let many: Vec<_> = (0..700).map(|i| if i == 345 { 5000 } else { random.usize(..40) }).collect();
    Problem::new(Setup { head_dim: 64, heads_per_kv: 2, page_size: Some(16), ..PLAIN }, &many).check(context);
    for format in [BF16, Int4(1)] {
        Problem::new(Setup { format, head_dim: 64, heads_per_kv: 2, page_size: Some(64), ..PLAIN }, &[5, 1 << 17])
            .check(context);
    }
}

/// Where lengths are alike, each sequence has blocks to itself. 9000 positions then make a tree of two levels.
pub fn attention_over_even_sequences(context: &Context) {
    for (format, lengths) in [(Fp8, &[9001, 8990][..]), (Int4(1), &[701, 0, 650, 1, 690])] {
        Problem::new(Setup { format, heads_per_kv: 3, ..PLAIN }, lengths).check(context);
    }
}

/// A GPU multiplies the probabilities by the values' scales in F16, which must suit scales of any size and order.
pub fn values_have_scales_of_any_size(context: &Context) {
    for (format, exponents) in [(Int4(1), [-20, -21, -20]), (Int4(1), [-9, 15, 2]), (Fp8, [14, -20, 15])] {
        let mut problem = Problem::new(Setup { format, ..PLAIN }, &[192]);
        let data = &mut problem.kv[1];
        let row_bytes = data.bytes.len() / 192;
        for (at, (bytes, values)) in data.bytes.chunks_mut(row_bytes).zip(data.values.chunks_mut(128)).enumerate() {
            let [scale, shift] = [0, 2].map(|i| f16::from_le_bytes([bytes[i], bytes[i + 1]]).to_f32());
            let new_scale = 2f32.powi(exponents[at / 64]) * if at % 3 == 0 { -1.0 } else { 1.0 };
            bytes[..4].copy_from_slice(&u32::from(f16::from_f32(new_scale).to_bits()).to_le_bytes());
            values.iter_mut().for_each(|value| *value = (*value - shift) / scale * new_scale);
        }
        problem.check(context);
    }
}

pub fn softmax_is_stable(context: &Context) {
    // Scores of about 10^30, of about -200, and of about zero.
    for (queries, offset) in [((-1e30, 1e30), 0.0), ((-8.0, -4.0), 3.0), ((-1e-30, 1e-30), 0.0)] {
        Problem::new(Setup { queries, offset, ..PLAIN }, &[70]).check(context);
    }
    for queries in [(-1e30, 1e30), (-1e-30, 1e-30)] {
        Problem::new(Setup { queries, ..SETUPS[4] }, &[70]).check(context);
    }
}

pub fn attention_keeps_nan(context: &Context) {
    for (setup, kv) in [(PLAIN, 0), (SETUPS[1], 0), (SETUPS[1], 1)] {
        let mut problem = Problem::new(setup, &[16]);
        problem.kv[kv].bytes[8..10].fill(255);
        assert!(to_f64(context, &problem.on(context).attention().run(context).unwrap())[4].is_nan());
    }
}

pub fn attention_reads_caches_with_gaps(context: &Context) {
    for setup in [PLAIN, Setup { page_size: None, ..SETUPS[1] }] {
        let tensors = Problem::new(setup, &[21, 35]).on(context);
        let expected = to_f64(context, &tensors.attention().run(context).unwrap());
        let [b, t, h, row] = tensors.rows[0].shape().try_into().unwrap();
        // Heads outermost, which is read in place, and elements outermost, which is copied.
        for strides in [[h * t * row, row, t * row, 1], [t * h, h, 1, b * t * h]] {
            let mut axes = [0, 1, 2, 3];
            axes.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
            fn strided<'a>(tensor: &'a Tensor, shape: [usize; 4], strides: [usize; 4]) -> View<'a> {
                // SAFETY: these are the tensor's own elements, in another order.
                unsafe {
                    View::from_raw_parts(tensor.view().as_ptr(), tensor.dtype(), tensor.device(), &shape, &strides)
                }
                .unwrap()
            }
            let shape = [b, t, h, row];
            let dense = [t * h * row, h * row, row, 1];
            let moved = tensors.rows.each_ref().map(|rows| {
                context.copy(strided(rows, axes.map(|axis| shape[axis]), axes.map(|axis| dense[axis]))).unwrap()
            });
            let found = tensors.over(moved.each_ref().map(|rows| strided(rows, shape, strides))).run(context).unwrap();
            assert_eq!(to_f64(context, &found), expected);
        }
    }
}

pub fn attention_refuses_bad_input(context: &Context) {
    let problem = Problem::new(SETUPS[1], &[20, 5]);
    let after = |change: &dyn Fn(&mut Tensors)| -> Result<Tensor> {
        let mut tensors = problem.on(context);
        change(&mut tensors);
        tensors.attention().run(context)
    };
    let positions = |values: [i64; 2]| after(&|t| t.positions = integers(context, DType::I64, &values));
    assert_error(positions([3, 32]), ErrorKind::OutOfBounds, &["attention", "seq_positions[1]", "31", "32"]);
    assert_error(positions([-2, 0]), ErrorKind::OutOfBounds, &["seq_positions[0]", "-2"]);
    assert_error(positions([3, 16]), ErrorKind::OutOfBounds, &["block_tables[3]", "-7"]);
    let zeros = |dtype, shape: &[usize]| context.zeros(dtype, shape).unwrap();
    let invalid =
        |change: &dyn Fn(&mut Tensors), parts: &[&str]| assert_error(after(change), ErrorKind::InvalidArgument, parts);
    invalid(&|t| t.queries = zeros(DType::BF16, &[2, 4, 64]), &["XQ", "[2, 4, 64]"]);
    invalid(&|t| t.queries = zeros(DType::F32, &[2, 3, 64]), &["XQ", "f32"]);
    invalid(&|t| t.positions = zeros(DType::I32, &[3]), &["seq_positions", "[3]"]);
    invalid(&|t| t.rows[1] = zeros(DType::U8, &[1, 32, 3, 68]), &["cache_V", "32"]);
    invalid(&|t| t.setup.page_size = Some(0), &["page_size", "0"]);
    invalid(&|t| t.setup.format = Int4(3), &["cache_K", "68"]);
    let tensors = problem.on(context);
    assert_error(tensors.attention().scale(f32::NAN).run(context), ErrorKind::InvalidArgument, &["qk_scale", "NaN"]);
    problem.check(context);
    for lengths in [&[][..], &[0, 0]] {
        Problem::new(PLAIN, lengths).check(context);
    }
}
