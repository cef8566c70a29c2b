//! A task takes whole rows, and passes three times over each group of a row while that is in its cache.

use super::{DRAW_BITS, NormJob, Pitched};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::{Operator, random};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, load, sigmoid, store};
use std::ops::Range;

/// The fewest values that a task takes.
const TASK_ELEMENTS: usize = 1 << 14;
/// The most tasks of a backward pass, each of which has its own sums for the weight and the bias.
const MOST_TASKS: usize = 256;
const LANE_NUMBERS: [u32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

pub(super) fn forward(op: &Operator<'_>, job: &NormJob) -> Result<()> {
    let grain = TASK_ELEMENTS.div_ceil(job.width as usize);
    op.parallel_ranges(job.rows, grain, &|rows| dispatch(op, Band { job, rows, sums: None }));
    Ok(())
}

pub(super) fn backward(op: &Operator<'_>, job: &NormJob, weight: &Tensor, bias: &Tensor) -> Result<()> {
    let width = job.width as usize;
    let grain = TASK_ELEMENTS.div_ceil(width).max(job.rows.div_ceil(MOST_TASKS));
    let partial_sums = op.zeros(DType::F32, &[job.rows.div_ceil(grain), 2, width])?;
    let sums = Shared(partial_sums.data::<f32>());
    op.parallel_ranges(job.rows, grain, &|rows| {
        let sums = Some(sums.at(rows.start / grain * 2 * width));
        dispatch(op, Band { job, rows, sums });
    });
    let mut totals = vec![0.0; 2 * width];
    for sums in partial_sums.view().as_slice::<f32>()?.chunks_exact(2 * width) {
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    for (gradient, total) in [weight, bias].into_iter().zip(totals.chunks_exact(width)) {
        // SAFETY: both gradients are new, and have an element for each column.
        unsafe { gradient.data::<f32>().copy_from_nonoverlapping(total.as_ptr(), width) };
    }
    Ok(())
}

/// Rows of the job that no other task has.
struct Band<'a> {
    job: &'a NormJob,
    rows: Range<usize>,
    /// In the backward pass, this task's sums for each column of the weight and then of the bias.
    sums: Option<*mut f32>,
}

/// The `count` columns from `column` on of one of a band's rows. They are at most a vector, and lie in one group.
#[derive(Clone, Copy)]
struct Place<'a> {
    job: &'a NormJob,
    row: usize,
    column: usize,
    count: usize,
    /// The row's key for dropout.
    key: u64,
}

impl Place<'_> {
    /// `shift` is where the values' columns start in the matrix, which must be one of the job's.
    #[inline(always)]
    fn address(self, matrix: Pitched, shift: usize) -> *mut u8 {
        matrix.data.wrapping_add(self.row * matrix.pitch + (shift + self.column) * self.job.dtype.size())
    }

    #[inline(always)]
    fn read<V: Vector>(self, matrix: Pitched, shift: usize) -> V {
        // SAFETY: the job's matrices have the place's columns in each of their parts.
        unsafe { load(self.job.dtype, self.address(matrix, shift), self.count) }
    }

    #[inline(always)]
    fn write<V: Vector>(self, matrix: Pitched, shift: usize, value: V) {
        // SAFETY: as above, and the row is this task's.
        unsafe { store(value, self.job.dtype, self.address(matrix, shift), self.count) }
    }

    /// `vector` is the weight, the bias, or a task's sums for one of them.
    #[inline(always)]
    fn of_column<V: Vector>(self, vector: *const f32) -> V {
        // SAFETY: each of those has an element for each column.
        unsafe { load(DType::F32, vector.add(self.column).cast(), self.count) }
    }

    #[inline(always)]
    fn add_to<V: Vector>(self, sums: *mut f32, term: V) {
        // SAFETY: as above, and the sums are this task's.
        unsafe { store(self.of_column::<V>(sums) + term, DType::F32, sums.add(self.column).cast(), self.count) }
    }

    /// The values less their mean, and zero in any spare lanes.
    #[inline(always)]
    fn centered<V: Vector>(self, mean: f32) -> V {
        let centered = self.read::<V>(self.job.values, 0) - V::splat(mean);
        if self.count < V::LANES { centered.first(self.count) } else { centered }
    }

    /// Applies dropout to the part of the output that starts at `shift`. `gated_norm.cu` makes the same draws.
    #[inline(always)]
    fn dropped<V: Vector>(self, shift: usize, value: V) -> V {
        if self.job.seed.is_null() {
            return value;
        }
        // SAFETY: the array has a number for each lane.
        let lanes = unsafe { V::load_f32(LANE_NUMBERS.as_ptr().cast()) };
        let positions = lanes.bits_add(V::from_bits((shift + self.column) as u32));
        let mut bits = positions.bits_mul(V::from_bits(0x9E37_79B9)).bits_add(V::from_bits(self.key as u32));
        bits = bits.bits_xor(bits.bits_shift_right(16)).bits_mul(V::from_bits(0x85EB_CA6B));
        bits = bits.bits_xor(bits.bits_shift_right(13)).bits_xor(V::from_bits((self.key >> 32) as u32));
        let draws = bits.bits_mul(V::from_bits(0xC2B2_AE35)).bits_shift_right(32 - DRAW_BITS).bits_to_float();
        let is_kept = (draws - V::splat((self.job.threshold - 1) as f32)).clamp(0.0, 1.0);
        value * (is_kept * V::splat(self.job.kept_scale))
    }

    /// The gradient of the part of the output that starts at `shift`, before dropout.
    #[inline(always)]
    fn gradient<V: Vector>(self, shift: usize) -> V {
        self.dropped(shift, self.read(self.job.output, shift))
    }

    #[inline(always)]
    fn normed<V: Vector>(self, unit: V) -> V {
        unit.mul_add(self.of_column(self.job.weight), self.of_column(self.job.bias))
    }

    #[inline(always)]
    fn silu_of_gate<V: Vector>(self) -> V {
        if self.job.gate.data.is_null() {
            return V::splat(1.0);
        }
        let gate: V = self.read(self.job.gate, 0);
        gate * sigmoid(gate)
    }
}

