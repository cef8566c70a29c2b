//! Click logs: rows with a yes-or-no label and some columns of categories or numbers.

pub mod cells;
mod columns;
mod generate;
mod input;
mod layout;
mod lines;
mod parquet;
mod rows;
mod text;

pub use columns::{Columns, Log, Schema};
pub use generate::generate;
pub use input::{name_of, open};
pub use rows::{Key, Purpose};
