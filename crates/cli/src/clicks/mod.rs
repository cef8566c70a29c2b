//! Click logs: rows with a yes-or-no label and some columns of categories.

mod generate;
mod layout;
mod read;
mod rows;

pub use generate::generate;
pub use read::{Columns, read};
pub use rows::Rows;

use std::collections::HashMap;

/// The categories of a cell or a vocabulary, which `|` separates.
pub fn categories(cell: &[u8]) -> impl Iterator<Item = &[u8]> {
    cell.split(|&byte| byte == b'|').map(<[u8]>::trim_ascii).filter(|category| !category.is_empty())
}

pub struct ClickLog {
    pub label_name: String,
    pub labels: Vec<bool>,
    pub features: Vec<Feature>,
}

/// One column, with its categories numbered in the order in which they first appear.
pub struct Feature {
    pub name: String,
    numbers: HashMap<Box<[u8]>, i32>,
    ids: Vec<i32>,
    ends: Vec<usize>,
}

impl Feature {
    fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), numbers: HashMap::new(), ids: Vec::new(), ends: vec![0] }
    }

    /// Adds a row's cell.
    fn push(&mut self, cell: &[u8]) {
        for category in categories(cell) {
            let next = self.numbers.len() as i32;
            let id = self
                .numbers
                .get(category)
                .copied()
                .unwrap_or_else(|| *self.numbers.entry(category.into()).or_insert(next));
            self.ids.push(id);
        }
        self.ends.push(self.ids.len());
    }

    pub fn bag(&self, row: usize) -> &[i32] {
        &self.ids[self.ends[row]..self.ends[row + 1]]
    }

    pub fn category_count(&self) -> usize {
        self.numbers.len()
    }

    /// The categories in the order of their numbers, each followed by `|`.
    pub fn vocabulary(&self) -> Vec<u8> {
        let mut categories: Vec<_> = self.numbers.iter().collect();
        categories.sort_unstable_by_key(|(_, number)| **number);
        categories.into_iter().flat_map(|(category, _)| category.iter().copied().chain([b'|'])).collect()
    }
}
