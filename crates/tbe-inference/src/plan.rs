//! What is fixed for a set of quantized tables.

use crate::RowType;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result};
use fbgemm_quantize::Minifloat;
use fbgemm_tbe_common::{self as common, BoundsCheck, Pooling};
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub(crate) const MAX_ALIGNMENT: usize = 1 << 16;
/// Keeps every byte position inside an `i64`.
const MAX_BYTES: usize = 1 << 62;

/// The shape and the type of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Table {
    /// The number of rows.
    pub rows: usize,
    /// The embedding dim: the values in a row.
    pub dim: usize,
    /// How they are stored.
    pub row_type: RowType,
}

/// Describes a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct PlanBuilder {
    tables: Vec<Table>,
    features: Option<Vec<usize>>,
    output_dtype: DType,
    pooling: Pooling,
    bounds_check: BoundsCheck,
    row_alignment: usize,
    /// The exponent's bits and bias.
    fp8: (u32, i32),
    /// Where each table starts, and the size of the buffer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    placed: Option<(Vec<usize>, usize)>,
}

impl PlanBuilder {
    /// Adds a table. Any embedding dim works whose values fill whole bytes.
    pub fn table(mut self, rows: usize, dim: usize, row_type: RowType) -> Self {
        self.tables.push(Table { rows, dim, row_type });
        self
    }

    /// Names the table of each feature. Features may share a table, in any order. The default is a feature per table.
    pub fn features(self, tables: impl IntoIterator<Item = usize>) -> Self {
        Self { features: Some(tables.into_iter().collect()), ..self }
    }

    /// The type of the output: F32 (the default), F16, BF16, or U8 for 8-bit codes as [`lookup`](crate::lookup) has
    /// them.
    pub fn output_dtype(self, output_dtype: DType) -> Self {
        Self { output_dtype, ..self }
    }

    /// The default is [`Pooling::Sum`].
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling, ..self }
    }

    /// The default is [`BoundsCheck::Warning`].
    pub fn bounds_check(self, bounds_check: BoundsCheck) -> Self {
        Self { bounds_check, ..self }
    }

    /// Pads each row to a multiple of this many bytes. The default is 1, and a GPU is fastest with 16.
    pub fn row_alignment(self, row_alignment: usize) -> Self {
        Self { row_alignment, ..self }
    }

    /// The float of [`RowType::FP8`] tables, which has no infinity and no NaN. The default is 4 and 7.
    pub fn fp8(self, exponent_bits: u32, exponent_bias: i32) -> Self {
        Self { fp8: (exponent_bits, exponent_bias), ..self }
    }

    /// Checks the description and lays the tables out.
    pub fn build(self) -> Result<Plan> {
        validate::named("tbe_inference_plan", || Plan::new(self))
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl PlanBuilder {
    /// Puts the tables at these bytes of a buffer of this size or, with `None`, one after another.
    pub fn placed(self, placed: Option<(Vec<usize>, usize)>) -> Self {
        Self { placed, ..self }
    }

    /// Gives every table this type.
    pub fn retyped(mut self, row_type: RowType) -> Self {
        self.tables.iter_mut().for_each(|table| table.row_type = row_type);
        self.placed(None)
    }

    /// Gives the tables these numbers of rows.
    pub fn with_rows(mut self, rows: impl IntoIterator<Item = usize>) -> Self {
        self.tables.iter_mut().zip(rows).for_each(|(table, rows)| table.rows = rows);
        self.placed(None)
    }
}

/// A table as kernels see it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) start: usize,
    pub(crate) row_bytes: usize,
    pub(crate) table: Table,
}

/// The shapes, types and modes of a set of quantized tables. It is immutable, holds no address, and serves any device.
///
/// The tables lie one after another in one buffer of [`Plan::bytes`] bytes.
///
/// ```
/// use fbgemm_tbe_inference::{Plan, RowType};
///
/// let plan = Plan::builder().table(10, 16, RowType::Int8).table(5, 6, RowType::F16).row_alignment(16).build()?;
/// assert_eq!((plan.row_bytes(0), plan.byte_range(1)), (Some(32), Some(320..400)));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Plan {
    description: PlanBuilder,
    /// What batches are checked against. Its table type means nothing.
    pub(crate) shapes: common::Plan,
    layouts: Vec<Layout>,
    /// By feature.
    pub(crate) features: Vec<Layout>,
    pub(crate) fp8: Minifloat,
    bytes: usize,
}

impl Plan {
    /// Starts a description with no tables.
    pub fn builder() -> PlanBuilder {
        PlanBuilder {
            tables: Vec::new(),
            features: None,
            output_dtype: DType::F32,
            pooling: Pooling::default(),
            bounds_check: BoundsCheck::default(),
            row_alignment: 1,
            fp8: (4, 7),
            placed: None,
        }
    }

