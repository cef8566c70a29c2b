//! What is fixed for a set of tables.

use crate::BoundsCheck;
use crate::table_types::{TABLE_TYPES, parameter_bytes, row_len};
use bytemuck::{Pod, Zeroable};
use fbgemm_core::internal::random::mix;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Kernels count a row's bytes, and those of a warp's rows, in 32 bits.
const MAX_DIM: usize = 1 << 24;
/// Keeps every byte position, and the optimizer state's, inside an `i64`.
const MAX_ELEMENTS: usize = 1 << 58;

/// The shape of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// The number of rows.
    pub rows: usize,
    /// The embedding dim: the elements in a row.
    pub dim: usize,
}

/// How the rows of a bag become output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[serde(rename_all = "snake_case")]
#[repr(u32)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum. An empty bag gives zeros.
    #[default]
    Sum = 0,
    /// Their sum divided by the bag's length, whatever the per-sample weights are. An empty bag gives zeros.
    Mean = 1,
    /// One output row per index. All tables must have one embedding dim.
    None = 2,
}

/// Describes a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct PlanBuilder {
    tables: Vec<Table>,
    features: Option<Vec<usize>>,
    table_dtype: DType,
    output_dtype: DType,
    pooling: Pooling,
    bounds_check: BoundsCheck,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    allows_padding: bool,
}

impl PlanBuilder {
    /// Adds a table. Any embedding dim from 1 works, and a table may have no rows.
    pub fn table(mut self, rows: usize, dim: usize) -> Self {
        self.tables.push(Table { rows, dim });
        self
    }

    /// Names the table of each feature. Features may share a table, in any order. The default is a feature per table.
    pub fn features(mut self, tables: impl IntoIterator<Item = usize>) -> Self {
        self.features = Some(tables.into_iter().collect());
        self
    }

    /// The type that rows are stored in: F32 (the default), F16, BF16, F8E4M3 or U8. Sums are always F32.
    ///
    /// A row of U8 is `[codes | f32 scale | f32 bias]`, and so has 8 elements more than its embedding dim. A value is
    /// `code * scale + bias`.
    #[doc(alias("weights_precision", "FP8", "NFP8", "INT8"))]
    pub fn table_dtype(mut self, dtype: DType) -> Self {
        self.table_dtype = dtype;
        self
    }

    /// The type of the output: F32 (the default), F16 or BF16.
    pub fn output_dtype(mut self, dtype: DType) -> Self {
        self.output_dtype = dtype;
        self
    }

    /// The default is [`Pooling::Sum`].
    pub fn pooling(mut self, pooling: Pooling) -> Self {
        self.pooling = pooling;
        self
    }

    /// The default is [`BoundsCheck::Warning`].
    pub fn bounds_check(mut self, mode: BoundsCheck) -> Self {
        self.bounds_check = mode;
        self
    }

    /// Checks the description and lays the tables out.
    pub fn build(self) -> Result<Plan> {
        validate::named("tbe_plan", || Plan::new(self))
    }

