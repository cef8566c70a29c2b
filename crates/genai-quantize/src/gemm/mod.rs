//! The one family of GEMMs.

mod check;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod hopper;
mod matrix;
mod problem;

pub use matrix::Matrix;

use crate::formats::ElementType;
use check::{CheckedOperand, Checker, Names};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator};
use matrix::Blocks;
use problem::{Grouping, Operand, Problem, Scaling};

const X_NAMES: Names = Names { codes: "x", scales: "x_scale", zeros: "x_zero" };
const W_NAMES: Names = Names { codes: "w", scales: "w_scale", zeros: "w_zero" };

/// The groups of a grouped GEMM, from a list of `i32` or `i64` that is read on the device without waiting.
///
/// Groups may be empty. Rows of the result that no group has are zero.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "grouped_gemm")]
pub enum Groups<'a> {
    /// Group `g` has this many consecutive rows of `x`, and the matrix `w[g]`.
    Rows(View<'a>),
    /// As `Rows`, by the row at which each group ends.
    RowEnds(View<'a>),
    /// Group `g` has this many of the first rows of `x[g]`, and the matrix `w[g]`.
    Padded(View<'a>),
    /// Group `g` has this many consecutive columns of both operands, and makes matrix `g` of the result: groups along
    /// K, as in a weight gradient.
    Columns(View<'a>),
    /// As `Columns`, by the column at which each group ends.
    ColumnEnds(View<'a>),
}

impl<'a> Groups<'a> {
    fn grouping(self) -> Grouping {
        match self {
            Self::Rows(_) | Self::RowEnds(_) => Grouping::AlongM,
            Self::Padded(_) => Grouping::Padded,
            Self::Columns(_) | Self::ColumnEnds(_) => Grouping::AlongK,
        }
    }

    fn list(self) -> View<'a> {
        let (Self::Rows(list)
        | Self::RowEnds(list)
        | Self::Padded(list)
        | Self::Columns(list)
        | Self::ColumnEnds(list)) = self;
        list
    }
}

/// A GEMM: `x` times the transpose of `w`, as a linear layer computes it.
///
/// ```text
/// x [..., K]       w [N, K]         gives [..., N]
/// x [batch, M, K]  w [batch, N, K]  gives [batch, M, N]
/// ```
///
/// It accumulates in `f32`, and rounds once to the result's type. A device gives the same bits on every run.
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
#[doc(alias = "Gemm", alias = "matmul")]
pub struct Product<'a> {
    name: &'static str,
    x: Matrix<'a>,
    w: Matrix<'a>,
    groups: Option<Groups<'a>>,
    bias: Option<View<'a>>,
    scale: Option<View<'a>>,
    factor: f32,
    fast_accumulation: bool,
    max_sms: usize,
}

/// A GEMM that needs only its output.
struct CheckedGemm<'a> {
    problem: Problem,
    out_shape: Vec<usize>,
    sizes: Option<Ints<'a>>,
    /// The row at which each group's micro scales of `x` begin.
    scale_rows: Option<Ints<'a>>,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    fast_accumulation: bool,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    max_sms: usize,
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
            fast_accumulation: false,
            max_sms: usize::MAX,
        }
    }

    /// Makes it a grouped GEMM.
    pub fn groups(self, groups: Groups<'a>) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Adds a bias of `[N]` or `[groups, N]`, after all scales.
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

    /// Fast accumulation: lets Hopper accumulate FP8 over all of K in its tensor cores, which keep about 14 bits.
    #[doc(alias = "use_fast_accum", alias = "fast_accumulation")]
    pub fn fast_sums(self, fast: bool) -> Self {
        Self { fast_accumulation: fast, ..self }
    }

    /// Uses at most this many of a GPU's SMs, and leaves the others to other work.
    #[doc(alias = "num_sms")]
    pub fn processors(self, count: usize) -> Self {
        Self { max_sms: count.max(1), ..self }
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
            let gemm = self.check(op)?;
            // SAFETY: a GEMM that does not accumulate writes every element, or fails.
            let mut result = unsafe { op.uninit(dtype, &gemm.out_shape)? };
            gemm.run(op, result.view_mut(), false)?;
            Ok(result)
        })
    }

    /// Writes the result over `output`, which is F32, F16 or BF16. It has the result's shape, or its elements along
    /// one axis. Any empty `output` will do for an empty result.
    pub fn run_into<'b>(&self, context: &Context, output: impl Into<ViewMut<'b>>) -> Result<()> {
        self.write_to(context, output.into(), false).map(drop)
    }

    /// Adds the result to `output`, which is as for [`Product::run_into`].
    #[doc(alias = "accumulate")]
    pub fn add_to<'b>(&self, context: &Context, output: impl Into<ViewMut<'b>>) -> Result<()> {
        self.write_to(context, output.into(), true).map(drop)
    }

    fn check(&self, op: &Operator<'_>) -> Result<CheckedGemm<'a>> {
        let grouping = self.groups.map_or(Grouping::Batched, Groups::grouping);
        let sizes_are_ends = matches!(self.groups, Some(Groups::RowEnds(_) | Groups::ColumnEnds(_)));
        let sizes_name = if sizes_are_ends { "offsets" } else { "sizes" };
        let sizes = self.groups.map(|groups| Ints::new(op, sizes_name, groups.list())).transpose()?;
        let x_shape = self.x.view.shape();
        let w_shape = self.w.view.shape();
        let w_is_batched = grouping != Grouping::AlongK && (sizes.is_some() || w_shape.len() > 2);
        let x_is_batched = w_is_batched && grouping != Grouping::AlongM;
        if !w_is_batched {
            validate::axes::<2>("w", &self.w.view)?;
        }
        let mut checker = Checker { context: op, copies: Vec::new() };
        let CheckedOperand { operand: w, k, .. } = checker.operand(W_NAMES, &self.w, w_is_batched)?;
        let CheckedOperand { operand: x, k: x_k, .. } = checker.operand(X_NAMES, &self.x, x_is_batched)?;
        let groups = if w_is_batched { w_shape[0] } else { sizes.as_ref().map_or(1, Ints::len) };
        if x_k != k {
            let sentence =
                format_args!("`x` of shape {x_shape:?} has K = {x_k}, but `w` of shape {w_shape:?} has K = {k}");
            return Err(Error::bad_argument("x", sentence));
        }
        if x_is_batched && x_shape[0] != groups {
            let sentence = format_args!("`x` of shape {x_shape:?} and `w` of shape {w_shape:?} differ in batch size");
            return Err(Error::bad_argument("x", sentence));
        }
        if (x.codes.element_type == ElementType::F16) != (w.codes.element_type == ElementType::F16) {
            let sentence = format_args!(
                "`w` is {} and `x` is {}, but f16 goes only with f16",
                self.w.view.dtype(),
                self.x.view.dtype()
            );
            return Err(Error::bad_argument("w", sentence));
        }
        if let Some(sizes) = &sizes {
            sizes.require_len(groups)?;
        }
        check_scaling(grouping, &x, &w)?;
        let scale_rows = match self.x.blocks {
            Blocks::Micro { starts: Some(starts), .. } => Some(Ints::new(op, "starting_row_after_padding", starts)?),
            _ => None,
        };
        if let Some(scale_rows) = &scale_rows
            && scale_rows.len() < groups
        {
            scale_rows.require_len(groups + 1)?;
        }
        let mut group_scales = checker.per_row("scale", self.scale, 1, groups)?;
        group_scales.strides.group = group_scales.strides.row;
        let problem = Problem {
            x,
            w,
            bias: checker.per_row("bias", self.bias, groups, w.rows)?,
            group_scales,
            out: std::ptr::null_mut(),
            k,
            groups,
            factor: self.factor,
            grouping,
            sizes_are_ends: sizes_are_ends.into(),
            out_type: ElementType::BF16,
            accumulate: 0,
        };
        let batch: &[usize] = if grouping == Grouping::AlongK { &[groups] } else { &[] };
        Ok(CheckedGemm {
            problem,
            out_shape: [batch, &x_shape[..x_shape.len() - 1], &[w.rows]].concat(),
            sizes,
            scale_rows,
            fast_accumulation: self.fast_accumulation,
            max_sms: self.max_sms,
            _copies: checker.copies,
        })
    }
}

