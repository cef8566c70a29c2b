//! The entries of the backward pass.

#[cfg(feature = "gpu")]
use super::gpu;
use super::problem::{Bias, Score};
use super::{Attended, Attention, Job, cpu};
use crate::rows::{self, Rows};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;

/// The gradients of the inputs, each of its input's shape and type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// That of the queries.
    pub queries: Tensor,
    /// That of the keys.
    pub keys: Tensor,
    /// That of the values.
    pub values: Tensor,
    /// That of a [learned bias](Attention::learned_bias).
    pub bias: Option<Tensor>,
}

/// What the backward pass of a softmax needs of the forward pass.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct SoftmaxResults<'a> {
    pub output: View<'a>,
    pub log_sums: View<'a>,
    pub log_sum_gradient: Option<View<'a>>,
}

impl Attended {
    fn softmax_results(&self) -> Option<SoftmaxResults<'_>> {
        let log_sums = self.log_sums.as_ref()?.view();
        Some(SoftmaxResults { output: self.output.view(), log_sums, log_sum_gradient: None })
    }
}

impl Attention<'_> {
    /// The backward pass, from what [`Attention::run`] has given and the gradient of its output.
    ///
    /// # Errors
    /// As for the forward pass, and if there are pages.
    #[doc(alias = "hstu_varlen_bwd_80", alias = "hstu_varlen_bwd_90")]
    pub fn backward<'b>(
        &self,
        context: &Context,
        attended: &Attended,
        output_gradient: impl Into<View<'b>>,
    ) -> Result<Gradients> {
        self.backward_of(context, attended.softmax_results(), output_gradient.into())
    }

    /// As [`Attention::backward`], for queries, keys and values that are columns of one matrix. Their gradients go into
    /// `matrix`, from the three `columns` on, and its other columns stay as they are. Returns the gradient of a learned bias.
    ///
    /// # Errors
    /// Also if the matrix does not have a row for each token, or the gradients do not fit it side by side.
    pub fn backward_into<'b>(
        &self,
        context: &Context,
        attended: &Attended,
        output_gradient: impl Into<View<'b>>,
        matrix: impl Into<ViewMut<'b>>,
        columns: [usize; 3],
    ) -> Result<Option<Tensor>> {
        let matrix = matrix.into().into_view();
        let slice = |input: &View<'_>, name, column| {
            let [tokens, width] = validate::axes("matrix", &matrix)?;
            let [_, heads, dim] = validate::axes(name, input)?;
            let data = matrix.narrow(1, column, heads * dim)?.as_ptr();
            let shape = [tokens, heads, dim];
            // SAFETY: these are the elements that `narrow` has found in the matrix, which is contiguous.
            unsafe { View::from_raw_parts(data, matrix.dtype(), matrix.device(), &shape, &[width, dim, 1]) }
        };
        validate::named(self.names.operator, || {
            let destinations = [
                slice(&self.queries, "q", columns[0])?,
                slice(&self.keys, "k", columns[1])?,
                slice(&self.values, "v", columns[2])?,
            ];
            // SAFETY: the matrix is borrowed exclusively.
            unsafe { self.backward_through(context, attended.softmax_results(), output_gradient.into(), destinations) }
        })
    }
}

