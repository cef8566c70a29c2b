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
    let report = if options.path.is_dir() { store(&options.path)? } else { checkpoint(&options.path)? };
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

fn store(path: &Path) -> Result<Value> {
    let store = fbgemm::cache::inspect_store(path)?;
    let describe = |table: &fbgemm::cache::TableReport| json!({"name": null, "rows": table.rows, "dim": table.dim, "type": store.dtype, "stored_rows": table.row_count});
    Ok(json!({
        "kind": "store",
        "checksums": true,
        "version": store.version,
        "optimizer": {"algorithm": store.algorithm},
        "slots": store.slots,
        "step": store.step,
        "tables": store.tables.iter().map(describe).collect::<Vec<_>>(),
        "attachment_bytes": store.attachment_bytes,
        "bytes": store.bytes,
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
    let is_store = report["kind"] == "store";
    if is_store {
        facts.push(("attachment", bytes(&report["attachment_bytes"])));
        facts.push(("size", bytes(&report["bytes"])));
    }
    let verdict = if report["checksums"] == true { "all match" } else { "none, so its values cannot be verified" };
    facts.push(("checksums", verdict.to_owned()));

    let own: &[_] = if is_store { &["stored_rows"] } else { &["pooling", "bytes", "features"] };
    let columns = [&["name", "rows", "dim", "type"], own].concat();
    let heading: Vec<_> = columns.iter().map(|key| key.replace("name", "table").replace('_', " ")).collect();
    let mut tables = Table::new(&heading);
    for (t, table) in report["tables"].as_array().into_iter().flatten().enumerate() {
        let cell = |&key: &&str| match (key, &table[key]) {
            ("name", Value::Null) => t.to_string(),
            ("rows", Value::Null) => "growing".to_owned(),
            ("bytes", value) => bytes(value),
            (_, value) => plain(value),
        };
        tables.push(columns.iter().map(cell).collect());
    }
    let facts: Vec<_> = facts.into_iter().map(|(name, value)| format!("{name:<12}{value}")).collect();
    format!("{tables}\n{}", facts.join("\n"))
}
