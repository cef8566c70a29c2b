//! Quantizing a trained module, or its checkpoint.

use super::catalog::Catalog;
use super::checkpoint::{KIND, entries, row_chunks};
use super::module::Storage;
use super::{Checkpoint, EmbeddingBags, Plan, PlanBuilder, RowType, ops};
use crate::file::{Entry, Reader, Writer};
use crate::tbe;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, View, bf16, f16};
use fbgemm_quantize::{Format, Minifloat, dequantize};
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// How to quantize tables.
///
/// ```
/// use fbgemm::inference::{Conversion, RowType};
/// use fbgemm::{Context, tbe};
///
/// let trained = tbe::EmbeddingBags::builder(tbe::Plan::builder().table(1000, 16).build()?).build(&Context::cpu())?;
/// let served = Conversion::new(RowType::Int4).module(&trained)?;
/// assert_eq!(served.plan().bytes(), 1000 * (4 + 8));
/// # Ok::<(), fbgemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Conversion {
    row_type: RowType,
    row_alignment: usize,
}

/// What quantizing did to one table.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TableReport {
    /// The number of rows.
    pub rows: usize,
    /// The embedding dim.
    pub dim: usize,
    /// The table's size as it was, without any optimizer's state.
    pub bytes_before: usize,
    /// Its size now.
    pub bytes_after: usize,
    /// The root mean square of the values as they were.
    pub rms_value: f64,
    /// The root mean square of their changes.
    pub rms_error: f64,
    /// The largest change.
    pub max_error: f64,
    /// The rows with NaN or an infinity, which the three figures above leave out.
    pub non_finite_rows: usize,
}

/// Quantizes some rows, and says which they were if that fails.
fn quantized(
    context: &Context,
    plan: &Plan,
    catalog: &Catalog,
    table: usize,
    rows: &Range<usize>,
    values: View<'_>,
) -> Result<Tensor> {
    let encoded =
        ops::quantize_rows(context, plan, table, values).and_then(|encoded| context.check().map(|()| encoded));
    encoded.map_err(|error| {
        let table = catalog.label(table);
        Error::new(error.kind(), format_args!("in table {table}, counting from its row {}: {error}", rows.start))
    })
}

/// The F32 values of a training table's rows, if those have 8 bits.
fn values_of_bytes(context: &Context, rows: View<'_>) -> Result<Option<Tensor>> {
    let format = match rows.dtype() {
        DType::U8 => Format::int8(),
        DType::F8E4M3 => Format::hfp8(Minifloat::new(4, 7)?),
        _ => return Ok(None),
    };
    dequantize(context, rows.reinterpret(DType::U8)?, &format, DType::F32).map(Some)
}

fn to_f32(values: &Tensor) -> Result<Vec<f32>> {
    let values = values.view();
    Ok(match values.dtype() {
        DType::F16 => values.as_slice::<f16>()?.iter().map(|value| value.to_f32()).collect(),
        DType::BF16 => values.as_slice::<bf16>()?.iter().map(|value| value.to_f32()).collect(),
        _ => values.as_slice()?.to_vec(),
    })
}

impl Conversion {
    /// Every table gets this type: a quantized one, or the one that it has.
    pub fn new(row_type: RowType) -> Self {
        Self { row_type, row_alignment: 1 }
    }

    /// See [`PlanBuilder::row_alignment`].
    pub fn row_alignment(self, row_alignment: usize) -> Self {
        Self { row_alignment, ..self }
    }

    fn plan(&self, before: PlanBuilder) -> Result<Plan> {
        before.retyped(self.row_type).row_alignment(self.row_alignment).build()
    }

    /// A quantized copy of a module's tables, on its device and with its features and modes.
    pub fn module(&self, trained: &tbe::EmbeddingBags) -> Result<EmbeddingBags> {
        validate::named("convert", || {
            let context = trained.context();
            let plan = self.plan(trained.plan().into())?;
            let mut tables = context.zeros(DType::U8, &[plan.bytes()])?;
            let catalog = Catalog::default();
            let mut offset = 0;
            for table in 0..plan.tables().len() {
                for rows in row_chunks(&plan, table) {
                    let stored = trained.table(table)?.narrow(0, rows.start, rows.len())?;
                    let decoded = values_of_bytes(context, stored)?;
                    let values = decoded.as_ref().map_or(stored, Tensor::view);
                    let encoded = quantized(context, &plan, &catalog, table, &rows, values)?;
                    context.copy_into(&encoded, tables.view_mut().slice(offset, encoded.view().len())?)?;
                    offset += encoded.view().len();
                }
            }
            Ok(EmbeddingBags::new(context, plan, catalog, Storage::Owned(tables)))
        })
    }

