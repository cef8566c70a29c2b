//! The rows that a quantizer reads.

use crate::formats::Kind;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// Rows of floats, or something that is worked out from such rows as they are read.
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
    /// Row `i` is `values[tokens[i]] * scores[tokens[i], experts[i]]`.
    Gather {
        tokens: View<'a>,
        experts: View<'a>,
        scores: View<'a>,
    },
}

/// A source as the CPU and the kernel get it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub values: *const u8,
    /// The gate or the scores.
    pub other: *const u8,
    /// In elements, as are the strides.
    pub pitch: usize,
    pub other_strides: [usize; 2],
    /// The extents of the scores.
    pub tokens: usize,
    pub experts: usize,
    pub rows: usize,
    pub width: usize,
    pub rows_per_count: usize,
    pub kind: Kind,
    pub other_kind: Kind,
    /// `PLAIN`, `GATED` or `GATHERED`.
    pub step: u32,
}

pub(super) const PLAIN: u32 = 0;
pub(super) const GATED: u32 = 1;
pub(super) const GATHERED: u32 = 2;

/// A checked source.
pub(super) struct Input<'a> {
    pub rows: Rows,
    pub shape: Vec<usize>,
    pub valid: Option<Ints<'a>>,
    /// The tokens and the experts.
    pub picks: Option<[Ints<'a>; 2]>,
    _copies: Vec<Tensor>,
}

impl<'a> Source<'a> {
    pub fn new(values: impl Into<View<'a>>) -> Self {
        Self { values: values.into(), step: Step::None, valid: None }
    }

    pub(super) fn check(&self, op: &Operator<'_>) -> Result<Input<'a>> {
        let mut copies = Vec::new();
        // The address and the pitch of rows whose elements are neighbours.
        let mut rows_of = |name, view: View<'_>| {
            validate::device(name, &view, op)?;
            validate::dtype(name, &view, FLOATS)?;
            let width =
                *view.shape().last().ok_or_else(|| Error::invalid(name, "at least one-dimensional", "a scalar"))?;
            match *view.strides() {
                _ if view.is_contiguous() => Ok((view.as_ptr(), width)),
                [pitch, 1] => Ok((view.as_ptr(), pitch)),
                _ => Ok::<_, Error>((op.copy(view).map(|copy| (copy.view().as_ptr(), copies.push(copy)))?.0, width)),
            }
        };
        let (values, pitch) = rows_of("input", self.values)?;
        let mut shape = self.values.shape().to_vec();
        let mut other = std::ptr::null();
        let mut other_strides = [0, 1];
        let mut other_kind = Kind::of(self.values.dtype());
        let mut picks = None;
        let mut extents = [0; 2];
        let step = match self.step {
            Step::None => PLAIN,
            Step::Gate(gate) => {
                validate::dtype("gate", &gate, &[self.values.dtype()])?;
                validate::shape("gate", &gate, &shape)?;
                (other, other_strides[0]) = rows_of("gate", gate)?;
                GATED
            }
            Step::Gather { tokens, experts, scores } => {
                validate::device("scores", &scores, op)?;
                validate::dtype("scores", &scores, FLOATS)?;
                extents = [validate::axes::<2>("input", &self.values)?[0], validate::axes::<2>("scores", &scores)?[1]];
                validate::shape("scores", &scores, &extents)?;
                let lists = [Ints::vector(op, "token_indices", tokens)?, Ints::vector(op, "expert_indices", experts)?];
                lists[1].require_len(lists[0].len())?;
                (other, other_kind, shape[0]) = (scores.as_ptr(), Kind::of(scores.dtype()), lists[0].len());
                (other_strides, picks) = ([scores.strides()[0], scores.strides()[1]], Some(lists));
                GATHERED
            }
        };
        let rows = shape[..shape.len() - 1].iter().product::<usize>();
        let width = shape[shape.len() - 1];
        let valid = self.valid.map(|view| Ints::new(op, "valid counts", view)).transpose()?;
        let matrices: usize = shape[..shape.len().saturating_sub(2)].iter().product();
        valid.iter().filter(|valid| valid.len() != 1).try_for_each(|valid| valid.require_len(matrices))?;
        let rows_per_count = (rows / valid.as_ref().map_or(1, |valid| valid.len().max(1))).max(1);
        let [tokens, experts] = extents;
        let kind = Kind::of(self.values.dtype());
        let rows = Rows {
            values,
            other,
            pitch,
            other_strides,
            tokens,
            experts,
            rows,
            width,
            rows_per_count,
            kind,
            other_kind,
            step,
        };
        Ok(Input { rows, shape, valid, picks, _copies: copies })
    }
}
