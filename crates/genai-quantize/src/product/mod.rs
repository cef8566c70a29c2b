//! The one family of matrix products.

pub(crate) mod check;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod hopper;
mod layout;
mod matrix;
#[cfg(feature = "gpu")]
mod plan;

pub use matrix::Matrix;

use crate::formats::Kind;
use check::{Checker, Names};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator};
use layout::{Grouping, Layout, Numbers, Scaling};
use matrix::Blocks;

const X: Names = ["x", "x_scale", "x_scale", "x_zero"];
const W: Names = ["w", "w_scale", "w_scale", "w_zero"];

/// How a product falls into groups, by a list of `i32` or `i64` that is read on the device without waiting.
///
/// Groups may be empty. Rows of the result that no group has are zero.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Groups<'a> {
    /// Group `g` has this many consecutive rows of `x`, and the matrix `w[g]`.
    Rows(View<'a>),
    /// As `Rows`, by the row at which each group ends.
    RowEnds(View<'a>),
    /// Group `g` has this many of the first rows of `x[g]`, and the matrix `w[g]`.
    Padded(View<'a>),
    /// Group `g` has this many consecutive columns of both operands, and makes matrix `g` of the result.
    Columns(View<'a>),
    /// As `Columns`, by the column at which each group ends.
    ColumnEnds(View<'a>),
}

/// `x` times the transpose of `w`, as a linear layer computes it.
///
/// ```text
/// x [..., depth]         w [features, depth]         gives [..., features]
/// x [batch, rows, depth] w [batch, features, depth]  gives [batch, rows, features]
/// ```
///
/// Sums are kept in `f32`, and rounded once to the result's type. A device gives the same bits on every run.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::{Matrix, Product};
///
/// let context = Context::cpu();
/// let x = Matrix::new(View::from(&[1i8, 2]).reshape(&[1, 2])?).with_scale(&[0.5f32]);
/// let w = Matrix::new(View::from(&[4i8, 0, 2, 3]).reshape(&[2, 2])?);
/// let y = Product::new(x, w).bias(&[10.0f32, 20.0]).run_as(&context, DType::F32)?;
/// assert_eq!(context.to_vec::<f32>(&y)?, [12.0, 24.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Product<'a> {
    name: &'static str,
    x: Matrix<'a>,
    w: Matrix<'a>,
    groups: Option<Groups<'a>>,
    bias: Option<View<'a>>,
    scale: Option<View<'a>>,
    factor: f32,
    fast: bool,
    processors: usize,
}

/// A product that is ready to run.
struct Work<'a> {
    layout: Layout,
    sizes: Option<Ints<'a>>,
    scale_rows: Option<Ints<'a>>,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    fast: bool,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    processors: usize,
    _copies: Vec<Tensor>,
}

impl<'a> Product<'a> {
    /// The operands may have any two formats, except that F16 goes only with F16.
    pub fn new(x: Matrix<'a>, w: Matrix<'a>) -> Self {
        Self {
            name: "product",
            x,
            w,
            groups: None,
            bias: None,
            scale: None,
            factor: 1.0,
            fast: false,
            processors: usize::MAX,
        }
    }

    /// Cuts the product into groups.
    pub fn groups(self, groups: Groups<'a>) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Adds a number for each feature, or for each feature of each group, after all scales.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Multiplies the result by one scale, or each group's by its own.
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// Multiplies the result by a constant.
    pub fn factor(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    /// Lets Hopper keep whole sums of FP8 products in its tensor cores, which is faster and has about 14 bits.
    pub fn fast_sums(self, fast: bool) -> Self {
        Self { fast, ..self }
    }

    /// Leaves a GPU's other multiprocessors to other work.
    pub fn processors(self, count: usize) -> Self {
        Self { processors: count.max(1), ..self }
    }

    /// The result, as F16 if the operands are and else as BF16.
    ///
    /// # Errors
    /// If types, shapes or devices do not fit, or the groups have more rows or columns than the operands.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        self.run_as(context, if self.x.view.dtype() == DType::F16 { DType::F16 } else { DType::BF16 })
    }

    /// The result as F32, F16 or BF16.
    pub fn run_as(&self, context: &Context, dtype: DType) -> Result<Tensor> {
        Operator::run(context, self.name, |op| {
            validate::one_of("dtype", dtype, FLOATS)?;
            let (work, shape) = self.check(op)?;
            // SAFETY: a product that does not add writes every element, or fails.
            let mut result = unsafe { op.uninit(dtype, &shape)? };
            work.run(op, result.view_mut(), false).map(|()| result)
        })
    }

    /// Writes the result over `output`, which has its shape and is F32, F16 or BF16.
    pub fn run_into<'b>(&self, context: &Context, output: impl Into<ViewMut<'b>>) -> Result<()> {
        self.finish(context, output.into(), false)
    }

    /// Adds the result to `output`, which is as for [`Product::run_into`].
    pub fn add_to<'b>(&self, context: &Context, output: impl Into<ViewMut<'b>>) -> Result<()> {
        self.finish(context, output.into(), true)
    }

    fn finish(&self, context: &Context, output: ViewMut<'_>, adds: bool) -> Result<()> {
        Operator::run(context, self.name, |op| {
            let (work, shape) = self.check(op)?;
            validate::device("output", &output.view(), op)?;
            validate::dtype("output", &output.view(), FLOATS)?;
            validate::shape("output", &output.view(), &shape)?;
            work.run(op, output, adds)
        })
    }

    /// Also returns the shape of the result.
    fn check(&self, op: &Operator<'_>) -> Result<(Work<'a>, Vec<usize>)> {
        let (grouping, sizes) = match self.groups {
            None => (Grouping::Batched, None),
            Some(Groups::Padded(sizes)) => (Grouping::Padded, Some(sizes)),
            Some(Groups::Rows(sizes) | Groups::RowEnds(sizes)) => (Grouping::Stacked, Some(sizes)),
            Some(Groups::Columns(sizes) | Groups::ColumnEnds(sizes)) => (Grouping::Deep, Some(sizes)),
        };
        let ends = matches!(self.groups, Some(Groups::RowEnds(_) | Groups::ColumnEnds(_)));
        let sizes = sizes.map(|sizes| Ints::new(op, if ends { "offsets" } else { "sizes" }, sizes)).transpose()?;
        let x_shape = self.x.view.shape();
        let w_shape = self.w.view.shape();
        let stack = grouping != Grouping::Deep && (sizes.is_some() || w_shape.len() > 2);
        if !stack {
            validate::axes::<2>("w", &self.w.view)?;
        }
        let mut checker = Checker { context: op, copies: Vec::new() };
        let (w, depth) = checker.operand(W, &self.w, stack)?;
        let (x, x_depth) = checker.operand(X, &self.x, stack && grouping != Grouping::Stacked)?;
        let groups = if stack { w_shape[0] } else { sizes.as_ref().map_or(1, Ints::len) };
        if x_depth != depth || (stack && grouping != Grouping::Stacked && x_shape[0] != groups) {
            let expected = format_args!("{depth} elements deep, to match `w` of shape {w_shape:?}");
            return Err(Error::invalid("x", expected, format_args!("of shape {x_shape:?}")));
        }
        if (x.codes.kind == Kind::F16) != (w.codes.kind == Kind::F16) {
            return Err(Error::invalid(
                "w",
                format_args!("of a type that goes with {}", self.x.view.dtype()),
                self.w.view.dtype(),
            ));
        }
        sizes.iter().try_for_each(|sizes| sizes.require_len(groups))?;
        if grouping == Grouping::Deep {
            let uniform =
                matches!((x.scaling, w.scaling), (Scaling::None, Scaling::None) | (Scaling::Micro, Scaling::Micro));
            if !uniform || x.block_places != w.block_places {
                return Err(Error::invalid(
                    "w",
                    "scaled as `x` is, by rows or micro scales, for groups of columns",
                    "not",
                ));
            }
        }
        if w.scaling == Scaling::BlocksByGroup || (x.scaling == Scaling::BlocksByGroup && grouping != Grouping::Stacked)
        {
            return Err(Error::invalid("x_scale", "laid out by group only for stacked rows", "so for others"));
        }
        let scale_rows = match self.x.blocks {
            Blocks::Micro { starts: Some(starts), .. } => Some(Ints::new(op, "starting_row_after_padding", starts)?),
            _ => None,
        };
        scale_rows.iter().filter(|rows| rows.len() < groups).try_for_each(|rows| rows.require_len(groups + 1))?;
        let overall = checker.per_line("scale", self.scale, 1, groups)?;
        let layout = Layout {
            x,
            w,
            bias: checker.per_line("bias", self.bias, groups, w.lines)?,
            overall: Numbers { group: overall.line, ..overall },
            out: std::ptr::null_mut(),
            depth,
            groups,
            factor: self.factor,
            grouping,
            ends: ends.into(),
            out_kind: Kind::BF16,
            adds: 0,
        };
        let front = (grouping == Grouping::Deep).then_some(groups);
        let shape = front.into_iter().chain(x_shape[..x_shape.len() - 1].iter().copied()).chain([w.lines]).collect();
        let work =
            Work { layout, sizes, scale_rows, fast: self.fast, processors: self.processors, _copies: checker.copies };
        Ok((work, shape))
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Product<'a> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }
}

impl Work<'_> {
    fn run(mut self, op: &Operator<'_>, mut output: ViewMut<'_>, adds: bool) -> Result<()> {
        if output.view().is_empty() {
            return Ok(());
        }
        let layout = &mut self.layout;
        (layout.out, layout.out_kind, layout.adds) =
            (output.as_mut_ptr(), Kind::of(output.view().dtype()), adds.into());
        // SAFETY: the layout describes checked views and copies that are still alive, and the exclusive output.
        unsafe { on_device!(run(op, &mut self)) }
    }
}