#[doc(hidden)]
impl Attention<'_> {
    pub fn backward_of(
        &self,
        context: &Context,
        softmax: Option<SoftmaxResults<'_>>,
        output_gradient: View<'_>,
    ) -> Result<Gradients> {
        Operator::run(context, self.names.operator, |op| {
            let job = self.check(op)?;
            // SAFETY: both back ends write every element, and nothing else has these tensors.
            unsafe {
                let queries = op.uninit(job.problem.dtype, self.queries.shape())?;
                let keys = op.uninit(job.problem.dtype, self.keys.shape())?;
                let values = op.uninit(job.problem.dtype, self.values.shape())?;
                let destinations = [&queries, &keys, &values].map(|tensor| Rows::of(&tensor.view()));
                let bias = self.write_gradients(op, job, softmax, output_gradient, destinations)?;
                Ok(Gradients { queries, keys, values, bias })
            }
        })
    }

    /// Writes the gradients of the queries, keys and values through three views, and returns that of a learned bias.
    /// It checks that no destination overlaps itself, another one, the queries, keys or values, or `output_gradient`.
    ///
    /// # Safety
    /// The destinations must be writable and apart from all other inputs, and nothing else may be using them.
    pub unsafe fn backward_through(
        &self,
        context: &Context,
        softmax: Option<SoftmaxResults<'_>>,
        output_gradient: View<'_>,
        destinations: [View<'_>; 3],
    ) -> Result<Option<Tensor>> {
        Operator::run(context, self.names.operator, |op| {
            let job = self.check(op)?;
            let inputs = [("q", self.queries), ("k", self.keys), ("v", self.values), ("dout", output_gradient)];
            let written = [("dq", destinations[0]), ("dk", destinations[1]), ("dv", destinations[2])];
            for (at, (name, destination)) in written.iter().enumerate() {
                rows::require(op, name, destination, job.problem.dtype, inputs[at].1.shape())?;
                if !rows::has_contiguous_rows(destination) || repeats_elements(destination) {
                    let found = format_args!("strided by {:?}", destination.strides());
                    return Err(Error::invalid(name, "free of repeats, and contiguous along its last axis", found));
                }
                if let Some((other, _)) =
                    written[..at].iter().chain(&inputs).find(|(_, view)| overlap(destination, view))
                {
                    let sentence = format_args!("`{other}` overlaps `{name}` in memory, which the operator writes");
                    return Err(Error::bad_argument(name, sentence));
                }
            }
            // SAFETY: the caller's promise, and the checks above.
            unsafe { self.write_gradients(op, job, softmax, output_gradient, destinations.each_ref().map(Rows::of)) }
        })
    }

    /// # Safety
    /// The destinations must have the inputs' shapes and type, and be this call's alone to write.
    unsafe fn write_gradients(
        &self,
        op: &Operator<'_>,
        mut job: Job<'_>,
        softmax: Option<SoftmaxResults<'_>>,
        output_gradient: View<'_>,
        destinations: [Rows; 3],
    ) -> Result<Option<Tensor>> {
        if self.pages.is_some() {
            return Err(Error::bad_argument("kv_cache", "`kv_cache` is given, but pages have no backward pass"));
        }
        let problem = &mut job.problem;
        let dtype = problem.dtype;
        let shape = self.output_shape();
        rows::require(op, "dout", &output_gradient, dtype, &shape)?;
        problem.output_gradient = job.copies.rows(op, output_gradient)?;
        [problem.query_gradient, problem.key_gradient, problem.value_gradient] = destinations;

        let statistics = |name, view| {
            rows::require(op, name, &view, DType::F32, &[shape[1], shape[0]])?;
            Dense::new(op, view)
        };
        let log_sums;
        let log_sum_gradient;
        if self.score == Score::Softmax {
            let softmax = softmax.ok_or_else(|| Error::invalid("log_sums", "those of the softmax", "missing"))?;
            rows::require(op, "output", &softmax.output, dtype, &shape)?;
            problem.output = job.copies.rows(op, softmax.output)?;
            log_sums = statistics("log_sums", softmax.log_sums)?;
            problem.log_sums = log_sums.view().as_ptr().cast_mut().cast();
            if let Some(gradient) = softmax.log_sum_gradient {
                log_sum_gradient = statistics("log_sum_gradient", gradient)?;
                problem.log_sum_gradient = log_sum_gradient.view().as_ptr().cast();
            }
        }

        let Some(bias) = self.bias.filter(|_| self.learns_bias) else {
            return on_device!(run(op, &job)).map(|()| None);
        };
        let [sequences, own_heads, rows, columns] = validate::axes(self.names.bias, &bias)?;
        let of_each_head = op.zeros(dtype, &[sequences, shape[1], rows, columns])?;
        problem.bias_gradient = Bias::of(&of_each_head.view());
        on_device!(run(op, &job))?;
        if own_heads == shape[1] {
            return Ok(Some(of_each_head));
        }
        // SAFETY: both back ends write every element.
        let sum = unsafe { op.uninit(dtype, bias.shape())? };
        on_device!(sum_heads(op, &of_each_head, &sum))?;
        Ok(Some(sum))
    }
}

/// The bytes that a view's axes from `first` on reach over.
fn reach(view: &View<'_>, first: usize) -> usize {
    let axes = view.shape().iter().zip(view.strides()).skip(first);
    (1 + axes.map(|(extent, stride)| (extent - 1) * stride).sum::<usize>()) * view.dtype().size()
}

/// Whether two positions of a view may be one element.
fn repeats_elements(view: &View<'_>) -> bool {
    let mut axes: Vec<_> = view.strides().iter().zip(view.shape()).filter(|(_, extent)| **extent > 1).collect();
    axes.sort();
    let step =
        |reach: usize, (stride, extent): (&usize, &usize)| (*stride >= reach).then(|| reach + (extent - 1) * stride);
    !view.is_empty() && axes.into_iter().try_fold(1, step).is_none()
}

/// Whether two views may share an element. Slices of one tensor, whose tokens or heads interleave, do not.
fn overlap(a: &View<'_>, b: &View<'_>) -> bool {
    if a.is_empty() || b.is_empty() {
        return false;
    }
    let (low, high) = if a.as_ptr() <= b.as_ptr() { (a, b) } else { (b, a) };
    let mut distance = high.as_ptr().addr() - low.as_ptr().addr();
    for axis in 0..low.shape().len().min(high.shape().len()) {
        if distance >= reach(low, axis) {
            return false;
        }
        if low.shape()[axis] == 1 && high.shape()[axis] == 1 {
            continue;
        }
        // With one pitch, the question is the same for a single step along this axis, if both stay inside that.
        let pitch = low.strides()[axis] * low.dtype().size();
        if pitch == 0 || pitch != high.strides()[axis] * high.dtype().size() {
            return true;
        }
        distance %= pitch;
        if reach(low, axis + 1).max(distance + reach(high, axis + 1)) > pitch {
            return true;
        }
    }
    distance < low.dtype().size()
}
