//! What a group that works computes.

use crate::ranks::{Host, Rank, TIMEOUT, together};
use cudarc::driver::sys;
use fbgemm_core::internal::validate::FLOATS;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_genai_comm::AllReduce;
use fbgemm_gpu::Stream;
use fbgemm_testkit::{assert_close, combinations, floats, rounded, to_f64, unit};
use std::ptr::null_mut;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    OneShot,
    TwoShot,
    /// Along this axis.
    Scatter(usize),
}

pub const KINDS: [Kind; 4] = [Kind::OneShot, Kind::TwoShot, Kind::Scatter(0), Kind::Scatter(1)];

/// A collective, with every rank's input.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    pub dtype: DType,
    pub shape: [usize; 2],
    pub ranks: usize,
    /// How many of the last axes the bias has, if there is one.
    pub bias_axes: Option<usize>,
    pub in_place: bool,
    /// Unused elements in front of each tensor, which misalign it.
    pub offset: usize,
    pub seed: u64,
}

/// One rank's tensors for a call.
pub struct Part {
    call: Call,
    source: Tensor,
    bias: Tensor,
    target: Tensor,
}

impl Call {
    pub fn plain(kind: Kind, dtype: DType, shape: [usize; 2], ranks: usize) -> Self {
        Self { kind, dtype, shape, ranks, bias_axes: None, in_place: false, offset: 0, seed: 0 }
    }

    fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn draw(&self, salt: usize, len: usize) -> Vec<f64> {
        let mut random = fastrand::Rng::with_seed(self.seed << 8 | salt as u64);
        (0..len).map(|_| rounded(self.dtype, 8.0 * random.f64() - 4.0)).collect()
    }

    fn bias_shape(&self) -> &[usize] {
        &self.shape[2 - self.bias_axes.unwrap_or(0)..]
    }

    fn bias(&self) -> Vec<f64> {
        self.draw(255, self.bias_shape().iter().product())
    }

    pub fn part(&self, context: &Context, rank: usize) -> Part {
        self.part_with(context, self.draw(rank, self.len()))
    }

    fn part_with(&self, context: &Context, source: Vec<f64>) -> Part {
        let tensor = |values: &[f64]| floats(context, self.dtype, &[&vec![7.0; self.offset], values].concat());
        let target = match self.kind {
            Kind::Scatter(_) => vec![9.0; self.len() / self.ranks],
            _ if self.in_place => source.clone(),
            _ => vec![9.0; self.len()],
        };
        Part { call: *self, source: tensor(&source), bias: tensor(&self.bias()), target: tensor(&target) }
    }

    pub fn parts(&self, ranks: &[Rank]) -> Vec<Part> {
        ranks.iter().map(|rank| self.part(&rank.context, rank.group.rank())).collect()
    }

    /// The reference: what each rank's target must hold.
    pub fn expected(&self) -> Vec<Vec<f64>> {
        let mut sums = vec![0.0; self.len()];
        for rank in 0..self.ranks {
            sums.iter_mut().zip(self.draw(rank, self.len())).for_each(|(sum, value)| *sum += value);
        }
        let Kind::Scatter(axis) = self.kind else {
            let bias = if self.bias_axes.is_some() { self.bias() } else { vec![0.0] };
            sums.iter_mut().zip(bias.iter().cycle()).for_each(|(sum, value)| *sum += value);
            return vec![sums; self.ranks];
        };
        let owner = |at: usize| [at / self.shape[1], at % self.shape[1]][axis] / (self.shape[axis] / self.ranks);
        let shard = |rank| (0..self.len()).filter(|&at| owner(at) == rank).map(|at| sums[at]).collect();
        (0..self.ranks).map(shard).collect()
    }

    /// One rounding to the type, after at most 8 in F32 of sums below 64.
    pub fn assert_near(&self, found: &[f64], expected: &[f64]) {
        assert_close(format_args!("{self:?}"), found, expected, unit(self.dtype) / 2.0, 9.0 * 2f64.powi(-19));
    }

    pub fn assert_right<'a>(&self, ranks: &[Rank], parts: impl IntoIterator<Item = &'a Part>) {
        let found: Vec<_> = ranks.iter().zip(parts).map(|(rank, part)| part.result(&rank.context)).collect();
        found.iter().zip(self.expected()).for_each(|(found, expected)| self.assert_near(found, &expected));
        let is_shared = !matches!(self.kind, Kind::Scatter(_));
        assert!(!is_shared || found.iter().all(|own| *own == found[0]), "the ranks' bits differ after {self:?}");
    }

    pub fn run_and_check(&self, ranks: &mut [Rank]) {
        let mut parts = self.parts(ranks);
        together(ranks, &mut parts, |rank, part| part.run(rank).unwrap());
        self.assert_right(ranks, &parts);
    }
}

