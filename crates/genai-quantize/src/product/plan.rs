//! Chooses the variant of `product_hopper.cu` for a shape.

use crate::formats::Kind;
use fbgemm_gpu::hopper::{Clusters, MAX_SHARED};

pub(super) const FEATURES: usize = 128;

/// How `w` reaches the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(super) enum Feed {
    Direct,
    /// Transposed.
    Across,
    /// Transposed, as `x` is, in groups along the sum.
    Deep,
    /// Directly, with sums that move to `f32` after each stage.
    Promoted,
    /// Through registers, from E4M3.
    Widened,
    /// Through registers, from 4-bit integers.
    Packed,
    Shuffled,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub x: Kind,
    pub feed: Feed,
    pub groups: usize,
    /// Of a typical group.
    pub rows: usize,
    /// Whether groups may have any other numbers of rows.
    pub ragged: bool,
    pub features: usize,
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    /// The most rows of a tile.
    pub tokens: usize,
    pub cluster: usize,
    /// Whether a cluster's blocks split the sum. Otherwise they share `x`.
    pub split: bool,
}

impl Shape {
    /// The places in 128 bytes of `x`.
    pub fn slab(&self) -> usize {
        128 / self.x.size()
    }

    /// The slabs of a stage, as in `pipeline.cuh`.
    pub fn slabs(&self, tokens: usize) -> usize {
        match tokens {
            _ if self.feed < Feed::Widened => 1,
            ..=16 if self.feed >= Feed::Packed => 256 / self.slab(),
            ..=64 => 128 / self.slab(),
            _ => 1,
        }
    }

    fn tiles(&self, plan: Plan) -> usize {
        let wide = FEATURES * if plan.split { 1 } else { plan.cluster };
        self.groups * self.rows.div_ceil(plan.tokens) * self.features.div_ceil(wide)
    }

    /// Roughly the cycles that the busiest multiprocessor takes.
    fn cost(&self, plan: Plan, processors: usize) -> usize {
        let width = self.rows.div_ceil(self.rows.div_ceil(plan.tokens)).next_multiple_of(plan.tokens.min(64));
        let (parts, sharers) = if plan.split { (plan.cluster, 1) } else { (1, plan.cluster) };
        let (w_bytes, unpacking) = match self.feed {
            Feed::Packed | Feed::Shuffled => (FEATURES * self.slab() / 2, 280),
            Feed::Widened => (FEATURES * self.slab(), 280),
            _ => (FEATURES * 128, 0),
        };
        let slab = (4 * width + 32).max((w_bytes + 128 * width / sharers) / 40).max(unpacking);
        let tile =
            self.depth.div_ceil(self.slab()).div_ceil(parts) * slab + 8 * width + if plan.split { 2500 } else { 1000 };
        (self.tiles(plan) * plan.cluster).div_ceil(processors) * tile
    }

    pub fn plan(&self, processors: usize) -> Plan {
        let narrowest = if self.feed == Feed::Deep { 64 } else { 16 };
        let widest = if self.feed == Feed::Promoted { 128 } else { 256 };
        // Ragged groups get room for more than their mean.
        let tokens = (self.rows * if self.ragged { 2 } else { 1 }).next_power_of_two().clamp(narrowest, widest);
        let whole = |tokens| Plan {
            tokens,
            cluster: if tokens > 64 && self.features > FEATURES { 2 } else { 1 },
            split: false,
        };
        if self.ragged || self.feed == Feed::Deep {
            return whole(tokens);
        }
        let narrow = tokens.min(64);
        let steps = self.depth.div_ceil(self.slab() * self.slabs(narrow));
        let splits = [2, 4, 8].map(|cluster| Plan { tokens: narrow, cluster, split: true });
        let splits = splits.into_iter().filter(|&plan| plan.cluster <= steps && self.tiles(plan) < 2 * processors);
        let plans = [tokens, tokens.min(128), narrow].map(whole).into_iter().chain(splits);
        plans.min_by_key(|&plan| self.cost(plan, processors)).unwrap_or(whole(tokens))
    }

    /// The launch. A cluster that splits a sum takes only one tile.
    pub fn clusters(&self, plan: Plan, processors: usize) -> Clusters {
        // As in `product_hopper.cu`.
        let resident = if plan.tokens <= 32 || (plan.tokens == 64 && self.feed <= Feed::Across) { 2 } else { 1 };
        let room = if plan.split { usize::MAX } else { (resident * processors / plan.cluster).max(1) };
        let count = self.tiles(plan).min(room);
        // Blocks that start early go wherever there is room, so few blocks must leave none for each other.
        let sharers = if plan.split || count > processors { resident } else { 1 };
        Clusters {
            count: count as u32,
            blocks: plan.cluster as u32,
            threads: if resident == 2 { 320 } else { 384 },
            // Each block also costs a kilobyte that is not its own.
            shared: (MAX_SHARED + 1024) / sharers as u32 - 1024,
            // Early blocks of a split sum crowd onto the first free multiprocessors, and then take up to half as long again.
            early: !plan.split,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_fill_the_chip() {
        let plan = |rows, features, depth| {
            let shape = Shape { x: Kind::E4M3, feed: Feed::Direct, groups: 1, rows, ragged: false, features, depth };
            let Plan { tokens, cluster, split } = shape.plan(132);
            (tokens, cluster, split)
        };
        assert_eq!(plan(4096, 4096, 4096), (256, 2, false));
        assert_eq!(plan(4, 32768, 4096), (16, 1, false));
        assert_eq!(plan(4, 4096, 16384), (16, 4, true));
        assert_eq!(plan(4, 128, 128), (16, 1, false));
    }
}
