//! Which columns of a file are the label and the features.

use super::cells;
use super::rows::{Key, Positions, Purpose, Row, Rows, find, find_label, position};
use anyhow::{Context, Result, ensure};

/// Which columns to read, and how.
#[derive(clap::Args, Default)]
pub struct Columns {
    /// The column to predict, by its name or its position from 1 [default: the one named label, click or clicked]
    #[arg(long, value_name = "COL", requires = "file")]
    label: Option<String>,
    /// Count a label as positive if it is at least this [default: labels are 0 and 1]
    #[arg(long, value_name = "X", requires = "file", allow_negative_numbers = true)]
    positive_from: Option<f64>,
    /// The columns to predict from, by their names or positions [default: all others]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', requires = "file")]
    features: Vec<String>,
}

impl Columns {
    pub fn key(&self) -> Key<'_> {
        Key::Label(self.label.as_deref())
    }

    /// For a reader that has no use for labels.
    pub fn key_of_any_label(&self) -> Key<'_> {
        match self.features.first() {
            _ if self.label.is_some() => self.key(),
            Some(first) if position(first).is_none() => Key::Features(&self.features),
            first => Key::AnyLabel { by_position: first.is_some() },
        }
    }

    fn label(&self, rows: &Rows) -> Result<Option<usize>> {
        match &self.label {
            Some(label) => rows.column_or_position(label).map(Some),
            None => find_label(&rows.names),
        }
    }

    /// The features' columns, with their names.
    pub fn features(&self, rows: &Rows) -> Result<(Vec<usize>, Vec<String>)> {
        let label = self.label(rows)?;
        let names = &rows.names;
        let mut columns = Vec::new();
        for name in &self.features {
            let column = rows.column_or_position(name)?;
            ensure!(Some(column) != label, "`{name}` is the label, so it cannot be a feature");
            ensure!(!columns.contains(&column), "--features names `{name}` twice");
            ensure!(!names[column].is_empty(), "column {name} has no name in the header: give it one");
            columns.push(column);
        }
        if columns.is_empty() {
            columns.extend((0..names.len()).filter(|&i| Some(i) != label && !names[i].is_empty()));
            // A table's initial values depend on its index, which must not depend on the order of the file's columns.
            if !rows.is_numbered {
                columns.sort_by_key(|&i| names[i].to_lowercase());
            }
        }
        ensure!(!columns.is_empty(), "the file has no column beside the label");
        // Scoring finds the features by their names, so each must be the only one.
        for &column in &columns {
            find(names, &names[column])?;
        }
        let names = columns.iter().map(|&column| names[column].clone()).collect();
        Ok((columns, names))
    }

    pub fn log(&self, rows: Rows) -> Result<Log> {
        let missing =
            || format!("no column is named `label`, so name one with --label; they are: {}", rows.names.join(", "));
        let label = self.label(&rows)?.with_context(missing)?;
        let (mut columns, features) = self.features(&rows)?;
        columns.push(label);
        let schema = Schema {
            features,
            label: rows.names[label].clone(),
            positive_from: self.positive_from,
            positions: rows.is_numbered.then_some(Positions { count: rows.names.len(), label: label + 1 }),
        };
        Ok(Log { schema, columns, rows })
    }
}

/// What a model keeps of its log's columns.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Schema {
    pub features: Vec<String>,
    pub label: String,
    pub positive_from: Option<f64>,
    /// Only for a file without a header.
    pub positions: Option<Positions>,
}

/// A file with labels that is about to be read.
pub struct Log {
    pub schema: Schema,
    /// Those of the features, and then the label's.
    columns: Vec<usize>,
    pub rows: Rows,
}

impl Log {
    /// Gives each row's label, and its cells in the order of the features.
    pub fn for_each(self, mut visit: impl FnMut(bool, &Row<'_>) -> Result<()>) -> Result<()> {
        let Self { schema, columns, rows } = self;
        rows.for_each(&columns, Purpose::Learning, |row| {
            let label = cells::label(row.cell(schema.features.len()), schema.positive_from);
            visit(label.with_context(|| format!("{}, column `{}`", row.place(), schema.label))?, row)
        })
    }
}
