//! Decides each feature's tables from what one pass has counted, in bounded memory.

use super::trend::{self, Level};
use crate::clicks::cells;
use crate::encoding::{Buckets, Encoding, Vocabulary};
use std::collections::HashMap;

/// The numbers from which a column's buckets are cut.
const SAMPLE: usize = 8192;
/// A column of numbers with no more values than this has only categories.
const FEW_VALUES: usize = 8;
/// A column has up to this many edges on each side of its median.
const EDGES: i32 = 15;
/// The edges are quantiles that are this far apart as logits, so that they reach into both tails.
const EDGE_STEP: f64 = 0.3;
/// Up to this many rows, a bucket's window is as wide as all buckets. With more, it narrows, which saves lookups.
const FULL_WINDOW_ROWS: u64 = 16_384;
/// A column with more categories than this, nearly all of them seen once, names its rows and predicts nothing.
const MANY_VALUES: usize = 1000;

#[derive(Clone, Copy)]
struct Count {
    /// Orders the categories as they first appear.
    first: u64,
    seen: u32,
    /// How often the category may have been seen and forgotten before.
    floor: u32,
    /// Of the rows for training, those with a negative and a positive label.
    labels: [u32; 2],
}

/// What one feature's cells have held.
#[derive(Default)]
pub struct Column {
    counts: HashMap<Box<[u8]>, Count>,
    /// The categories of all cells, with an empty cell as one.
    pub total: u64,
    /// The highest count that has been forgotten.
    floor: u32,
    /// Whether a category has been forgotten that was seen more than once.
    pub lost_repeats: bool,
    has_lists: bool,
    /// The cells that have a digit but are no number, and the first of them.
    others: u64,
    first_other: Option<String>,
    /// Where a comma marks decimals, the first number such as `1.234`, and whether a point has had another use.
    first_grouped: Option<String>,
    has_decimal_point: bool,
    has_fraction: bool,
    numbers: u64,
    sample: Vec<f64>,
}

impl Column {
    pub fn categories(&self) -> usize {
        self.counts.len()
    }

    /// `label` is `None` for a held-out row.
    pub fn add(&mut self, cell: &[u8], label: Option<bool>, decimal_comma: bool) {
        let before = self.total;
        cells::categories(cell).for_each(|category| self.count(cells::canonical(category), label));
        if self.total == before {
            self.count(&[], label);
        }
        self.has_lists |= cell.contains(&b'|');
        let text = || String::from_utf8_lossy(cell).chars().take(60).collect();
        let Some(number) = cells::number(cell, decimal_comma) else {
            if !cells::is_gap(cell) {
                self.others += 1;
                self.first_other.get_or_insert_with(text);
            }
            return;
        };
        if decimal_comma && let Some(point) = cell.iter().position(|&byte| byte == b'.') {
            if cell.len() - point == 4 && (1.0..1000.0).contains(&number.abs()) {
                self.first_grouped.get_or_insert_with(text);
            } else {
                self.has_decimal_point = true;
            }
        }
        self.has_fraction |= number.fract() != 0.0;
        self.numbers += 1;
        // Reservoir sampling.
        if self.sample.len() < SAMPLE {
            self.sample.push(number);
        } else if let Some(kept) =
            self.sample.get_mut(fastrand::Rng::with_seed(self.numbers).u64(..self.numbers) as usize)
        {
            *kept = number;
        }
    }

    fn count(&mut self, category: &[u8], label: Option<bool>) {
        let new = Count { first: self.total, seen: 0, floor: self.floor, labels: [0; 2] };
        let count = match self.counts.get_mut(category) {
            Some(count) => count,
            None => self.counts.entry(category.into()).or_insert(new),
        };
        count.seen = count.seen.saturating_add(1);
        if let Some(label) = label {
            let of_label = &mut count.labels[usize::from(label)];
            *of_label = of_label.saturating_add(1);
        }
        self.total += 1;
    }

    /// Forgets the rarer half of the categories, as lossy counting does. A frequent one always comes back and stays.
    pub fn forget(&mut self) {
        let rank = |count: &Count| (count.seen.saturating_add(count.floor), count.first);
        let mut ranks: Vec<_> = self.counts.values().map(rank).collect();
        let middle = (ranks.len() - 1) / 2;
        let median = *ranks.select_nth_unstable(middle).1;
        self.floor = self.floor.max(median.0);
        self.lost_repeats |= self.counts.values().any(|count| rank(count) <= median && count.seen > 1);
        self.counts.retain(|_, count| rank(count) > median);
        self.counts.shrink_to_fit();
    }

