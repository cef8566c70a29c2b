//! The checkpoints of quantized tables, and those of training as serving reads them.

use super::catalog::{Catalog, Description};
use super::{Plan, PlanBuilder, Pooling, foreign};
use crate::file::{Entry, Kind, Reader, STAGING_ELEMENTS};
use crate::tbe::{self, Optimizer};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_quantize::{Format, dequantize};
use safetensors::Dtype;
use std::ops::Range;
use std::path::Path;

pub(super) const KIND: Kind = Kind { name: "quantized_embedding_bags", version: 1 };

/// Each table's tensor in a file, and its bytes in the plan's buffer.
pub(super) fn entries(plan: &Plan) -> impl Iterator<Item = (Entry, Range<usize>)> {
    plan.tables().iter().enumerate().filter_map(|(t, table)| {
        let shape = vec![table.rows, plan.row_bytes(t)?];
        Some((Entry { name: format!("tables.{t}.rows"), dtype: DType::U8, shape }, plan.byte_range(t)?))
    })
}

/// The rows of a table that pass through the host at a time.
pub(super) fn row_chunks(plan: &Plan, table: usize) -> impl Iterator<Item = Range<usize>> {
    let rows = plan.tables()[table].rows;
    let step = (STAGING_ELEMENTS / 4).div_ceil(plan.tables()[table].dim.max(plan.row_bytes(table).unwrap_or(0)));
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// An open file of tables, of which only the header has been read.
///
/// ```no_run
/// let checkpoint = fbgemm::inference::Checkpoint::open("model.safetensors")?;
/// checkpoint.verify()?;
/// println!("{:?}", checkpoint.table_names());
/// # Ok::<(), fbgemm::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    pub(super) reader: Reader,
    pub(super) plan: Plan,
    pub(super) catalog: Catalog,
    /// The number of each table's tensor.
    tensors: Vec<usize>,
    /// The optimizer and its step.
    training: Option<(Optimizer, i64)>,
}

