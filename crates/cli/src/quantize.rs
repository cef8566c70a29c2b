//! `fbgemm quantize`.

use crate::table::{Table, size};
use anyhow::{Context, Result};
use fbgemm::inference::{Checkpoint, Conversion, Pooling, RowType, TableReport};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A checkpoint, such as `fbgemm train --save` writes, or any safetensors file with float matrices
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the quantized one
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The bits of each value
    #[arg(long, value_enum, default_value = "8")]
    bits: Bits,
    /// Pad each row to a multiple of this many bytes. A GPU is fastest with 16
    #[arg(long, value_name = "BYTES", default_value_t = 1)]
    row_alignment: usize,
    /// The matrices to take from another program's file, in this order [default: all, by name]
    #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
    tables: Vec<String>,
    /// How lookups pool a bag [default: as the checkpoint says, and sum for another program's file]
    #[arg(long, value_enum)]
    pooling: Option<PoolingName>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Bits {
    #[value(name = "8")]
    Eight,
    #[value(name = "4")]
    Four,
    #[value(name = "2")]
    Two,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PoolingName {
    Sum,
    Mean,
    None,
}

fn open(options: &Options) -> Result<Checkpoint> {
    let mut input = Checkpoint::open(&options.input)?;
    if !options.tables.is_empty() {
        input = input.select(&options.tables).context("--tables")?;
    }
    let pooling = match options.pooling {
        Some(PoolingName::Sum) => Pooling::Sum,
        Some(PoolingName::Mean) => Pooling::Mean,
        Some(PoolingName::None) => Pooling::None,
        None => return Ok(input),
    };
    input.with_pooling(pooling).context("--pooling")
}

pub fn run(options: &Options) -> Result<String> {
    let row_type = match options.bits {
        Bits::Eight => RowType::Int8,
        Bits::Four => RowType::Int4,
        Bits::Two => RowType::Int2,
    };
    let input = open(options)?;
    let tables = Conversion::new(row_type).row_alignment(options.row_alignment).checkpoint(&input, &options.output)?;
    let names = input.table_names();
    let label = |t: usize| names.get(t).cloned().unwrap_or_else(|| t.to_string());
    for (t, table) in tables.iter().enumerate().filter(|(_, table)| table.non_finite_rows > 0) {
        let count = table.non_finite_rows;
        eprintln!("warning: table {} has {count} rows with NaN or an infinity, which are now all NaN", label(t));
    }
    let left_out = input.other_tensors();
    if options.tables.is_empty() && !left_out.is_empty() {
        eprintln!("warning: these are no matrices of floats, and were left out: {}", left_out.join(", "));
    }
    if options.json {
        let describe = |(t, table): (usize, &TableReport)| {
            json!({
                "name": names.get(t), "rows": table.rows, "dim": table.dim,
                "bytes_before": table.bytes_before, "bytes_after": table.bytes_after,
                "rms_value": table.rms_value, "rms_error": table.rms_error, "max_error": table.max_error,
                "non_finite_rows": table.non_finite_rows,
            })
        };
        let tables: Vec<_> = tables.iter().enumerate().map(describe).collect();
        return Ok(json!({ "bits": row_type.bits(), "tables": tables, "left_out": left_out }).to_string());
    }

    let mut lines = Table::new(&["table", "rows", "dim", "before", "after", "RMS value", "RMS error", "max error"]);
    for (t, table) in tables.iter().enumerate() {
        let shape = [label(t), table.rows.to_string(), table.dim.to_string()];
        let errors = [table.rms_value, table.rms_error, table.max_error].map(|error| format!("{error:.2e}"));
        lines.push([&shape[..], &[table.bytes_before, table.bytes_after].map(size), &errors].concat());
    }
    let total = |bytes: fn(&TableReport) -> usize| size(tables.iter().map(bytes).sum());
    lines.push(vec![
        "all".into(),
        String::new(),
        String::new(),
        total(|table| table.bytes_before),
        total(|table| table.bytes_after),
    ]);
    Ok(format!("{lines}saved to {}", options.output.display()))
}