impl Part {
    pub fn all_reduce(&mut self) -> Result<AllReduce<'_>> {
        let call = self.call;
        let offset = self.call.offset;
        let target = self.target.view_mut().slice(offset, call.len())?.reshape(&call.shape)?;
        let source = self.source.view().narrow(0, offset, call.len())?;
        let sum = if call.in_place { AllReduce::in_place(target) } else { AllReduce::new(source, target) };
        let bias = self.bias.view().narrow(0, offset, call.bias_shape().iter().product())?;
        Ok(if call.bias_axes.is_some() { sum.with_bias(bias.reshape(call.bias_shape())?) } else { sum })
    }

    pub fn enqueue(&mut self, Rank { context, group }: &mut Rank) -> Result<()> {
        let call = self.call;
        match call.kind {
            Kind::OneShot => group.one_shot_all_reduce(context, self.all_reduce()?),
            Kind::TwoShot => group.two_shot_all_reduce(context, self.all_reduce()?),
            Kind::Scatter(axis) => {
                let source = self.source.view().narrow(0, call.offset, call.len())?.reshape(&call.shape)?;
                let target = self.target.view_mut().slice(call.offset, call.len() / call.ranks)?;
                group.reduce_scatter(context, source, axis, target)
            }
        }
    }

    pub fn run(&mut self, rank: &mut Rank) -> Result<()> {
        self.enqueue(rank).and_then(|()| rank.context.check())
    }

    pub fn result(&self, context: &Context) -> Vec<f64> {
        let mut values = to_f64(context, &self.target);
        assert!(values.drain(..self.call.offset).all(|value| value == 7.0), "a write in front of the target");
        values
    }
}

/// `shape`, with the axis of a scatter made divisible.
fn divisible_shape(kind: Kind, mut shape: [usize; 2], ranks: usize) -> [usize; 2] {
    if let Kind::Scatter(axis) = kind {
        shape[axis] = shape[axis].next_multiple_of(ranks);
    }
    shape
}

pub fn match_the_reference(host: Host) {
    let shapes = [[0, 3], [1, 1], [3, 5], [2, 64], [7, 331]];
    let counts = [KINDS.len(), FLOATS.len(), shapes.len(), 4, 2, 2];
    // The smallest buffer makes many rounds of small tensors.
    for (count, bytes) in [(1, 8192), (2, 1 << 20), (3, 20_000), (4, 8192), (8, 1 << 18)] {
        let mut ranks = host.group(count, bytes, TIMEOUT);
        for (seed, choice) in combinations(&counts).into_iter().enumerate() {
            let [kind, dtype, shape, bias, in_place, offset] = choice[..] else { unreachable!() };
            let kind = KINDS[kind];
            let call = Call::plain(kind, FLOATS[dtype], divisible_shape(kind, shapes[shape], count), count);
            let bias_axes = bias.checked_sub(1);
            let in_place = in_place == 1;
            Call { bias_axes, in_place, offset, seed: seed as u64, ..call }.run_and_check(&mut ranks);
        }
    }
}

pub fn large(host: Host) {
    for (count, bytes, dtype) in [(2, 64 << 20, DType::F32), (4, 1 << 20, DType::F16), (8, 16 << 20, DType::BF16)] {
        let mut ranks = host.group(count, bytes, TIMEOUT);
        for kind in KINDS {
            let call = Call::plain(kind, dtype, [248, 8192], count);
            Call { bias_axes: Some(1), in_place: count == 4, ..call }.run_and_check(&mut ranks);
        }
    }
}

/// Terms of very different sizes, whose sum in F32 tells the order.
pub fn are_in_rank_order(host: Host) {
    let mut ranks = host.group(8, 1 << 18, TIMEOUT);
    let mut random = fastrand::Rng::with_seed(1);
    let mut term = || f64::from((random.f32() - 0.5) * 2f32.powi(random.i32(0..24)));
    let sources: Vec<Vec<f64>> = (0..8).map(|_| (0..512).map(|_| term()).collect()).collect();
    let sum = |order: [usize; 8]| -> Vec<f64> {
        (0..512).map(|at| order.iter().fold(0f32, |sum, &rank| sum + sources[rank][at] as f32).into()).collect()
    };
    let expected = sum([0, 1, 2, 3, 4, 5, 6, 7]);
    assert_ne!(expected, sum([0, 1, 2, 3, 4, 5, 7, 6]));
    for kind in [Kind::OneShot, Kind::TwoShot, Kind::Scatter(1)] {
        let call = Call::plain(kind, DType::F32, [1, 512], 8);
        let part = |(rank, source): (&Rank, &Vec<f64>)| call.part_with(&rank.context, source.clone());
        let mut parts: Vec<_> = ranks.iter().zip(&sources).map(part).collect();
        together(&mut ranks, &mut parts, |rank, part| part.run(rank).unwrap());
        for (number, (rank, part)) in ranks.iter().zip(&parts).enumerate() {
            let shard = if kind == Kind::Scatter(1) { &expected[64 * number..][..64] } else { &expected };
            assert_eq!(part.result(&rank.context), shard, "{kind:?}");
        }
    }
}