    /// Writes a quantized copy of a checkpoint, with its names and attachments and without its optimizer, in bounded
    /// memory. The input may also be [another program's safetensors file](Checkpoint::open).
    ///
    /// # Errors
    /// If the input cannot be read, is damaged, is the output too, or has a table that the type cannot hold. No file
    /// changes then.
    pub fn file(&self, input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Vec<TableReport>> {
        validate::named("convert", || self.checkpoint(&Checkpoint::read(Reader::open(input.as_ref())?)?, output))
    }

    /// As [`Conversion::file`], for an input that is open.
    pub fn checkpoint(&self, input: &Checkpoint, output: impl AsRef<Path>) -> Result<Vec<TableReport>> {
        let output = output.as_ref();
        validate::named("convert", || {
            let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
            let existing = output.metadata().map(identity).ok();
            if existing.is_some() && existing == input.reader.file.metadata().map(identity).ok() {
                let sentence = format_args!("`output` is the input, {}: name another file", output.display());
                return Err(Error::bad_argument("output", sentence));
            }
            self.write(input, output).or_else(|error| match error.kind() {
                // A value that does not fit may be a damaged one.
                ErrorKind::InvalidArgument => input.verify().and(Err(error)),
                _ => Err(error),
            })
        })
    }

    fn write(&self, input: &Checkpoint, output: &Path) -> Result<Vec<TableReport>> {
        let Checkpoint { reader, catalog, .. } = input;
        let plan = self.plan(input.plan().to_builder()).map_err(|error| catalog.with_name(error))?;
        let attached = reader.attached();
        let attachments = input.attachment_sizes().into_iter().map(|(name, len)| Entry::attachment(name, len));
        let entries = entries(&plan).map(|(entry, _)| entry).chain(attachments).collect();
        let mut writer = Writer::create(output, &KIND, catalog.describe(&plan)?, entries)?;
        let context = Context::cpu();

        let mut reports = Vec::new();
        for (t, table) in plan.tables().iter().enumerate() {
            let bytes_before = input.table_bytes(t).unwrap_or(0);
            let bytes_after = table.rows * plan.row_bytes(t).unwrap_or(0);
            let mut report =
                TableReport { rows: table.rows, dim: table.dim, bytes_before, bytes_after, ..Default::default() };
            input.stream_table(t, |rows, stored| {
                let values = ops::dequantize_rows(&context, input.plan(), t, stored)?;
                let encoded = quantized(&context, &plan, catalog, t, &rows, values.view())?;
                writer.write(encoded.view().as_bytes()?)?;
                let decoded = ops::dequantize_rows(&context, &plan, t, &encoded)?;
                report.add(&to_f32(&values)?, &to_f32(&decoded)?);
                Ok(())
            })?;
            reports.push(report.finish());
        }
        for &(_, number) in &attached {
            reader.stream(number, |bytes| writer.write(bytes))?;
        }
        reader.verify_except(input.table_tensors().chain(attached.iter().map(|&(_, number)| number)))?;
        writer.finish()?;
        Ok(reports)
    }
}

impl TableReport {
    /// Until `finish`, the two means are sums of squares.
    fn add(&mut self, before: &[f32], after: &[f32]) {
        for (before, after) in before.chunks(self.dim).zip(after.chunks(self.dim)) {
            if !before.iter().all(|value| value.is_finite()) {
                self.non_finite_rows += 1;
                continue;
            }
            for (&before, &after) in before.iter().zip(after) {
                let error = (f64::from(after) - f64::from(before)).abs();
                self.rms_value += f64::from(before).powi(2);
                self.rms_error += error * error;
                self.max_error = self.max_error.max(error);
            }
        }
    }

    fn finish(self) -> Self {
        let count = ((self.rows - self.non_finite_rows) * self.dim).max(1) as f64;
        Self { rms_value: (self.rms_value / count).sqrt(), rms_error: (self.rms_error / count).sqrt(), ..self }
    }
}
