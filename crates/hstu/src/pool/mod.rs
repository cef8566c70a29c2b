//! Softmax attention of one query over each sequence.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::Attended;
use crate::attention::SoftmaxResults;
use crate::rows;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

const NAME: &str = "single_query_attention";

/// Softmax attention of one query over each sequence, which pools a history into one row.
///
/// It gives what [`Attention`](crate::Attention) gives for a softmax with one query for each sequence, but on a GPU it
/// runs at the speed of memory. An empty sequence gives zeros.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_hstu::Pool;
///
/// // Histories of two rows and of none. A query of zeros takes the mean.
/// let queries = View::from(&[0.0f32; 2]).reshape(&[2, 1, 1])?;
/// let history = View::from(&[2.0f32, 4.0]).reshape(&[2, 1, 1])?;
/// let context = Context::cpu();
/// let pooled = Pool::new(queries, history, &[0, 2, 2]).run(&context)?;
/// assert_eq!(context.to_vec::<f32>(&pooled.output)?, [3.0, 0.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "single_query_attention")]
#[must_use]
pub struct Pool<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: Option<View<'a>>,
    offsets: View<'a>,
    alpha: Option<f32>,
}

/// The gradients of the inputs of a [`Pool`], each of its input's shape and type.
#[derive(Debug)]
#[non_exhaustive]
pub struct PoolGradients {
    /// That of the queries.
    pub queries: Tensor,
    /// That of the keys, in both their roles if they are the values too.
    pub keys: Tensor,
    /// That of the values, if they were given.
    pub values: Option<Tensor>,
}

/// One checked call.
struct Job<'a> {
    pool: &'a Pool<'a>,
    offsets: Ints<'a>,
    alpha: f32,
    output_shape: [usize; 3],
}

impl<'a> Pool<'a> {
    /// `queries` is `[sequences, heads, dim]`, and `keys` is `[tokens, heads, dim]`. They are `BF16`, `F16` or `F32`,
    /// with a dim of at most 256. Sequence `b` has the tokens from `offsets[b]` to `offsets[b + 1]`.
    pub fn new(queries: impl Into<View<'a>>, keys: impl Into<View<'a>>, offsets: impl Into<View<'a>>) -> Self {
        Self { queries: queries.into(), keys: keys.into(), values: None, offsets: offsets.into(), alpha: None }
    }

    /// `[tokens, heads, value dim]`. The default is the keys, which are then read once.
    pub fn values(mut self, values: impl Into<View<'a>>) -> Self {
        self.values = Some(values.into());
        self
    }

    /// Multiplies the scores. The default is `1 / sqrt(dim)`.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.alpha = Some(alpha);
        self
    }

    /// The forward pass.
    ///
    /// # Errors
    /// If a type, shape or device does not suit the others, or the offsets fall or leave the keys.
    pub fn run(&self, context: &Context) -> Result<Attended> {
        Operator::run(context, NAME, |op| on_device!(forward(op, &self.check(op)?)))
    }

    /// The backward pass, from what [`Pool::run`] has given and the gradient of its output.
    ///
    /// # Errors
    /// As for the forward pass.
    pub fn backward<'b>(
        &self,
        context: &Context,
        attended: &Attended,
        output_gradient: impl Into<View<'b>>,
    ) -> Result<PoolGradients> {
        let missing = || Error::invalid("log_sums", "those of the softmax", "missing").during(NAME);
        let log_sums = attended.log_sums.as_ref().ok_or_else(missing)?;
        self.backward_of(context, attended.output.view(), log_sums.view(), output_gradient.into())
    }

    fn check(&self, op: &Operator<'_>) -> Result<Job<'_>> {
        let dtype = self.queries.dtype();
        let [sequences, heads, dim] = rows::extents(op, "q", &self.queries)?;
        let [tokens, ..] = rows::extents(op, "k", &self.keys)?;
        rows::require(op, "k", &self.keys, dtype, &[tokens, heads, dim])?;
        let values = self.values.as_ref().unwrap_or(&self.keys);
        let [.., value_dim] = rows::extents(op, "v", values)?;
        rows::require(op, "v", values, dtype, &[tokens, heads, value_dim])?;
        let offsets = Ints::vector(op, "offsets", self.offsets)?;
        offsets.require_len(sequences + 1)?;
        let alpha = rows::alpha(self.alpha, dim)?;
        Ok(Job { pool: self, offsets, alpha, output_shape: [sequences, heads, value_dim] })
    }
}

#[doc(hidden)]
impl Pool<'_> {
    pub fn backward_of(
        &self,
        context: &Context,
        output: View<'_>,
        log_sums: View<'_>,
        output_gradient: View<'_>,
    ) -> Result<PoolGradients> {
        Operator::run(context, NAME, |op| {
            let job = self.check(op)?;
            let shape = job.output_shape;
            rows::require(op, "output", &output, self.queries.dtype(), &shape)?;
            rows::require(op, "dout", &output_gradient, self.queries.dtype(), &shape)?;
            rows::require(op, "log_sums", &log_sums, DType::F32, &[shape[1], shape[0]])?;
            on_device!(backward(op, &job, SoftmaxResults { output, log_sums, log_sum_gradient: None }, output_gradient))
        })
    }
}
