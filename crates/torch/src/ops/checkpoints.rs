//! The rows of a checkpoint that Python is writing or reading.

use crate::arguments::TensorArg;
use crate::handles::Handles;
use fbgemm::inference::{Checkpoint, ops};
use fbgemm::internal::TableWriter;
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_core::internal::{lock, validate};
use fbgemm_torch_macros::operator;
use std::sync::Mutex;

/// A finished one leaves `None`.
pub static WRITERS: Handles<Mutex<Option<TableWriter>>> = Handles::new();
pub static CHECKPOINTS: Handles<Checkpoint> = Handles::new();

pub fn finished() -> Error {
    Error::bad_argument("writer", "`writer` has finished its file")
}

/// Adds the next rows of a table, as bytes without padding.
#[operator(fbgemm_rs)]
fn checkpoint_write(context: &Context, writer: i64, table: usize, rows: View) -> Result<()> {
    validate::dtype("rows", &rows, &[DType::U8])?;
    let writer = WRITERS.get("writer", writer)?;
    let rows = context.to_vec::<u8>(rows)?;
    lock(&writer).as_mut().ok_or_else(finished)?.write(table, &rows)
}

/// Some rows of a table on the device of `like`: their bytes without padding, or else their values.
#[operator(fbgemm_rs)]
fn checkpoint_read(
    context: &Context,
    checkpoint: i64,
    table: usize,
    start: usize,
    end: usize,
    as_bytes: bool,
    _like: TensorArg,
) -> Result<Tensor> {
    let checkpoint = CHECKPOINTS.get("checkpoint", checkpoint)?;
    let plan = checkpoint.plan();
    let rows = checkpoint.read_rows(table, start..end)?;
    let cpu = Context::cpu();
    if as_bytes {
        return context.copy(&cpu.copy(rows.view().narrow(1, 0, plan.used_bytes(table)?)?)?);
    }
    context.copy(&ops::dequantize_rows(&cpu, plan, table, &rows)?)
}
