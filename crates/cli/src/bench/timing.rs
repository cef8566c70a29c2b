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
struct LargeCopy {
    from: Tensor,
    to: Tensor,
}

impl LargeCopy {
    fn new(context: &Context, bytes: usize) -> Result<Self> {
        let pattern: Vec<_> = (0..1u32 << 18).map(|i| i.wrapping_mul(0x9E37_79B9) as i32).collect();
        let pattern = context.copy(&pattern)?;
        let len = bytes.next_multiple_of(1 << 20) / 4;
        let mut from = context.zeros(DType::I32, &[len])?;
        for first in (0..len).step_by(1 << 18) {
            context.copy_into(&pattern, from.view_mut().slice(first, 1 << 18)?)?;
        }
        Ok(Self { from, to: context.zeros(DType::I32, &[len])? })
    }

    fn run(&mut self, context: &Context) -> Result<()> {
        let Ok(from) = self.from.view().as_slice::<i32>() else {
            return Ok(context.copy_into(&self.from, &mut self.to)?);
        };
        let to = Shared(self.to.data::<i32>());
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
    flush: Option<LargeCopy>,
}

impl<'a> Clock<'a> {
    pub fn need(options: &Common) -> Need {
        Need::new(f64::from(options.bench_flush_gpu_cache_size) * 2e6, "--bench-flush-gpu-cache-size")
    }

    /// Measures the bandwidth, once it knows that the results have somewhere to go.
    pub fn new(context: &'a Context, options: &'a Common) -> Result<Self> {
        let trace = options.bench_export_trace.then(|| Path::new(&options.bench_trace_url));
        for (flag, path) in [("--plot", options.plot.as_deref()), ("--bench-trace-url", trace)] {
            path.map_or(Ok(()), |path| crate::guard::check_output(flag, path))?;
            let directory = path.and_then(Path::parent).filter(|directory| !directory.as_os_str().is_empty());
            ensure!(
                directory.is_none_or(Path::is_dir),
                "{flag} is in {}, which is not a directory",
                directory.unwrap_or(Path::new("")).display()
            );
        }
        let mut clock = Self { context, options, bandwidth: 0.0, origin: Instant::now(), flush: None };
        let on_cpu = context.device() == Device::Cpu;
        let bytes = if on_cpu { 1 << 28 } else { 1 << 30 };
        let calls = if on_cpu { 1 } else { 4 };
        let mut copy = LargeCopy::new(context, bytes)?;
        for _ in 0..6 {
            let (sample, ()) = clock.time(|| (0..calls).try_for_each(|_| copy.run(context)))?;
            clock.bandwidth = clock.bandwidth.max((2 * bytes * calls) as f64 / sample.seconds);
        }
        let flushed = options.bench_flush_gpu_cache_size as usize * 1_000_000;
        clock.flush = (flushed > 0).then(|| LargeCopy::new(context, flushed)).transpose()?;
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
            if let Some(flush) = &mut self.flush {
                flush.run(self.context)?;
            }
            let samples = iteration(self, number)?;
            if number >= warmup {
                for (of_phase, sample) in all.iter_mut().zip(samples) {
                    of_phase.push(sample);
                }
            }
        }
        Ok(all)
    }
}