    /// A hash that no compiler changes, as it would `DefaultHasher`'s.
    fn fingerprint(&self) -> u64 {
        let Self { tables, features, table_dtype, output_dtype, pooling, bounds_check, allows_padding } = self;
        let modes = [*table_dtype as usize, *output_dtype as usize, *pooling as usize, *bounds_check as usize];
        let shapes = tables.iter().flat_map(|table| [table.rows, table.dim]);
        let words = modes.into_iter().chain([tables.len()]).chain(shapes).chain(features.iter().flatten().copied());
        words.fold(1 + u64::from(*allows_padding), |hash, word| mix(hash, word as u64))
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl PlanBuilder {
    /// Lets indices follow the last offset under any bounds check, as they may where FBGEMM makes none.
    pub fn allow_padding(mut self) -> Self {
        self.allows_padding = true;
        self
    }
}

/// A table as kernels see it. `first_row` numbers the rows of all tables in one sequence, which gives the linear
/// indices that lookups are sorted by.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[allow(missing_docs)]
pub struct TableLayout {
    /// Where the table starts among the values of all tables, which leaves the rows' parameters out.
    pub start: usize,
    pub rows: usize,
    pub first_row: usize,
    pub dim: usize,
}

impl TableLayout {
    /// Where the table starts in a buffer of all tables with this type, in elements.
    #[inline(always)]
    pub fn start_in(&self, dtype: DType) -> usize {
        self.start + self.first_row * parameter_bytes(dtype)
    }
}

/// A feature as kernels see it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[allow(missing_docs)]
pub struct Feature {
    pub table: TableLayout,
    /// Where the feature starts in a row of pooled output.
    pub column: usize,
}

/// The shapes, types and modes of a set of tables. It is immutable, holds no table's address, and serves any device.
///
/// The tables lie one after another in one buffer of [`Plan::elements`] elements, each in row-major order.
///
/// ```
/// use fbgemm_tbe_common::Plan;
///
/// let plan = Plan::builder().table(10, 4).table(5, 3).features([0, 1, 0]).build()?;
/// assert_eq!((plan.elements(), plan.output_width()), (55, 11));
/// assert_eq!(plan.element_range(1), Some(40..55));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Plan {
    description: PlanBuilder,
    tables: Vec<TableLayout>,
    features: Vec<Feature>,
    values: usize,
    rows: usize,
    output_width: usize,
    max_dim: usize,
    dims_are_multiples_of_four: bool,
    fingerprint: u64,
    #[cfg(feature = "gpu")]
    constants: fbgemm_gpu::Constants,
}

impl Plan {
    /// Starts a description with no tables.
    pub fn builder() -> PlanBuilder {
        PlanBuilder {
            tables: Vec::new(),
            features: None,
            table_dtype: DType::F32,
            output_dtype: DType::F32,
            pooling: Pooling::default(),
            bounds_check: BoundsCheck::default(),
            allows_padding: false,
        }
    }