impl Checkpoint {
    /// Opens a checkpoint of either kind, or another program's safetensors file.
    ///
    /// The tables of such a file are its matrices of floats of 8 to 64 bits, in the order of their names. Each has one
    /// feature, whose bags are summed.
    ///
    /// # Errors
    /// [`ErrorKind::Format`](crate::ErrorKind::Format) if the file has a damaged header or no table, is cut short, or is
    /// from a newer release.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(Reader::open(path.as_ref())?)
    }

    pub(super) fn read(reader: Reader) -> Result<Self> {
        if reader.is_foreign() {
            let tensors = foreign::matrices(&reader)?;
            return Self::of_matrices(reader, tensors);
        }
        if reader.holds(&KIND) {
            let (plan, catalog, tensors) = reader.describe(&KIND, |description: Description| {
                let (plan, catalog) = description.build().map_err(|error| reader.damaged(error))?;
                let tensors = entries(&plan).map(|(entry, _)| reader.find(&entry)).collect::<Result<_>>()?;
                Ok((plan, catalog, tensors))
            })?;
            return Ok(Self { reader, plan, catalog, tensors, training: None });
        }
        let trained = tbe::checkpoint::trained(&reader)?;
        let plan = PlanBuilder::from(&trained.plan).build().map_err(|error| reader.damaged(error))?;
        let training = Some((trained.optimizer, trained.step));
        Ok(Self { reader, plan, catalog: Catalog::default(), tensors: trained.tensors, training })
    }

    fn of_matrices(reader: Reader, tensors: Vec<usize>) -> Result<Self> {
        let (plan, catalog) = foreign::describe(&reader, &tensors)?;
        Ok(Self { reader, plan, catalog, tensors, training: None })
    }

    /// Takes only these matrices of another program's file for its tables, in this order.
    ///
    /// # Errors
    /// If a name is not a table's, or the file is a checkpoint of ours, whose features need all its tables.
    pub fn select(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        if !self.is_foreign() {
            let path = self.reader.path.display();
            let sentence = format_args!("{path} is a checkpoint of fbgemm-rs, whose tables stay together");
            return Err(Error::bad_argument("names", sentence));
        }
        let find = |name: &str| self.catalog.find(name).map(|table| self.tensors[table]);
        let tensors = names.into_iter().map(|name| find(name.as_ref())).collect::<Result<_>>()?;
        let pooling = self.plan.pooling();
        Self::of_matrices(self.reader, tensors)?.with_pooling(pooling)
    }

    /// Has all tables pool in this way, whatever the file says.
    pub fn with_pooling(mut self, pooling: Pooling) -> Result<Self> {
        self.plan = self.plan.to_builder().pooling(pooling).build().map_err(|error| self.catalog.with_name(error))?;
        self.catalog.pool_alike();
        Ok(self)
    }

    /// Reads all of the file, in bounded memory, and compares it with its [checksums](Checkpoint::has_checksums).
    ///
    /// # Errors
    /// [`ErrorKind::Format`](crate::ErrorKind::Format), with the name of the first tensor that is damaged.
    pub fn verify(&self) -> Result<()> {
        self.reader.verify_except([])
    }

    /// Whether the file has checksums. Those of release 0.1.0 and of other programs have none.
    pub fn has_checksums(&self) -> bool {
        self.reader.has_checksums()
    }

    /// Whether another program has written the file.
    pub fn is_foreign(&self) -> bool {
        self.reader.is_foreign()
    }

    /// The tables' shapes, types and modes, as serving has them.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The name of each table, or none.
    pub fn table_names(&self) -> &[String] {
        self.catalog.table_names()
    }

    /// The name of each feature, or none.
    pub fn feature_names(&self) -> &[String] {
        self.catalog.feature_names()
    }

    /// The table of each feature.
    pub fn feature_tables(&self) -> Vec<usize> {
        self.plan.shapes().feature_tables()
    }

    /// How a table pools, if there is such a table.
    pub fn pooling(&self, table: usize) -> Option<Pooling> {
        (table < self.tensors.len()).then(|| self.catalog.pooling(&self.plan, table))
    }

    /// A table's size in the file, if there is such a table.
    pub fn table_bytes(&self, table: usize) -> Option<usize> {
        self.tensors.get(table).map(|&number| self.reader.tensors[number].bytes.len())
    }

    /// The optimizer of a checkpoint of training.
    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.training.as_ref().map(|(optimizer, _)| optimizer)
    }

    /// The step number of a checkpoint of training.
    pub fn step(&self) -> Option<i64> {
        self.training.map(|(_, step)| step)
    }

    /// The name and the size of each attachment.
    pub fn attachment_sizes(&self) -> Vec<(&str, usize)> {
        let sized = |(name, number): (_, usize)| (name, self.reader.tensors[number].bytes.len());
        self.reader.attached().into_iter().map(sized).collect()
    }

    /// The names of the tensors of another program's file that are no tables.
    pub fn other_tensors(&self) -> Vec<&str> {
        let names = self.reader.tensors.iter().map(|tensor| tensor.name.as_str());
        let mut others: Vec<_> = names.filter(|name| self.is_foreign() && !self.catalog.has(name)).collect();
        others.sort_unstable();
        others
    }

    /// Whether the tables are training's rows of U8, which serving has as F32.
    pub(super) fn has_trained_int8(&self) -> bool {
        self.training.is_some() && self.table_tensors().any(|number| self.reader.tensors[number].dtype == Dtype::U8)
    }

    pub(super) fn table_tensors(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().copied()
    }

    /// Gives a table to `take` in chunks of `[rows, row bytes]`, and then verifies it.
    pub(super) fn stream_table(
        &self,
        table: usize,
        mut take: impl FnMut(Range<usize>, View<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut tensor = self.reader.tensor(self.tensors[table]);
        for rows in row_chunks(&self.plan, table) {
            let chunk = self.decode(table, &rows, |_, bytes| tensor.read(bytes))?;
            take(rows, chunk.view())?;
        }
        tensor.finish()
    }

    /// Some rows as the plan has them. `read` fills bytes from an offset in the file.
    fn decode(
        &self,
        table: usize,
        rows: &Range<usize>,
        read: impl FnOnce(usize, &mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let context = Context::cpu();
        let tensor = &self.reader.tensors[self.tensors[table]];
        let row_bytes = tensor.bytes.len() / self.plan.tables()[table].rows.max(1);
        let mut stored = context.zeros(DType::U8, &[rows.len(), row_bytes])?;
        read(tensor.bytes.start + rows.start * row_bytes, stored.view_mut().into_bytes()?)?;
        if self.has_trained_int8() {
            let values = dequantize(&context, &stored, &Format::int8(), DType::F32)?;
            let bytes = View::from(values.view().as_bytes()?);
            return context.copy(bytes.reshape(&[rows.len(), bytes.len() / rows.len()])?);
        }
        if self.is_foreign() { foreign::decode(tensor.dtype, stored) } else { Ok(stored) }
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Checkpoint {
    /// `[rows, row bytes]` on the CPU. They are not verified, but the file has not changed since it was opened.
    pub fn read_rows(&self, table: usize, rows: Range<usize>) -> Result<Tensor> {
        validate::named("read", || {
            let missing = || Error::invalid("table", format_args!("below {}", self.tensors.len()), table);
            let count = self.plan.tables().get(table).ok_or_else(missing)?.rows;
            if rows.is_empty() || rows.end > count {
                return Err(Error::invalid("rows", format_args!("some of 0..{count}"), format_args!("{rows:?}")));
            }
            self.decode(table, &rows, |offset, bytes| self.reader.read_unchanged(offset, bytes))
        })
    }
}
