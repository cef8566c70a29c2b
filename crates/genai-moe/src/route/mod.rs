//! Choosing experts for tokens.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::indexed::ValidCount;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;
use std::ops::Range;

/// Top-k routing: chooses the experts with the highest scores for each token, and lists the choices by expert.
///
/// Of equal scores the lower expert wins, and NaN loses to everything. An expert's tokens stay in order.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_genai_moe::Router;
///
/// let context = Context::cpu();
/// let scores = View::from(&[0.1f32, 0.5, 0.4, 0.6, 0.3, 0.1]).reshape(&[2, 3])?;
/// let routes = Router::new(scores).top(2).run(&context)?;
/// assert_eq!(context.to_vec::<i32>(&routes.experts)?, [0, 1, 1, 2]);
/// assert_eq!(context.to_vec::<i32>(&routes.tokens)?, [1, 0, 1, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "index_shuffling")]
pub struct Router<'a> {
    scores: View<'a>,
    top_k: usize,
    experts: Option<Range<usize>>,
    valid: Option<View<'a>>,
}

/// What a [`Router`] gives, as `i32`. Both lists have room for every choice, and are zero after those that were kept.
#[derive(Debug)]
#[non_exhaustive]
pub struct Routes {
    /// The number of tokens for each expert, then that of all tokens, then that of the choices that were kept.
    pub counts: Tensor,
    /// The expert of each choice, counted from the first that is kept.
    pub experts: Tensor,
    /// The token of each choice.
    pub tokens: Tensor,
}

struct CheckedRouter<'a> {
    /// `[tokens, experts]`
    scores: View<'a>,
    tokens: usize,
    experts: usize,
    top_k: usize,
    kept: Range<usize>,
    valid: ValidCount<'a>,
}

impl<'a> Router<'a> {
    /// `scores` is `[tokens, experts]`, with any strides. Each token gets one expert.
    pub fn new(scores: impl Into<View<'a>>) -> Self {
        Self { scores: scores.into(), top_k: 1, experts: None, valid: None }
    }

    /// Gives each token this many experts.
    #[doc(alias = "top_k")]
    pub fn top(self, top: usize) -> Self {
        Self { top_k: top, ..self }
    }

    /// Keeps only the choices of these experts.
    pub fn experts(self, experts: Range<usize>) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// Ignores the tokens from `count[0]` on. It is read on the device.
    pub fn valid_count(self, count: impl Into<View<'a>>) -> Self {
        Self { valid: Some(count.into()), ..self }
    }

    /// Routes the tokens.
    pub fn run(&self, context: &Context) -> Result<Routes> {
        Operator::run(context, "route", |op| {
            let Self { scores, top_k, .. } = *self;
            validate::device("scores", &scores, op)?;
            validate::dtype("scores", &scores, FLOATS)?;
            let [tokens, experts] = validate::axes("scores", &scores)?;
            let kept = crate::experts::kept(self.experts.as_ref(), experts)?;
            if !(1..=experts).contains(&top_k) {
                return Err(Error::invalid("top_k", format_args!("from 1 to {experts}"), top_k));
            }
            if (tokens * top_k).max(experts) >= 1 << 30 {
                let sentence = format_args!(
                    "`scores` has {tokens} tokens and {experts} experts, but the experts, and the tokens times {top_k}, \
                     must be fewer than 2^30"
                );
                return Err(Error::bad_argument("scores", sentence));
            }
            let router =
                CheckedRouter { scores, tokens, experts, top_k, kept, valid: ValidCount::new(op, self.valid)? };
            // SAFETY: both back ends write every element.
            let list = |len| unsafe { op.uninit(DType::I32, &[len]) };
            let routes =
                Routes { counts: list(experts + 2)?, experts: list(tokens * top_k)?, tokens: list(tokens * top_k)? };
            on_device!(run(op, &router, &routes))?;
            Ok(routes)
        })
    }
}