    fn new(description: PlanBuilder) -> Result<Self> {
        validate::one_of("table_dtype", description.table_dtype, TABLE_TYPES)?;
        validate::one_of("output_dtype", description.output_dtype, validate::FLOATS)?;
        let Some(first) = description.tables.first() else {
            return Err(Error::bad_argument("tables", "`tables` is empty, and a plan needs at least one"));
        };

        let mut tables = Vec::new();
        let mut values = 0;
        let mut elements = 0;
        let mut total_rows = 0;
        for (t, &Table { rows, dim }) in description.tables.iter().enumerate() {
            if !(1..=MAX_DIM).contains(&dim) {
                return Err(Error::invalid(format_args!("tables[{t}].dim"), format_args!("from 1 to {MAX_DIM}"), dim));
            }
            if description.pooling == Pooling::None && dim != first.dim {
                let expected = format_args!("{}, as unpooled tables have one embedding dim", first.dim);
                return Err(Error::invalid(format_args!("tables[{t}].dim"), expected, dim));
            }
            elements = rows.saturating_mul(row_len(description.table_dtype, dim)).saturating_add(elements);
            if elements > MAX_ELEMENTS {
                let sentence = format_args!("`tables[{t}].rows` is {rows}, which makes more than 2^58 elements in all");
                return Err(Error::bad_argument(format_args!("tables[{t}].rows"), sentence));
            }
            tables.push(TableLayout { start: values, rows, first_row: total_rows, dim });
            values += rows * dim;
            total_rows += rows;
        }

        let mut features = Vec::new();
        let mut width = 0;
        for (f, &t) in description.features.clone().unwrap_or_else(|| (0..tables.len()).collect()).iter().enumerate() {
            let missing =
                || Error::invalid(format_args!("features[{f}]"), format_args!("a table below {}", tables.len()), t);
            let table = *tables.get(t).ok_or_else(missing)?;
            features.push(Feature { table, column: width });
            width += table.dim;
        }
        if features.is_empty() {
            return Err(Error::bad_argument("features", "`features` is empty, and a plan needs at least one"));
        }
        if width > i32::MAX as usize {
            let sentence = format_args!("`features` have {width} columns in all, and the limit is 2^31 - 1");
            return Err(Error::bad_argument("features", sentence));
        }

        Ok(Self {
            output_width: if description.pooling == Pooling::None { first.dim } else { width },
            max_dim: tables.iter().map(|table| table.dim).max().unwrap_or(1),
            dims_are_multiples_of_four: tables.iter().all(|table| table.dim.is_multiple_of(4)),
            fingerprint: description.fingerprint(),
            rows: total_rows,
            description,
            tables,
            features,
            values,
            #[cfg(feature = "gpu")]
            constants: Default::default(),
        })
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

    /// The type that rows are stored in.
    pub fn table_dtype(&self) -> DType {
        self.description.table_dtype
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

    /// The elements of all tables.
    pub fn elements(&self) -> usize {
        self.values + self.rows * parameter_bytes(self.table_dtype())
    }

    /// The rows of all tables.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The columns of a two-dimensional output.
    pub fn output_width(&self) -> usize {
        self.output_width
    }

    /// Where a table lies among the elements of all tables.
    pub fn element_range(&self, table: usize) -> Option<Range<usize>> {
        let table = self.tables.get(table)?;
        let start = table.start_in(self.table_dtype());
        Some(start..start + table.rows * row_len(self.table_dtype(), table.dim))
    }

    /// Where a table lies among the rows of all tables.
    pub fn row_range(&self, table: usize) -> Option<Range<usize>> {
        self.tables.get(table).map(|table| table.first_row..table.first_row + table.rows)
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Plan {
    pub fn table_layouts(&self) -> &[TableLayout] {
        &self.tables
    }

    pub fn features(&self) -> &[Feature] {
        &self.features
    }

    /// Whether indices may follow the last offset. Otherwise that is repaired to take them in.
    pub fn allows_padding(&self) -> bool {
        self.description.allows_padding || self.bounds_check() == BoundsCheck::None
    }

    /// The table of each feature.
    pub fn feature_tables(&self) -> Vec<usize> {
        self.description.features.clone().unwrap_or_else(|| (0..self.tables.len()).collect())
    }

    /// The description with other numbers of rows.
    pub fn with_rows(&self, rows: impl IntoIterator<Item = usize>) -> PlanBuilder {
        let mut description = self.to_builder();
        description.tables.iter_mut().zip(rows).for_each(|(table, rows)| table.rows = rows);
        description
    }

    /// The values of all tables: their elements without the rows' parameters.
    pub fn values(&self) -> usize {
        self.values
    }

    /// The type of the tables' gradient.
    pub fn gradient_dtype(&self) -> DType {
        if self.table_dtype().size() == 1 { DType::F32 } else { self.table_dtype() }
    }

    pub fn max_dim(&self) -> usize {
        self.max_dim
    }

    /// Whether every row of every table, output and gradient starts on a multiple of four elements.
    pub fn dims_are_multiples_of_four(&self) -> bool {
        self.dims_are_multiples_of_four
    }

    /// Equal for equal descriptions. It tells plans apart within a release, and is never stored.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    #[cfg(feature = "gpu")]
    pub fn constants(&self) -> &fbgemm_gpu::Constants {
        &self.constants
    }

    /// The address of [`Plan::table_layouts`] on the stream's device.
    #[cfg(feature = "gpu")]
    pub fn device_layouts(&self, stream: &fbgemm_gpu::Stream<'_>) -> Result<*const TableLayout> {
        let (layouts, _) = self.constants.get(stream, "tables", || (self.tables.clone(), ()))?;
        Ok(layouts)
    }
}
