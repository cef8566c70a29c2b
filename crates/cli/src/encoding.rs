//! How a cell becomes a bag of a table's rows.

use crate::clicks::cells;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ops::Range;

/// One table of a model. A feature has a table of categories, one of buckets, or both.
pub struct Table {
    pub feature: usize,
    pub encoding: Encoding,
}

pub enum Encoding {
    Categories(Vocabulary),
    Buckets(Buckets),
}

impl Table {
    pub fn rows(&self) -> usize {
        match &self.encoding {
            Encoding::Categories(vocabulary) => vocabulary.rows.len(),
            Encoding::Buckets(buckets) => buckets.missing() as usize + 1,
        }
    }
}

/// How many categories there were, and how many of those a vocabulary lacks.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub seen: usize,
    pub unknown: usize,
}

/// A row for each category. The empty one, if it is there, stands for an empty cell.
pub struct Vocabulary {
    rows: HashMap<Box<[u8]>, u32>,
    /// Whether `12.0` is the category `12`, as it is from version 2 of the model.
    pub is_canonical: bool,
}

impl Vocabulary {
    pub fn new(categories: impl Iterator<Item = Box<[u8]>>) -> Self {
        Self { rows: categories.zip(0..).collect(), is_canonical: true }
    }

    /// The categories in the order of their rows, each followed by `|`.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut categories: Vec<_> = self.rows.iter().collect();
        categories.sort_unstable_by_key(|(_, row)| **row);
        categories.into_iter().flat_map(|(category, _)| category.iter().copied().chain([b'|'])).collect()
    }

    /// `None` if a category is there twice.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let categories = bytes.split_inclusive(|&byte| byte == b'|');
        let vocabulary = Self::new(categories.clone().map(|category| category[..category.len() - 1].into()));
        (vocabulary.rows.len() == categories.count()).then_some(vocabulary)
    }

    /// Appends the rows of the cell's known categories.
    pub fn encode(&self, cell: &[u8], bag: &mut Vec<u32>) -> Tally {
        let mut tally = Tally::default();
        for category in cells::categories(cell) {
            let category = if self.is_canonical { cells::canonical(category) } else { category };
            tally.seen += 1;
            match self.rows.get(category) {
                Some(&row) => bag.push(row),
                None => tally.unknown += 1,
            }
        }
        if tally.seen == 0 {
            bag.extend(self.rows.get(&[][..]));
        }
        tally
    }
}

/// Rows for a numeric column. Bucket `b` is the mean of `window` rows from row `b`, so that neighbours share most of
/// what they learn. The last row stands for a cell that is no number.
#[derive(Clone, Serialize, Deserialize)]
pub struct Buckets {
    /// A number's bucket is the count of edges below it.
    pub edges: Vec<f64>,
    pub window: u16,
    /// The mean and the deviation of the buckets of a log's numbers, which only training has.
    #[serde(skip)]
    pub mean: f32,
    #[serde(skip)]
    pub deviation: f32,
}

impl Buckets {
    pub fn missing(&self) -> u32 {
        self.edges.len() as u32 + u32::from(self.window)
    }

    /// A deviation of less than one bucket counts as one.
    pub fn standardized(&self, bucket: f32) -> f32 {
        (bucket - self.mean) / self.deviation.max(1.0)
    }

    pub fn first_row(&self, number: Option<f64>) -> u32 {
        number.map_or(self.missing(), |number| self.edges.partition_point(|&edge| edge < number) as u32)
    }

    pub fn bag(&self, first_row: u32) -> Range<u32> {
        first_row..first_row + if first_row == self.missing() { 1 } else { u32::from(self.window) }
    }
}

/// The lookups of some samples, gathered a sample at a time and given out a table at a time.
pub struct Bags {
    tables: Vec<(Vec<u32>, Vec<usize>)>,
}

impl Bags {
    pub fn new(tables: usize) -> Self {
        Self { tables: vec![Default::default(); tables] }
    }

    pub fn samples(&self) -> usize {
        self.tables.first().map_or(0, |(_, ends)| ends.len())
    }

    /// Adds the bag that `fill` appends.
    pub fn push<T>(&mut self, table: usize, fill: impl FnOnce(&mut Vec<u32>) -> T) -> T {
        let (rows, ends) = &mut self.tables[table];
        let result = fill(rows);
        ends.push(rows.len());
        result
    }

    /// The indices and offsets of a batch. No sample is left.
    pub fn take(&mut self) -> (Vec<i64>, Vec<i64>) {
        let mut indices = Vec::with_capacity(self.tables.iter().map(|(rows, _)| rows.len()).sum());
        let mut offsets = vec![0];
        for (rows, ends) in &mut self.tables {
            offsets.extend(ends.drain(..).map(|end| (indices.len() + end) as i64));
            indices.extend(rows.drain(..).map(i64::from));
        }
        (indices, offsets)
    }
}