    fn new(description: PlanBuilder) -> Result<Self> {
        let PlanBuilder { tables, output_dtype, row_alignment, fp8: (bits, bias), placed, .. } = &description;
        validate::one_of("output_dtype", *output_dtype, &[DType::F32, DType::F16, DType::BF16, DType::U8])?;
        if !(1..=MAX_ALIGNMENT).contains(row_alignment) {
            return Err(Error::invalid("row_alignment", format_args!("from 1 to {MAX_ALIGNMENT}"), row_alignment));
        }
        let features = description.features.clone().unwrap_or_else(|| (0..tables.len()).collect());
        let shapes = tables.iter().fold(common::Plan::builder(), |shapes, table| shapes.table(table.rows, table.dim));
        let shapes = shapes.features(features.iter().copied()).pooling(description.pooling);
        let shapes = shapes.output_dtype(if *output_dtype == DType::U8 { DType::F32 } else { *output_dtype });
        let shapes = shapes.bounds_check(description.bounds_check).build();
        let shapes = shapes.map_err(|error| error.called_as("tbe_inference_plan"))?;

        let mut layouts = Vec::new();
        let mut end = 0;
        let limit = placed.as_ref().map_or(MAX_BYTES, |&(_, bytes)| bytes);
        for (t, &table) in tables.iter().enumerate() {
            let Table { rows, dim, row_type } = table;
            if !(dim * row_type.bits()).is_multiple_of(8) {
                let expected =
                    format_args!("a multiple of {} for {row_type:?} to fill whole bytes", 8 / row_type.bits());
                return Err(Error::invalid(format_args!("tables[{t}].dim"), expected, dim));
            }
            let row_bytes = row_type.used_bytes(dim).next_multiple_of(*row_alignment);
            let start = placed.as_ref().map_or(end, |(starts, _)| starts.get(t).copied().unwrap_or(usize::MAX));
            end = rows.saturating_mul(row_bytes).saturating_add(start);
            if end > limit.min(MAX_BYTES) {
                let sentence = format_args!("`tables[{t}].rows` is {rows}, which makes more than {limit} bytes in all");
                return Err(Error::bad_argument(format_args!("tables[{t}].rows"), sentence));
            }
            layouts.push(Layout { start, row_bytes, table });
        }
        let features = features.iter().map(|&t| layouts[t]).collect();
        let bytes = placed.as_ref().map_or(end, |_| limit);
        Ok(Self { fp8: Minifloat::new(*bits, *bias)?, description, shapes, layouts, features, bytes })
    }

    /// The description that builds this plan.
    pub fn to_builder(&self) -> PlanBuilder {
        self.description.clone()
    }

    /// The tables.
    pub fn tables(&self) -> &[Table] {
        &self.description.tables
    }

    /// The number of features.
    pub fn feature_count(&self) -> usize {
        self.features.len()
    }

    /// The type of the output.
    pub fn output_dtype(&self) -> DType {
        self.description.output_dtype
    }

    /// How bags are pooled.
    pub fn pooling(&self) -> Pooling {
        self.description.pooling
    }

    /// What bad indices and offsets lead to.
    pub fn bounds_check(&self) -> BoundsCheck {
        self.description.bounds_check
    }

    /// The values in a row of a two-dimensional output.
    pub fn output_width(&self) -> usize {
        self.shapes.output_width()
    }

    /// The size of the buffer of all tables.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The size of a table's rows, with their padding.
    pub fn row_bytes(&self, table: usize) -> Option<usize> {
        self.layouts.get(table).map(|layout| layout.row_bytes)
    }

    /// Where a table lies in the buffer of all tables.
    pub fn byte_range(&self, table: usize) -> Option<Range<usize>> {
        self.layouts.get(table).map(|layout| layout.start..layout.start + layout.table.rows * layout.row_bytes)
    }

    pub(crate) fn layout(&self, table: usize) -> Result<Layout> {
        let missing = || Error::invalid("table", format_args!("below {}", self.layouts.len()), table);
        self.layouts.get(table).copied().ok_or_else(missing)
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Plan {
    /// The tables' shapes and features, as the crates that work on batches take them.
    pub fn shapes(&self) -> &common::Plan {
        &self.shapes
    }

    /// The description of one table alone, in the same buffer.
    pub fn only(&self, table: usize) -> Result<PlanBuilder> {
        let Layout { start, table, .. } = self.layout(table)?;
        let placed = Some((vec![start], self.bytes));
        Ok(PlanBuilder { tables: vec![table], features: None, placed, ..self.to_builder() })
    }

    /// The size of a table's rows, without their padding.
    pub fn used_bytes(&self, table: usize) -> Result<usize> {
        self.layout(table).map(|Layout { table, .. }| table.row_type.used_bytes(table.dim))
    }
}

/// The tables of a training plan as they are: the same types, features and modes, in the same buffer. Only rows of U8
/// have no such type, and their values are described as F32.
impl From<&common::Plan> for PlanBuilder {
    fn from(training: &common::Plan) -> Self {
        let row_type = match training.table_dtype() {
            DType::F16 => RowType::F16,
            DType::BF16 => RowType::BF16,
            DType::F8E4M3 => RowType::FP8,
            _ => RowType::F32,
        };
        let tables =
            training.tables().iter().fold(Plan::builder(), |plan, table| plan.table(table.rows, table.dim, row_type));
        let plan = tables.features(training.feature_tables()).output_dtype(training.output_dtype());
        plan.pooling(training.pooling()).bounds_check(training.bounds_check())
    }
}
