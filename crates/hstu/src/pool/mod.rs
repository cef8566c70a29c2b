//! Softmax attention of one query over each sequence.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::Attended;
use crate::rows::{self, Copies, Rows};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

const NAME: &str = "single_query_attention";

/// Softmax attention of one query over each sequence, which pools a history into one row.
///
/// It gives what [`Attention`](crate::Attention) gives for a softmax with one query for each sequence, but it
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

/// The tensors of a call, which the CPU loop and the kernels take. A forward pass has no gradients.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct PoolOperands {
    queries: Rows,
    keys: Rows,
    values: Rows,
    output: Rows,
    output_gradient: Rows,
    query_gradient: Rows,
    key_gradient: Rows,
    value_gradient: Rows,
    /// `[heads, sequences]`.
    log_sums: *mut f32,
    alpha: f32,
    heads: u32,
    dtype: DType,
    /// Whether the keys are the values too. Those then have no gradient of their own.
    tied: bool,
}

impl PoolOperands {
    fn is_backward(&self) -> bool {
        !self.output_gradient.data.is_null()
    }

    fn output_shape(&self) -> [usize; 3] {
        [self.queries.tokens, self.heads, self.values.dim].map(|extent| extent as usize)
    }
}

/// One checked call. The operands' addresses last as long as it does.
struct Job<'a> {
    operands: PoolOperands,
    offsets: Ints<'a>,
    copies: Copies,
}

// SAFETY: the addresses stand for shared borrows of plain numbers, and for results whose rows the threads divide.
unsafe impl Sync for Job<'_> {}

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
        Operator::run(context, NAME, |op| {
            let mut job = self.check(op)?;
            let shape = job.operands.output_shape();
            // SAFETY: both back ends write every element, or fail.
            let (output, log_sums) =
                unsafe { (op.uninit(job.operands.dtype, &shape)?, op.uninit(DType::F32, &[shape[1], shape[0]])?) };
            job.operands.output = Rows::of(&output.view());
            job.operands.log_sums = log_sums.data();
            on_device!(run(op, &job))?;
            Ok(Attended { output, log_sums: Some(log_sums) })
        })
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
        let mut copies = Copies::default();
        let keys = copies.rows(op, self.keys)?;
        let operands = PoolOperands {
            queries: copies.rows(op, self.queries)?,
            keys,
            values: self.values.map_or(Ok(keys), |values| copies.rows(op, values))?,
            output: Rows::NONE,
            output_gradient: Rows::NONE,
            query_gradient: Rows::NONE,
            key_gradient: Rows::NONE,
            value_gradient: Rows::NONE,
            log_sums: std::ptr::null_mut(),
            alpha: rows::alpha(self.alpha, dim)?,
            heads: heads as u32,
            dtype,
            tied: self.values.is_none(),
        };
        Ok(Job { operands, offsets, copies })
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
            let mut job = self.check(op)?;
            let shape = job.operands.output_shape();
            rows::require(op, "output", &output, self.queries.dtype(), &shape)?;
            rows::require(op, "dout", &output_gradient, self.queries.dtype(), &shape)?;
            rows::require(op, "log_sums", &log_sums, DType::F32, &[shape[1], shape[0]])?;
            let log_sums = Dense::new(op, log_sums)?;
            // SAFETY: both back ends write every element, or fail.
            let like = |input: View<'_>| unsafe { op.uninit(input.dtype(), input.shape()) };
            let queries = like(self.queries)?;
            let keys = like(self.keys)?;
            let values = self.values.map(like).transpose()?;
            job.operands = PoolOperands {
                output: job.copies.rows(op, output)?,
                output_gradient: job.copies.rows(op, output_gradient)?,
                query_gradient: Rows::of(&queries.view()),
                key_gradient: Rows::of(&keys.view()),
                value_gradient: values.as_ref().map_or(Rows::NONE, |values| Rows::of(&values.view())),
                log_sums: log_sums.view().as_ptr().cast_mut().cast(),
                ..job.operands
            };
            on_device!(run(op, &job))?;
            Ok(PoolGradients { queries, keys, values })
        })
    }
}