    /// One cell in a hundred may be something else, and then counts as a gap.
    fn is_numeric(&self) -> bool {
        !self.has_lists && self.numbers > 0 && self.others <= self.numbers / 100
    }

    /// Says so if a column that seems to be of numbers may not be read as its writer meant.
    pub fn doubt(&self) -> Option<String> {
        if self.has_lists || self.counts.len() <= FEW_VALUES || self.numbers < self.others / 4 {
            return None;
        }
        match (&self.first_other, &self.first_grouped) {
            // Some hashes happen to have only decimal digits.
            (Some(other), _) if !self.is_numeric() && other.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            (Some(other), _) if self.numbers > 0 => {
                let outcome = if self.is_numeric() { "such cells count as gaps" } else { "its values are categories" };
                Some(format!("has numbers, but `{other}` is not a plain one, so {outcome}"))
            }
            (_, Some(grouped)) if !self.has_decimal_point => {
                Some(format!("has `{grouped}`, which is read as a fraction: remove the points if they group thousands"))
            }
            _ => None,
        }
    }

    /// One or two tables. `rate` is the share of positive labels.
    pub fn encodings(mut self, rate: f64, decimal_comma: bool) -> Vec<Encoding> {
        let levels = if self.is_numeric() { self.levels(decimal_comma) } else { Vec::new() };
        if levels.len() <= FEW_VALUES {
            return vec![self.vocabulary()];
        }
        // Whole numbers may be amounts or ids, and only the labels tell which.
        let evidence = trend::evidence(&levels, rate);
        if !(evidence.has_trend || self.has_fraction || self.floor > 0) {
            return vec![self.vocabulary()];
        }
        // One word stands for a gap. Several are categories, which would all share the gap's bucket.
        let words = self.counts.keys().filter(|text| !text.is_empty() && cells::is_gap(text)).count();
        let buckets = Encoding::Buckets(self.buckets());
        if evidence.has_own_effects || words > 1 { vec![self.vocabulary(), buckets] } else { vec![buckets] }
    }

    /// The distinct numbers in order.
    fn levels(&self, decimal_comma: bool) -> Vec<Level> {
        let numbers = self.counts.iter().filter_map(|(text, count)| Some((cells::number(text, decimal_comma)?, count)));
        let mut numbers: Vec<_> = numbers.collect();
        numbers.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.first.cmp(&b.1.first)));
        let level = |[negatives, positives]: [f64; 2]| Level { rows: negatives + positives, positives };
        numbers.into_iter().map(|(_, count)| level(count.labels.map(f64::from))).collect()
    }

    fn buckets(&mut self) -> Buckets {
        self.sample.sort_unstable_by(f64::total_cmp);
        let quantile = |step: i32| {
            let share = 1.0 / (1.0 + (-EDGE_STEP * f64::from(step)).exp());
            self.sample[(share * self.sample.len() as f64) as usize]
        };
        let mut edges: Vec<_> = (-EDGES..=EDGES).map(quantile).collect();
        edges.dedup();
        let widest = edges.len() as u64;
        let window = (widest * FULL_WINDOW_ROWS / self.total).clamp(widest.min(2), widest) as u16;
        let mut buckets = Buckets { edges, window, mean: 0.0, deviation: 0.0 };
        let found: Vec<_> = self.sample.iter().map(|&number| buckets.first_row(Some(number)) as f32).collect();
        let count = found.len() as f32;
        buckets.mean = found.iter().sum::<f32>() / count;
        buckets.deviation = (found.iter().map(|bucket| (bucket - buckets.mean).powi(2)).sum::<f32>() / count).sqrt();
        buckets
    }

    fn vocabulary(self) -> Encoding {
        let once = self.counts.values().filter(|count| count.seen == 1).count();
        let names_rows = once > MANY_VALUES && once as u64 > self.total / 10 * 9;
        let fewest = if names_rows || self.floor > 0 { 2 } else { 1 };
        let mut kept: Vec<_> = self.counts.into_iter().filter(|(_, count)| count.seen >= fewest).collect();
        kept.sort_unstable_by_key(|(_, count)| count.first);
        // A table needs a row.
        let filler = kept.is_empty().then(Box::default);
        Encoding::Categories(Vocabulary::new(kept.into_iter().map(|(category, _)| category).chain(filler)))
    }
}
