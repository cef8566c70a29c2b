//! What goes into an expert's layers.

use fbgemm_core::internal::validate::FLOATS;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_genai_quantize::internal::{Source, Step};
use fbgemm_genai_quantize::{Granularity, Quantized, Quantizer};

/// Rows of F32, F16 or BF16 that are computed in `f32` as they are written or quantized, in one pass.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_genai_moe::Tokens;
///
/// let context = Context::cpu();
/// let values = View::from(&[10.0f32, 20.0]).reshape(&[2, 1])?;
/// let scores = View::from(&[0.5f32, 0.0, 0.0, 0.25]).reshape(&[2, 2])?;
/// let rows = Tokens::gathered(values, &[1, 0], &[1, 0], scores).run(&context)?;
/// assert_eq!(context.to_vec::<f32>(&rows)?, [5.0, 5.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Tokens<'a> {
    name: &'static str,
    source: Source<'a>,
}

impl<'a> Tokens<'a> {
    /// Row `i` is `values[tokens[i]] * scores[tokens[i], experts[i]]`.
    pub fn gathered(
        values: impl Into<View<'a>>,
        tokens: impl Into<View<'a>>,
        experts: impl Into<View<'a>>,
        scores: impl Into<View<'a>>,
    ) -> Self {
        let step = Step::Gather { tokens: tokens.into(), experts: experts.into(), scores: scores.into() };
        Self { name: "gather_scaled", source: Source { step, ..Source::new(values) } }
    }

    /// `silu(values) * gate`, where `silu(x)` is `x / (1 + exp(-x))`.
    #[doc(alias = "silu_mul", alias = "SwiGLU")]
    pub fn gated(values: impl Into<View<'a>>, gate: impl Into<View<'a>>) -> Self {
        Self { name: "silu_mul", source: Source { step: Step::Gate(gate.into()), ..Source::new(values) } }
    }

    /// The rows from `count[0]` on are zero, and nothing is read for them. It is read on the device.
    pub fn valid_count(self, count: impl Into<View<'a>>) -> Self {
        Self { source: Source { valid: Some(count.into()), ..self.source }, ..self }
    }

    /// The rows, in the type of the values.
    ///
    /// # Errors
    /// If an index is outside the scores.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        // For another type, the quantizer refuses the input.
        let dtype = self.source.values.dtype();
        let dtype = if FLOATS.contains(&dtype) { dtype } else { DType::F32 };
        Ok(Quantizer::times(dtype, 1.0).named(self.name).run_on(context, &self.source)?.codes)
    }

    /// The rows as E4M3, with a scale each. `bound` is as for [`Quantizer::upper_bound`].
    pub fn quantize(&self, context: &Context, bound: Option<View<'_>>) -> Result<Quantized> {
        let quantizer = Quantizer::fp8_by_reciprocal(Granularity::Row).named(self.name);
        bound.map_or(quantizer, |bound| quantizer.upper_bound(bound)).run_on(context, &self.source)
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Tokens<'a> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}
