//! `fbgemm inspect`.

use crate::table::{Table, size};
use anyhow::Result;
use fbgemm::inference::Checkpoint;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Options {
    /// A checkpoint, another program's safetensors file, or the directory of a store
    path: PathBuf,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<String> {
    let report = checkpoint(&options.path)?;
    Ok(if options.json { report.to_string() } else { text(&report) })
}

fn checkpoint(path: &Path) -> Result<Value> {
    let checkpoint = Checkpoint::open(path)?;
    checkpoint.verify()?;
    let plan = checkpoint.plan();
    let mut features = vec![Vec::new(); plan.tables().len()];
    for (feature, table) in checkpoint.feature_tables().into_iter().enumerate() {
        features[table].push(checkpoint.feature_names().get(feature).map_or(json!(feature), |name| json!(name)));
    }
    let describe = |(t, table): (usize, &fbgemm::inference::Table)| {
        json!({
            "name": checkpoint.table_names().get(t), "rows": table.rows, "dim": table.dim, "type": table.row_type,
            "pooling": checkpoint.pooling(t), "bytes": checkpoint.table_bytes(t), "features": features[t],
        })
    };
    let kind = match checkpoint.optimizer() {
        Some(_) => "training",
        None if checkpoint.is_foreign() => "safetensors",
        None => "serving",
    };
    Ok(json!({
        "kind": kind,
        "checksums": checkpoint.has_checksums(),
        "optimizer": checkpoint.optimizer(),
        "step": checkpoint.step(),
        "tables": plan.tables().iter().enumerate().map(describe).collect::<Vec<_>>(),
        "attachments": BTreeMap::from_iter(checkpoint.attachment_sizes()),
        "other_tensors": checkpoint.other_tensors(),
    }))
}

/// A value without JSON's quotes and brackets.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.escape_debug().to_string(),
        Value::Array(values) => values.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Null => "-".to_owned(),
        _ => value.to_string(),
    }
}

fn bytes(value: &Value) -> String {
    value.as_u64().map_or_else(|| plain(value), |bytes| size(bytes as usize))
}

fn text(report: &Value) -> String {
    let kind = match report["kind"].as_str() {
        Some("training") => "a checkpoint of training",
        Some("serving") => "a checkpoint for serving",
        Some("store") => "a store",
        _ => "another program's safetensors file",
    };
    let mut facts = vec![("holds", kind.to_owned())];
    if !report["optimizer"].is_null() {
        facts.push(("optimizer", plain(&report["optimizer"]["algorithm"])));
        facts.push(("step", plain(&report["step"])));
    }
    for (name, len) in report["attachments"].as_object().into_iter().flatten() {
        facts.push(("attachment", format!("{}, {}", name.escape_debug(), bytes(len))));
    }
    if report["other_tensors"].as_array().is_some_and(|others| !others.is_empty()) {
        facts.push(("no tables", plain(&report["other_tensors"])));
    }
    let verdict = if report["checksums"] == true { "all match" } else { "none, so its values cannot be verified" };
    facts.push(("checksums", verdict.to_owned()));

    let mut tables = Table::new(&["table", "rows", "dim", "type", "pooling", "size", "features"]);
    for (t, table) in report["tables"].as_array().into_iter().flatten().enumerate() {
        let mut cells = vec![if table["name"].is_null() { t.to_string() } else { plain(&table["name"]) }];
        cells.extend(["rows", "dim", "type", "pooling"].map(|key| plain(&table[key])));
        cells.extend([bytes(&table["bytes"]), plain(&table["features"])]);
        tables.push(cells);
    }
    let facts: Vec<_> = facts.into_iter().map(|(name, value)| format!("{name:<12}{value}")).collect();
    format!("{tables}\n{}", facts.join("\n"))
}
