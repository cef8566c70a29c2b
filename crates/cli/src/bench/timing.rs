//! The clock.

use super::Common;
use super::memory::Need;
use anyhow::{Result, ensure};
use fbgemm::{Context, DType, Device, Tensor};
use fbgemm_core::internal::backend::Shared;
use std::path::Path;
use std::time::Instant;

/// The start and the length of a timed call, in seconds.
#[derive(Clone, Copy)]
pub struct Sample {
    pub start: f64,
    pub seconds: f64,
}

/// Two buffers, and a copy between them on all threads.
struct Copy(Tensor, Tensor);

impl Copy {
    fn new(context: &Context, bytes: usize) -> Result<Self> {
        let stage: Vec<_> = (0..1u32 << 18).map(|at| at.wrapping_mul(0x9E37_79B9) as i32).collect();
        let stage = context.copy(&stage)?;
        let len = bytes.next_multiple_of(1 << 20) / 4;
        let mut from = context.zeros(DType::I32, &[len])?;
        (0..len)
            .step_by(1 << 18)
            .try_for_each(|first| context.copy_into(&stage, from.view_mut().slice(first, 1 << 18)?))?;
        Ok(Self(from, context.zeros(DType::I32, &[len])?))
    }

    fn run(&mut self, context: &Context) -> Result<()> {
        let Ok(from) = self.0.view().as_slice::<i32>() else { return Ok(context.copy_into(&self.0, &mut self.1)?) };
        let to = Shared(self.1.data::<i32>());
        context.parallel_ranges(from.len(), from.len().div_ceil(context.threads()), &|range| {
            // SAFETY: the ranges are disjoint and inside both tensors.
            unsafe { to.at(range.start).copy_from_nonoverlapping(from[range.clone()].as_ptr(), range.len()) }
        });
        Ok(())
    }
}

pub struct Clock<'a> {
    pub context: &'a Context,
    pub options: &'a Common,
    /// Bytes read plus bytes written per second, by a large copy.
    pub bandwidth: f64,
    origin: Instant,
    flush: Option<Copy>,
}

impl<'a> Clock<'a> {
    pub fn need(options: &Common) -> Need {
        Need(f64::from(options.bench_flush_gpu_cache_size) * 2e6, "--bench-flush-gpu-cache-size".to_owned())
    }

    /// Measures the bandwidth, once it knows that the results have somewhere to go.
    pub fn new(context: &'a Context, options: &'a Common) -> Result<Self> {
        let trace = options.bench_export_trace.then(|| Path::new(&options.bench_trace_url));
        for (flag, path) in [("--plot", options.plot.as_deref()), ("--bench-trace-url", trace)] {
            let folder = path.and_then(Path::parent).filter(|folder| !folder.as_os_str().is_empty());
            ensure!(
                folder.is_none_or(Path::is_dir),
                "{flag} is in {}, which is no folder",
                folder.unwrap_or(Path::new("")).display()
            );
        }
        let mut clock = Self { context, options, bandwidth: 0.0, origin: Instant::now(), flush: None };
        let (bytes, calls) = if context.device() == Device::Cpu { (1 << 28, 1) } else { (1 << 30, 4) };
        let mut copy = Copy::new(context, bytes)?;
        for _ in 0..6 {
            let (sample, ()) = clock.time(|| (0..calls).try_for_each(|_| copy.run(context)))?;
            clock.bandwidth = clock.bandwidth.max((2 * bytes * calls) as f64 / sample.seconds);
        }
        let flushed = options.bench_flush_gpu_cache_size as usize * 1_000_000;
        clock.flush = (flushed > 0).then(|| Copy::new(context, flushed)).transpose()?;
        Ok(clock)
    }

    /// The time from an idle device to the end of the work that `call` gives it.
    pub fn time<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<(Sample, T)> {
        self.context.check()?;
        let start = self.origin.elapsed().as_secs_f64();
        let result = call()?;
        self.context.check()?;
        Ok((Sample { start, seconds: self.origin.elapsed().as_secs_f64() - start }, result))
    }

    /// The samples of `N` phases, which `iteration` takes given its number, without those of the warm-up.
    pub fn repeat<const N: usize>(
        &mut self,
        mut iteration: impl FnMut(&Self, usize) -> Result<[Sample; N]>,
    ) -> Result<[Vec<Sample>; N]> {
        let warmup = self.options.bench_warmup_iterations as usize;
        let mut all = [const { Vec::new() }; N];
        for number in 0..warmup + self.options.bench_iterations as usize {
            self.flush.as_mut().map_or(Ok(()), |copy| copy.run(self.context))?;
            let samples = iteration(self, number)?;
            all.iter_mut().zip(samples).filter(|_| number >= warmup).for_each(|(own, sample)| own.push(sample));
        }
        Ok(all)
    }
}
