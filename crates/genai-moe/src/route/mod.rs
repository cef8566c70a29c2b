//! Choosing experts for tokens.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::paired::Valid;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;
use std::ops::Range;

/// Picks the experts with the highest scores for each token, and lists the picks expert by expert.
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
pub struct Router<'a> {
    scores: View<'a>,
    top: usize,
    experts: Option<Range<usize>>,
    valid: Option<View<'a>>,
}

/// What a [`Router`] gives, as `i32`. Both lists have room for every pick, and are zero after those that were kept.
#[derive(Debug)]
#[non_exhaustive]
pub struct Routes {
    /// The picks of each expert, then the number of tokens, then the number of picks that were kept.
    pub counts: Tensor,
    /// The expert of each pick, counted from the first that is kept.
    pub experts: Tensor,
    /// The token of each pick.
    pub tokens: Tensor,
}

/// A router whose arguments are checked.
struct Work<'a> {
    /// Tokens by experts.
    scores: View<'a>,
    top: usize,
    kept: Range<usize>,
    valid: Valid<'a>,
}

impl<'a> Router<'a> {
    /// `scores` is `[tokens, experts]`, with any strides. Each token gets one expert.
    pub fn new(scores: impl Into<View<'a>>) -> Self {
        Self { scores: scores.into(), top: 1, experts: None, valid: None }
    }

    /// Gives each token this many experts.
    pub fn top(self, top: usize) -> Self {
        Self { top, ..self }
    }

    /// Keeps only the picks of these experts.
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
            let Self { scores, top, .. } = *self;
            validate::device("scores", &scores, op)?;
            validate::dtype("scores", &scores, FLOATS)?;
            let [tokens, experts] = validate::axes("scores", &scores)?;
            let kept = crate::experts::kept(self.experts.as_ref(), experts)?;
            if !(1..=experts).contains(&top) {
                return Err(Error::invalid("top_k", format_args!("from 1 to {experts}"), top));
            }
            if (tokens * top).max(experts) >= 1 << 30 {
                return Err(Error::invalid(
                    "scores",
                    "for fewer than 2^30 picks and experts",
                    format_args!("{:?}", scores.shape()),
                ));
            }
            let work = Work { scores, top, kept, valid: Valid::new(op, self.valid)? };
            // SAFETY: both back ends write every element.
            let list = |len| unsafe { op.uninit(DType::I32, &[len]) };
            let routes =
                Routes { counts: list(experts + 2)?, experts: list(tokens * top)?, tokens: list(tokens * top)? };
            on_device!(run(op, &work, &routes)).map(|()| routes)
        })
    }
}