/// One group of a row.
#[derive(Clone, Copy)]
struct Group<'a> {
    /// With the group's width as its count.
    whole: Place<'a>,
}

impl<'a> Group<'a> {
    #[inline(always)]
    fn places<V: Vector>(self) -> impl Iterator<Item = Place<'a>> {
        let Place { column, count, .. } = self.whole;
        let place = move |at: usize| Place { column: column + at, count: (count - at).min(V::LANES), ..self.whole };
        (0..count).step_by(V::LANES).map(place)
    }

    #[inline(always)]
    fn average<V: Vector>(self, sums: V) -> f32 {
        sums.sum() / self.whole.count as f32
    }

    #[inline(always)]
    fn mean<V: Vector>(self) -> f32 {
        let mut sums = V::splat(0.0);
        for place in self.places::<V>() {
            sums = sums + place.read(place.job.values, 0);
        }
        self.average(sums)
    }

    /// One over the deviation.
    #[inline(always)]
    fn scale<V: Vector>(self, squares: V) -> f32 {
        (self.average(squares) + self.whole.job.epsilon).sqrt().recip()
    }

    #[inline(always)]
    fn forward<V: Vector>(self) {
        let job = self.whole.job;
        let mean = self.mean::<V>();
        let mut squares = V::splat(0.0);
        for place in self.places::<V>() {
            let centered: V = place.centered(mean);
            squares = centered.mul_add(centered, squares);
        }
        let scale = V::splat(self.scale(squares));
        for place in self.places::<V>() {
            let silu: V = place.silu_of_gate();
            let gated = silu * place.normed(place.centered::<V>(mean) * scale);
            place.write(job.output, job.gated_column(), place.dropped(job.gated_column(), gated));
            if job.concat != 0 {
                let width = job.width as usize;
                place.write(job.output, 0, place.dropped(0, silu));
                place.write(job.output, width, place.dropped::<V>(width, place.read(job.values, 0)));
            }
        }
    }

    #[inline(always)]
    fn backward<V: Vector>(self, sums: *mut f32) {
        let job = self.whole.job;
        let width = job.width as usize;
        let mean = self.mean::<V>();
        let [mut squares, mut along_ones, mut along_values] = [V::splat(0.0); 3];
        for place in self.places::<V>() {
            let centered: V = place.centered(mean);
            let of_unit = place.gradient::<V>(job.gated_column()) * place.silu_of_gate() * place.of_column(job.weight);
            squares = centered.mul_add(centered, squares);
            along_ones = along_ones + of_unit;
            along_values = of_unit.mul_add(centered, along_values);
        }
        let scale = self.scale(squares);
        let offset = V::splat(self.average(along_ones));
        let slope = V::splat(self.average(along_values) * scale);
        for place in self.places::<V>() {
            let unit = place.centered::<V>(mean) * V::splat(scale);
            let of_gated: V = place.gradient(job.gated_column());
            let mut of_normed = of_gated;
            if !job.gate.data.is_null() {
                let gate: V = place.read(job.gate, 0);
                let sigmoid = sigmoid(gate);
                let mut of_silu = of_gated * place.normed(unit);
                if job.concat != 0 {
                    of_silu = of_silu + place.gradient(0);
                }
                let derivative = (gate * sigmoid).mul_add(V::splat(1.0) - sigmoid, sigmoid);
                place.write(job.gate_gradient, 0, of_silu * derivative);
                of_normed = of_gated * (gate * sigmoid);
            }
            place.add_to(sums, of_normed * unit);
            place.add_to(sums.wrapping_add(width), of_normed);
            let mut of_values = (of_normed * place.of_column(job.weight) - offset - unit * slope) * V::splat(scale);
            if job.concat != 0 {
                of_values = of_values + place.gradient(width);
            }
            place.write(job.values_gradient, 0, of_values);
        }
    }
}

impl Task for Band<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let job = self.job;
        // SAFETY: a seed that is there is one `i64` on the CPU.
        let seed = unsafe { job.seed.as_ref() }.copied().unwrap_or(0);
        let count = job.group_width as usize;
        for row in self.rows {
            let key = random::mix(random::murmur_finish(seed), row as u64);
            for column in (0..job.width as usize).step_by(count) {
                let group = Group { whole: Place { job, row, column, count, key } };
                match self.sums {
                    None => group.forward::<V>(),
                    Some(sums) => group.backward::<V>(sums),
                }
            }
        }
    }
}
