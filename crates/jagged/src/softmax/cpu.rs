//! A task takes the segments that start in its share of the rows. It goes down a strip of columns once for each step,
//! with the strip's maxima and sums on the stack.

use super::Job;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::{Task, Vector, dispatch, exponential, load, store};

/// The elements that a task takes.
const TASK_ELEMENTS: usize = 1 << 15;
/// The vectors in a row of a strip.
const STRIP: usize = 32;

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let offsets = job.offsets.checked(op)?;
    let dtype = job.values.dtype();
    let width = job.width;
    let result = Shared(job.result.data::<u8>());
    let pitch = width * dtype.size();
    // SAFETY: the result is new, and has the offsets' rows.
    unsafe { offsets.zero_outside(result.0, pitch) };
    op.parallel_ranges(
        if width == 0 { 0 } else { job.offsets.rows },
        TASK_ELEMENTS.div_ceil(width.max(1)),
        &|task_rows| {
            let segments =
                (offsets.segment_at(task_rows.start)..offsets.segments()).map(|segment| offsets.range(segment));
            for segment in segments
                .take_while(|segment| segment.start < task_rows.end)
                .filter(|segment| segment.start >= task_rows.start)
            {
                let at = segment.start * pitch;
                let rows = segment.len().min(job.max_length);
                let values = job.values.as_ptr().wrapping_add(at);
                let gradient = job.gradient.unwrap_or(job.values).as_ptr().wrapping_add(at);
                let backward = job.gradient.is_some();
                dispatch(op, Segment { values, gradient, result: result.at(at), rows, width, dtype, backward });
                // SAFETY: checked segments are disjoint rows of the result.
                unsafe { result.at(at + rows * pitch).write_bytes(0, (segment.len() - rows) * pitch) };
            }
        },
    );
    Ok(())
}

/// Each address has `rows` rows of `width` elements, and those of the result are this task's alone.
struct Segment {
    values: *const u8,
    gradient: *const u8,
    result: *mut u8,
    rows: usize,
    width: usize,
    dtype: DType,
    backward: bool,
}

impl Segment {
    /// Calls `each` with the number, byte and remaining columns of every vector of the strip from `first` on.
    #[inline(always)]
    fn for_each_vector<V: Vector>(&self, size: usize, first: usize, mut each: impl FnMut(usize, usize, usize)) {
        let columns = (self.width - first).min(STRIP * V::LANES);
        for row in 0..self.rows {
            let start = (row * self.width + first) * size;
            for vector in 0..columns / V::LANES {
                each(vector % STRIP, start + vector * V::LANES * size, V::LANES);
            }
            if !columns.is_multiple_of(V::LANES) {
                each(columns / V::LANES % STRIP, start + columns / V::LANES * V::LANES * size, columns % V::LANES);
            }
        }
    }

    #[inline(always)]
    fn run_as<V: Vector>(&self, dtype: DType) {
        // SAFETY: `for_each_vector` gives bytes and counts inside the rows, which all three addresses have.
        let read = unsafe {
            #[inline(always)]
            |from: *const u8, byte: usize, count: usize| load::<V>(dtype, from.add(byte), count)
        };
        // SAFETY: as above.
        let write = unsafe {
            #[inline(always)]
            |value: V, byte: usize, count: usize| store(value, dtype, self.result.add(byte), count)
        };
        for first in (0..self.width).step_by(STRIP * V::LANES) {
            macro_rules! for_each_vector {
                (|$vector:ident, $byte:ident, $count:ident| $body:expr) => {
                    self.for_each_vector::<V>(
                        dtype.size(),
                        first,
                        #[inline(always)]
                        |$vector, $byte, $count| $body,
                    )
                };
            }
            let x = self.values;
            let g = self.gradient;
            let mut sums = [V::splat(0.0); STRIP];
            if self.backward {
                for_each_vector!(|v, at, n| sums[v] = read(x, at, n).mul_add(read(g, at, n), sums[v]));
                for_each_vector!(|v, at, n| write(read(x, at, n) * (read(g, at, n) - sums[v]), at, n));
                continue;
            }
            // The lowest finite number, so that minus infinity gives zero.
            let mut maxima = [V::splat(f32::MIN); STRIP];
            for_each_vector!(|v, at, n| maxima[v] = maxima[v].max(read(x, at, n)));
            for_each_vector!(|v, at, n| {
                let weight = exponential(read(x, at, n) - maxima[v]);
                sums[v] = sums[v] + weight;
                if dtype == DType::F32 {
                    write(weight, at, n);
                }
            });
            for sum in sums.iter_mut().take((self.width - first).div_ceil(V::LANES)) {
                *sum = V::splat(1.0) / *sum;
            }
            // A narrower type would round the weights twice, so they are worked out again.
            for_each_vector!(|v, at, n| match dtype {
                DType::F32 => write(read(self.result, at, n) * sums[v], at, n),
                _ => write(exponential(read(x, at, n) - maxima[v]) * sums[v], at, n),
            });
        }
    }
}

impl Task for Segment {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        match self.dtype {
            DType::F16 => self.run_as::<V>(DType::F16),
            DType::BF16 => self.run_as::<V>(DType::BF16),
            _ => self.run_as::<V>(DType::F32),
        }
    }
}