/// Whether the scales that change along K go with the grouping.
fn check_scaling(grouping: Grouping, x: &Operand, w: &Operand) -> Result<()> {
    let are_alike =
        x.scaling == w.scaling && matches!(x.scaling, Scaling::None | Scaling::Micro) && x.block_k == w.block_k;
    if grouping == Grouping::AlongK && !are_alike {
        let sentence =
            "for groups along K, `w` and `x` must both have micro scales of one format, or at most row scales";
        return Err(Error::bad_argument("w", sentence));
    }
    if w.scaling == Scaling::BlocksByGroup || (x.scaling == Scaling::BlocksByGroup && grouping != Grouping::AlongM) {
        let sentence = "only `x_scale` can be laid out by group, and only where the groups are consecutive rows of `x`";
        return Err(Error::bad_argument("x_scale", sentence));
    }
    Ok(())
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Product<'a> {
    /// The name that errors get.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// As [`Product::run_into`] or [`Product::add_to`]. It returns the result's shape.
    pub fn write_to(&self, context: &Context, output: ViewMut<'_>, accumulate: bool) -> Result<Vec<usize>> {
        Operator::run(context, self.name, |op| {
            let gemm = self.check(op)?;
            let shape = gemm.out_shape.clone();
            let given = output.view();
            validate::device("output", &given, op)?;
            validate::dtype("output", &given, FLOATS)?;
            let len = shape.iter().copied().fold(1, usize::saturating_mul);
            if given.len() != len || (len > 0 && given.shape().len() != 1) {
                validate::shape("output", &given, &shape)?;
            }
            gemm.run(op, output.reshape(&shape)?, accumulate)?;
            Ok(shape)
        })
    }
}

impl CheckedGemm<'_> {
    fn run(mut self, op: &Operator<'_>, mut output: ViewMut<'_>, accumulate: bool) -> Result<()> {
        if output.view().is_empty() {
            return Ok(());
        }
        self.problem.out = output.as_mut_ptr();
        self.problem.out_type = ElementType::of(output.view().dtype());
        self.problem.accumulate = accumulate.into();
        // SAFETY: the problem describes checked views and copies that are still alive, and the exclusive output.
        unsafe { on_device!(run(op, &self)) }
    }
}
