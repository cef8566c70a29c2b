//! How many slots the rows of each width may have.

use super::Settings;
use crate::bags::layout::Layout;
use fbgemm_core::internal::backend::memory_limit;
use fbgemm_core::{Context, Result};

/// What a slot takes beside its row: an entry, two cells of the index, a place among the free slots, and a row id.
const SLOT_OVERHEAD: usize = 32 + 8 + 4 + 8;
/// Leaves room among the slots' numbers for batches that are larger than the budget.
const MAX_ROWS: usize = 1 << 28;

/// The tables of one embedding dim. They share their slots.
#[derive(Debug)]
pub struct Class {
    pub dim: usize,
    /// The bytes of a row and its state.
    pub row_bytes: usize,
    /// All rows that its tables can have.
    pub max_rows: usize,
    /// The slots that no other class can take from it.
    pub share: usize,
    /// The most slots that it may have, whatever the others do.
    pub ceiling: usize,
}

impl Class {
    fn slot_bytes(&self) -> usize {
        self.row_bytes + SLOT_OVERHEAD
    }
}

/// Room for a number of the widest rows, which the classes share by bytes.
#[derive(Debug)]
pub struct Budget {
    pub classes: Vec<Class>,
    /// The class of each table.
    pub table_classes: Vec<usize>,
    bytes: usize,
    /// Whether it has fewer rows than were asked for and than the tables can have.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    is_cut: bool,
}

impl Budget {
    /// The budget on the context's device, and whether to allocate it at once. Otherwise it is taken as it is needed.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn on(context: &Context, layout: &Layout, settings: &Settings) -> Result<(Self, bool)> {
        #[cfg(feature = "gpu")]
        if context.device() != fbgemm_core::Device::Cpu {
            let memory = fbgemm_gpu::Stream::open(context)?.info().memory;
            let asked = Self::new(layout, settings.rows, usize::MAX);
            let bytes = asked.classes.iter().map(|class| class.share * class.slot_bytes()).sum::<usize>();
            if asked.is_cut || bytes > memory / 4 * 3 {
                return Ok((Self::new(layout, settings.rows, memory / 4), false));
            }
            return Ok((asked, !settings.may_be_derived || bytes <= memory / 16));
        }
        Ok((Self::new(layout, settings.rows, settings.host_bytes.min(memory_limit() as usize / 4)), false))
    }

    /// For `rows` rows, or as many of the widest as `max_bytes` hold.
    fn new(layout: &Layout, rows: usize, max_bytes: usize) -> Self {
        let mut classes = Vec::<Class>::new();
        let mut table_classes = Vec::new();
        // Tables of fixed size share by their rows, and growing ones equally.
        let mut weights = Vec::new();
        for (table, row_bytes) in layout.plan.tables().iter().zip(layout.row_bytes()) {
            let class = classes.iter().position(|class| class.dim == table.dim).unwrap_or(classes.len());
            if class == classes.len() {
                classes.push(Class { dim: table.dim, row_bytes, max_rows: 0, share: 0, ceiling: 0 });
                weights.push(0);
            }
            classes[class].max_rows = if layout.growing { usize::MAX } else { classes[class].max_rows + table.rows };
            weights[class] += if layout.growing { 1 } else { table.rows as u128 };
            table_classes.push(class);
        }
        let widest = classes.iter().map(Class::slot_bytes).max().unwrap_or(1);
        let useful = if layout.growing { rows } else { rows.min(layout.plan.rows()) };
        let rows = useful.min(max_bytes / widest).min(MAX_ROWS);
        let total_weight = weights.iter().sum::<u128>().max(1);
        for (class, weight) in classes.iter_mut().zip(weights) {
            class.ceiling = rows.min(class.max_rows);
            class.share = class.ceiling.min((rows as u128 * weight / total_weight) as usize);
        }
        Self { classes, table_classes, bytes: rows * widest, is_cut: rows < useful }
    }

    pub fn shares(&self) -> Vec<usize> {
        self.classes.iter().map(|class| class.share).collect()
    }

    /// The slots that a class may have while the others have these.
    pub fn allowed(&self, class: usize, capacities: &[usize]) -> usize {
        let others = self.classes.iter().zip(capacities).enumerate().filter(|&(other, _)| other != class);
        let taken: usize = others.map(|(_, (other, &slots))| slots.max(other.share) * other.slot_bytes()).sum();
        let own = &self.classes[class];
        (self.bytes.saturating_sub(taken) / own.slot_bytes()).max(own.share).min(own.ceiling)
    }

    /// The sum of each class's numbers, from one for each table.
    pub fn by_class(&self, of_table: impl Fn(usize) -> usize) -> Vec<usize> {
        let mut sums = vec![0; self.classes.len()];
        for (table, &class) in self.table_classes.iter().enumerate() {
            sums[class] += of_table(table);
        }
        sums
    }
}
