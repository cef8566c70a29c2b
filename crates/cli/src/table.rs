//! Text in columns.

use indicatif::HumanBytes;
use std::fmt::{self, Display};

/// Lines of cells under a heading. The first column has names, and is aligned to the left.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(heading: &[impl ToString]) -> Self {
        Self(vec![heading.iter().map(ToString::to_string).collect()])
    }

    pub fn push(&mut self, cells: Vec<String>) {
        self.0.push(cells);
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width_of = |column: usize| {
            let cells = self.0.iter().filter_map(|cells| cells.get(column));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.0[0].len()).map(width_of).collect();
        for cells in &self.0 {
            for (column, (cell, &width)) in cells.iter().zip(&widths).enumerate() {
                let padding = " ".repeat(width - cell.chars().count());
                if column == 0 { write!(f, "{cell}{padding}")? } else { write!(f, "   {padding}{cell}")? }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

pub fn size(bytes: usize) -> String {
    HumanBytes(bytes as u64).to_string()
}