fn mixed_calls(count: usize, ranks: usize, longest: usize) -> Vec<Call> {
    let mut random = fastrand::Rng::with_seed(ranks as u64);
    let call = |seed| {
        let kind = KINDS[random.usize(..4)];
        let shape = [random.usize(1..9), random.usize(1..longest)];
        Call { seed, ..Call::plain(kind, FLOATS[random.usize(..3)], divisible_shape(kind, shape, ranks), ranks) }
    };
    (0..count as u64).map(call).collect()
}

fn parts_of_all(calls: &[Call], ranks: &[Rank]) -> Vec<Vec<Part>> {
    ranks.iter().map(|rank| calls.iter().map(|call| call.part(&rank.context, rank.group.rank())).collect()).collect()
}

/// Calls of all kinds and sizes with no wait between them, on ranks that take turns at falling behind.
pub fn follow_each_other(host: Host) {
    for count in [2, 4, 8] {
        let calls = if host.is_real() { mixed_calls(150, count, 6000) } else { mixed_calls(12, count, 200) };
        let mut ranks = host.group(count, 1 << 17, TIMEOUT);
        let mut parts = parts_of_all(&calls, &ranks);
        together(&mut ranks, &mut parts, |rank, parts| {
            for (index, part) in parts.iter_mut().enumerate() {
                if index % 11 == rank.group.rank() {
                    std::thread::sleep(Duration::from_millis(2));
                }
                part.enqueue(rank).unwrap();
            }
            rank.context.check().unwrap();
        });
        calls
            .iter()
            .enumerate()
            .for_each(|(index, call)| call.assert_right(&ranks, parts.iter().map(|own| &own[index])));
    }
}

/// A graph of three calls, replayed on new inputs, with other calls in between.
pub fn graphs_replay(host: Host) {
    for count in [2, 4, 8] {
        let mut calls: Vec<_> =
            KINDS[..3].iter().map(|&kind| Call::plain(kind, DType::BF16, [8, 9000], count)).collect();
        let mut ranks = host.group(count, 1 << 20, TIMEOUT);
        let mut parts = parts_of_all(&calls, &ranks);
        let capture = |(rank, parts): (&mut Rank, &mut Vec<Part>)| {
            let context = rank.context.clone();
            let mut graph = null_mut();
            let mut executable = null_mut();
            let _current = Stream::open(&context).unwrap();
            let stream = context.stream().0 as _;
            // SAFETY: the pointers are to locals.
            unsafe {
                sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
                    .result()
                    .unwrap();
                parts.iter_mut().for_each(|part| part.enqueue(rank).unwrap());
                sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
                sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
                sys::cuGraphUpload(executable, stream).result().unwrap();
            }
            executable as usize
        };
        let mut graphs: Vec<_> = ranks.iter_mut().zip(&mut parts).map(capture).collect();
        for (replay, between) in mixed_calls(5, count, 3000).into_iter().enumerate() {
            calls.iter_mut().for_each(|call| call.seed += 1 + replay as u64);
            for ((rank, own), fresh) in ranks.iter().zip(&mut parts).zip(parts_of_all(&calls, &ranks)) {
                own.iter_mut()
                    .zip(fresh)
                    .for_each(|(own, new)| rank.context.copy_into(&new.source, &mut own.source).unwrap());
            }
            together(&mut ranks, &mut graphs, |rank, graph| {
                let _current = Stream::open(&rank.context).unwrap();
                // SAFETY: the graph's tensors and group are alive.
                unsafe { sys::cuGraphLaunch(*graph as _, rank.context.stream().0 as _) }.result().unwrap();
                rank.context.check().unwrap();
            });
            calls
                .iter()
                .enumerate()
                .for_each(|(index, call)| call.assert_right(&ranks, parts.iter().map(|own| &own[index])));
            between.run_and_check(&mut ranks);
        }
    }
}
