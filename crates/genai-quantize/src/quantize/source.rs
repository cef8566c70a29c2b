//! The rows that a quantizer reads.

use crate::formats::ElementType;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// Rows of floats, or something that is computed from such rows as they are read.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    pub values: View<'a>,
    pub step: Step<'a>,
    /// One number of rows that count, or one for each matrix. Later rows are read as zeros.
    pub valid: Option<View<'a>>,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "it is built once for a call, and a box would allocate")]
pub enum Step<'a> {
    None,
    /// `silu(values) * this`.
    Gate(View<'a>),
    /// Each block of one row is divided by the root of its mean square plus `epsilon`, and multiplied by `weight`.
    Normalize {
        weight: View<'a>,
        epsilon: f32,
    },
    /// Row `i` is `values[tokens[i]] * scores[tokens[i], experts[i]]`.
    Gather {
        tokens: View<'a>,
        experts: View<'a>,
        scores: View<'a>,
    },
}

/// What is computed from the rows as they are read.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum Prologue {
    None,
    SiluMul,
    Gather,
    RmsNorm,
}

impl Prologue {
    /// Whether it reads a factor for each value.
    pub fn has_gate(self) -> bool {
        matches!(self, Self::SiluMul | Self::RmsNorm)
    }
}

/// A source as the CPU and the kernel get it. Strides count elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct InputRows {
    pub values: *const u8,
    /// The gate, the weight or the scores.
    pub factors: *const u8,
    pub pitch: usize,
    pub factor_row_stride: usize,
    pub factor_column_stride: usize,
    /// The extents of the scores.
    pub tokens: usize,
    pub experts: usize,
    pub count: usize,
    pub width: usize,
    /// The rows that one of the valid counts is for.
    pub rows_per_count: usize,
    pub element_type: ElementType,
    pub factor_type: ElementType,
    pub prologue: Prologue,
    pub epsilon: f32,
}

// SAFETY: the functions that follow the pointers only read.
unsafe impl Sync for InputRows {}

/// The token and the expert of each gathered row.
pub(super) struct GatherIndices<'a> {
    pub tokens: Ints<'a>,
    pub experts: Ints<'a>,
}

/// A checked source.
pub(super) struct Input<'a> {
    pub rows: InputRows,
    pub shape: Vec<usize>,
    pub valid: Option<Ints<'a>>,
    pub gather: Option<GatherIndices<'a>>,
    _copies: Vec<Tensor>,
}

/// Rows whose elements are contiguous.
struct Pitched {
    data: *const u8,
    pitch: usize,
}

impl Pitched {
    /// The rows of a view of floats, or of a copy that goes into `copies`.
    fn new(op: &Operator<'_>, name: &str, view: View<'_>, copies: &mut Vec<Tensor>) -> Result<Self> {
        validate::device(name, &view, op)?;
        validate::dtype(name, &view, FLOATS)?;
        let width = *view.shape().last().ok_or_else(|| Error::invalid(name, "at least one-dimensional", "a scalar"))?;
        if view.is_contiguous() {
            return Ok(Self { data: view.as_ptr(), pitch: width });
        }
        if let [pitch, 1] = *view.strides() {
            return Ok(Self { data: view.as_ptr(), pitch });
        }
        let copy = op.copy(view)?;
        let data = copy.view().as_ptr();
        copies.push(copy);
        Ok(Self { data, pitch: width })
    }
}

impl<'a> Source<'a> {
    pub fn new(values: impl Into<View<'a>>) -> Self {
        Self { values: values.into(), step: Step::None, valid: None }
    }

    pub(super) fn check(&self, op: &Operator<'_>) -> Result<Input<'a>> {
        let mut copies = Vec::new();
        let values = Pitched::new(op, "input", self.values, &mut copies)?;
        let mut shape = self.values.shape().to_vec();
        let element_type = ElementType::of(self.values.dtype());
        let mut rows = InputRows {
            values: values.data,
            factors: std::ptr::null(),
            pitch: values.pitch,
            factor_row_stride: 0,
            factor_column_stride: 1,
            tokens: 0,
            experts: 0,
            count: 0,
            width: shape[shape.len() - 1],
            rows_per_count: 0,
            element_type,
            factor_type: element_type,
            prologue: Prologue::None,
            epsilon: 0.0,
        };
        let mut gather = None;
        let mut take_gate = |name, gate: View<'_>| {
            validate::dtype(name, &gate, &[self.values.dtype()])?;
            validate::shape(name, &gate, self.values.shape())?;
            let gate = Pitched::new(op, name, gate, &mut copies)?;
            rows.factors = gate.data;
            rows.factor_row_stride = gate.pitch;
            Ok::<_, Error>(())
        };
        match self.step {
            Step::None => {}
            Step::Gate(gate) => {
                take_gate("gate", gate)?;
                rows.prologue = Prologue::SiluMul;
            }
            Step::Normalize { weight, epsilon } => {
                take_gate("weight", weight)?;
                rows.prologue = Prologue::RmsNorm;
                rows.epsilon = epsilon;
            }
            Step::Gather { tokens, experts, scores } => {
                validate::device("scores", &scores, op)?;
                validate::dtype("scores", &scores, FLOATS)?;
                rows.tokens = validate::axes::<2>("input", &self.values)?[0];
                rows.experts = validate::axes::<2>("scores", &scores)?[1];
                validate::shape("scores", &scores, &[rows.tokens, rows.experts])?;
                let tokens = Ints::vector(op, "token_indices", tokens)?;
                let experts = Ints::vector(op, "expert_indices", experts)?;
                experts.require_len(tokens.len())?;
                rows.prologue = Prologue::Gather;
                rows.factors = scores.as_ptr();
                rows.factor_type = ElementType::of(scores.dtype());
                rows.factor_row_stride = scores.strides()[0];
                rows.factor_column_stride = scores.strides()[1];
                shape[0] = tokens.len();
                gather = Some(GatherIndices { tokens, experts });
            }
        }
        rows.count = shape[..shape.len() - 1].iter().product();
        let valid = self.valid.map(|view| Ints::new(op, "valid counts", view)).transpose()?;
        if let Some(valid) = &valid
            && valid.len() != 1
        {
            let matrices = shape[..shape.len().saturating_sub(2)].iter().product();
            valid.require_len(matrices)?;
        }
        rows.rows_per_count = (rows.count / valid.as_ref().map_or(1, |valid| valid.len().max(1))).max(1);
        Ok(Input { rows, shape, valid, gather, _copies: copies })
    }
}
