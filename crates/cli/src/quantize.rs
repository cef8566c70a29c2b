//! `fbgemm quantize`.

use anyhow::Result;
use fbgemm::inference::{Conversion, RowType, TableReport};
use indicatif::HumanBytes;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// A checkpoint, such as `fbgemm train --save` writes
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

pub fn run(options: &Options) -> Result<String> {
    let row_type = match options.bits {
        Bits::Eight => RowType::Int8,
        Bits::Four => RowType::Int4,
        Bits::Two => RowType::Int2,
    };
    let tables =
        Conversion::new(row_type).row_alignment(options.row_alignment).file(&options.input, &options.output)?;
    for (t, table) in tables.iter().enumerate().filter(|(_, table)| table.non_finite_rows > 0) {
        eprintln!(
            "warning: table {t} has {} rows with NaN or an infinity, which are now all NaN",
            table.non_finite_rows
        );
    }
    if options.json {
        let describe = |table: &TableReport| {
            serde_json::json!({
                "rows": table.rows, "dim": table.dim, "bytes_before": table.bytes_before, "bytes_after": table.bytes_after,
                "rms_value": table.rms_value, "rms_error": table.rms_error, "max_error": table.max_error,
                "non_finite_rows": table.non_finite_rows,
            })
        };
        return Ok(
            serde_json::json!({ "bits": row_type.bits(), "tables": tables.iter().map(describe).collect::<Vec<_>>() })
                .to_string(),
        );
    }

    let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
    let mut lines = vec![
        ["table", "rows", "dim", "before", "after", "RMS value", "RMS error", "max error"].map(String::from).to_vec(),
    ];
    for (t, table) in tables.iter().enumerate() {
        let counts = [t, table.rows, table.dim].map(|count| count.to_string());
        let errors = [table.rms_value, table.rms_error, table.max_error].map(|error| format!("{error:.2e}"));
        lines.push([&counts[..], &[table.bytes_before, table.bytes_after].map(size), &errors].concat());
    }
    let total = |bytes: fn(&TableReport) -> usize| size(tables.iter().map(bytes).sum());
    lines.push(vec![
        "all".into(),
        String::new(),
        String::new(),
        total(|table| table.bytes_before),
        total(|table| table.bytes_after),
    ]);
    let text: Vec<String> =
        lines.iter().map(|cells| cells.iter().map(|cell| format!("{cell:>12}")).collect()).collect();
    Ok(format!("{}\nsaved to {}", text.join("\n"), options.output.display()))
}
