//! The lookup as FBGEMM's operator has it, with the tables described by tensors instead of a plan.
//!
//! Nothing is kept between calls, so a description may change at any time. A GPU reads its own.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::RowType;
use crate::numbers::{SPARSE_TYPE_COUNT, SPARSE_TYPES};
use crate::plan::MAX_ALIGNMENT;
use crate::update::bytes;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_quantize::Minifloat;
use fbgemm_segments::{Ints, Operator};
use fbgemm_tbe_common::{Batch, BoundsCheck, PlanBuilder, Pooling};

const NAME: &str = "int_nbit_split_embedding_codegen_lookup_function";

/// The tables of FBGEMM's operator. Each list has an entry for each feature.
///
/// A table ends where that of the next feature with a higher start in its buffer begins, or else with the buffer.
#[derive(Clone, Copy)]
pub struct DescribedTables<'a> {
    /// The tables placed on the device or the host, and those in managed memory.
    pub buffers: [View<'a>; 2],
    /// The numbers of Python's `EmbeddingLocation`.
    pub placements: View<'a>,
    /// Where each table starts in its buffer.
    pub starts: View<'a>,
    /// Positions in [`SPARSE_TYPES`].
    pub types: View<'a>,
    /// Where each feature starts in pooled output, and then `total_dim`.
    pub columns: View<'a>,
    /// The sum of the features' dims.
    pub total_dim: usize,
    /// The largest dim of each of [`SPARSE_TYPES`], or 0. Without pooling, all tables have the largest of these.
    pub max_dims: [usize; SPARSE_TYPE_COUNT],
    /// Rows are padded to a multiple of this. If that is one of 16, a GPU needs the starts to be too.
    pub row_alignment: usize,
    /// The exponent's bits and bias.
    pub fp8: (u32, i32),
    /// On a GPU: the cached copies of rows, and the line of each index or -1.
    pub cache: Option<(View<'a>, View<'a>)>,
}

/// What a lookup gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    /// As in [`PlanBuilder::output_dtype`](crate::PlanBuilder::output_dtype).
    Values(DType),
    /// Without pooling: the bytes of each row as it is stored, without padding. All tables must have this type.
    Stored(RowType),
}

/// [`DescribedTables`] with their types and shapes checked.
struct Tables<'a> {
    given: DescribedTables<'a>,
    placements: Ints<'a>,
    starts: Ints<'a>,
    types: Dense<'a>,
    columns: Ints<'a>,
    max_dim: usize,
    fp8: Minifloat,
    pooling: Pooling,
    output: Output,
}

impl Tables<'_> {
    fn features(&self) -> usize {
        self.starts.len()
    }

    /// A plan for the batch, which lacks only its tables.
    fn modes(&self) -> PlanBuilder {
        let dtype = match self.output {
            Output::Values(DType::U8) | Output::Stored(_) => DType::F32,
            Output::Values(dtype) => dtype,
        };
        let plan = fbgemm_tbe_common::Plan::builder().pooling(self.pooling).output_dtype(dtype);
        plan.bounds_check(BoundsCheck::Fatal).allow_padding()
    }

    /// The types that have a largest dim.
    fn announced_types(&self) -> impl Iterator<Item = (RowType, usize)> + Clone {
        SPARSE_TYPES.into_iter().zip(self.given.max_dims).filter(|&(_, dim)| dim > 0)
    }

    fn check_dims(&self) -> Result<()> {
        for (row_type, dim) in self.announced_types() {
            if dim > i32::MAX as usize || !(dim * row_type.bits()).is_multiple_of(8) {
                let sentence =
                    format_args!("`max_D` of {row_type:?} must fill whole bytes and be below 2^31, but is {dim}");
                return Err(Error::bad_argument("max_D", sentence));
            }
        }
        if self.pooling == Pooling::None && self.max_dim == 0 {
            return Err(Error::bad_argument("max_D", "`max_D` is 0 for every type"));
        }
        let Output::Stored(stored) = self.output else { return Ok(()) };
        if self.pooling != Pooling::None || self.announced_types().any(|(row_type, _)| row_type != stored) {
            let sentence = format_args!("`output_dtype` is {stored:?}, which needs tables of that type and no pooling");
            return Err(Error::bad_argument("output_dtype", sentence));
        }
        Ok(())
    }
}

/// As [`lookup`](crate::lookup) under [`BoundsCheck::Fatal`], except that there may be indices after the last offset.
/// Pooling leaves those out, and otherwise they belong to the last feature.
pub fn lookup_described(
    context: &Context,
    given: DescribedTables<'_>,
    batch: &Batch<'_>,
    pooling: Pooling,
    output: Output,
) -> Result<Tensor> {
    Operator::run(context, NAME, |op| {
        if !(1..=MAX_ALIGNMENT).contains(&given.row_alignment) {
            let expected = format_args!("from 1 to {MAX_ALIGNMENT}");
            return Err(Error::invalid("row_alignment", expected, given.row_alignment));
        }
        for (name, buffer) in ["dev_weights", "uvm_weights"].into_iter().zip(&given.buffers) {
            if !buffer.is_empty() {
                validate::storage(name, buffer, DType::U8, buffer.len(), op)?;
            }
        }
        let tables = Tables {
            given,
            placements: Ints::vector(op, "weights_placements", given.placements)?,
            starts: Ints::offsets(op, "weights_offsets", given.starts)?,
            types: bytes(op, "weights_tys", given.types)?,
            columns: Ints::vector(op, "D_offsets", given.columns)?,
            max_dim: given.max_dims.into_iter().max().unwrap_or(0),
            fp8: Minifloat::new(given.fp8.0, given.fp8.1)?,
            pooling,
            output,
        };
        tables.placements.require_len(tables.features())?;
        validate::len("weights_tys", &given.types, tables.features())?;
        tables.columns.require_len(tables.features() + 1)?;
        tables.check_dims()?;
        if batch.batch_sizes().is_some() {
            return Err(Error::bad_argument("batch_sizes", "`batch_sizes` are given, but need a plan"));
        }
        on_device!(run(op, &tables, batch))
    })
}
