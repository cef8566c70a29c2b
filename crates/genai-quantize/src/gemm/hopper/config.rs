//! Chooses the tile, the cluster and the grid of `gemm_hopper.cu` for a shape.

use super::form::{Form, Mainloop};
use fbgemm_gpu::hopper::{ClusterGrid, MAX_SHARED};

pub(super) const TILE_N: usize = 128;

/// The rows of `x`, or of the output, in one TMA copy.
pub(super) fn box_m(tile_m: usize) -> usize {
    tile_m.min(64)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub form: Form,
    pub groups: usize,
    /// Of a typical group.
    pub m: usize,
    /// Whether groups may have any other M.
    pub ragged: bool,
    pub n: usize,
    pub k: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Config {
    /// The most rows of a tile.
    pub tile_m: usize,
    pub cluster_size: usize,
    /// Whether a cluster's blocks split K. Otherwise they split N, and multicast `x`.
    pub split_k: bool,
}

impl Config {
    /// The blocks that get each load of `x`.
    fn multicast_blocks(self) -> usize {
        if self.split_k { 1 } else { self.cluster_size }
    }

    fn k_splits(self) -> usize {
        if self.split_k { self.cluster_size } else { 1 }
    }
}

impl Shape {
    /// A cluster works on one of these at a time.
    fn cluster_tiles(&self, config: Config) -> usize {
        self.groups * self.m.div_ceil(config.tile_m) * self.n.div_ceil(TILE_N * config.multicast_blocks())
    }

    /// Roughly the cycles that the busiest SM takes.
    fn cost(&self, config: Config, num_sms: usize) -> usize {
        let tile_k = self.form.tile_k();
        let promotes_in_halves =
            self.form.is_unswapped(config.tile_m) || self.form.mainloop() == Mainloop::PromotedInt4;
        let row_step = if promotes_in_halves { config.tile_m.min(128) } else { box_m(config.tile_m) };
        let rows = self.m.div_ceil(self.m.div_ceil(config.tile_m)).next_multiple_of(row_step);
        let w_row_bytes = match self.form.mainloop() {
            _ if self.form.w_is_int4() => tile_k / 2,
            Mainloop::UpcastFp8 => tile_k,
            _ => 128,
        };
        // The slowest of the three limits a K-tile.
        let multiplying = match self.form.mainloop() {
            _ if promotes_in_halves => 5 * rows + 32,
            Mainloop::Promoted => 7 * rows + 32,
            _ => 4 * rows + 32,
        };
        let loading = (TILE_N * w_row_bytes + 128 * rows / config.multicast_blocks()) / 40;
        let upcasting = if w_row_bytes < 128 { 280 } else { 0 };
        let mainloop = self.k.div_ceil(tile_k).div_ceil(config.k_splits()) * multiplying.max(loading).max(upcasting);
        let epilogue = 8 * rows
            + match config.k_splits() {
                1 => 1000,
                2 => 2000,
                _ => 2500,
            };
        let waves = (self.cluster_tiles(config) * config.cluster_size).div_ceil(num_sms);
        waves * (mainloop + epilogue)
    }

    pub fn best_config(&self, num_sms: usize) -> Config {
        let mainloop = self.form.mainloop();
        let min_tile_m = if mainloop == Mainloop::GroupedK { 64 } else { 16 };
        let max_tile_m = if mainloop == Mainloop::Promoted && !self.form.is_unswapped(256) { 128 } else { 256 };
        // Ragged groups get room for more than their mean.
        let wanted_m = if self.ragged { 2 * self.m } else { self.m };
        let tile_m = wanted_m.next_power_of_two().clamp(min_tile_m, max_tile_m);
        let unsplit = |tile_m| {
            let cluster_size = if tile_m > 64 && self.n > TILE_N { 2 } else { 1 };
            Config { tile_m, cluster_size, split_k: false }
        };
        if self.ragged || mainloop == Mainloop::GroupedK {
            return unsplit(tile_m);
        }
        let short_tile_m = tile_m.min(64);
        let stages = self.k.div_ceil(self.form.tile_k() * self.form.k_tiles_per_stage(short_tile_m));
        // Only two blocks have room to exchange the accumulators of 128 rows.
        let split = [(short_tile_m, 2), (short_tile_m, 4), (short_tile_m, 8), (tile_m.min(128), 2)]
            .map(|(tile_m, cluster_size)| Config { tile_m, cluster_size, split_k: true })
            .into_iter()
            .filter(|&config| config.cluster_size <= stages && self.cluster_tiles(config) < 2 * num_sms);
        let candidates = [tile_m, tile_m.min(128), short_tile_m].map(unsplit).into_iter().chain(split);
        candidates.min_by_key(|&config| self.cost(config, num_sms)).unwrap_or(unsplit(tile_m))
    }

    /// Clusters are persistent, except that one which splits K takes only one tile.
    pub fn grid(&self, config: Config, num_sms: usize) -> ClusterGrid {
        let blocks_per_sm = self.form.blocks_per_sm(config.tile_m, config.cluster_size);
        let mut clusters = self.cluster_tiles(config);
        if !config.split_k {
            clusters = clusters.min((blocks_per_sm * num_sms / config.cluster_size).max(1));
        }
        // Under programmatic dependent launch, blocks go wherever there is room. So that a small grid spreads over the
        // SMs, each of its blocks takes all the shared memory. Large clusters could then not all find room.
        let is_small = config.cluster_size <= 2 && clusters * config.cluster_size <= num_sms;
        let occupancy = if is_small { 1 } else { blocks_per_sm };
        ClusterGrid {
            clusters: clusters as u32,
            blocks_per_cluster: config.cluster_size as u32,
            // The system reserves another kilobyte for each block.
            shared_bytes: (MAX_SHARED + 1024) / occupancy as u32 - 1024,
            // Other split-K blocks that start early crowd onto the first free SMs, and then take up to half as long again.
            pdl: !config.split_k || is_small,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn configs_fill_the_chip() {
        let best = |m, n, k| Shape { form: Form::E4m3, groups: 1, m, ragged: false, n, k }.best_config(132);
        assert_eq!(best(4096, 4096, 4096), Config { tile_m: 256, cluster_size: 2, split_k: false });
        assert_eq!(best(4, 32768, 4096), Config { tile_m: 16, cluster_size: 1, split_k: false });
        assert_eq!(best(4, 4096, 16384), Config { tile_m: 16, cluster_size: 4, split_k: true });
        assert_eq!(best(128, 8192, 8192), Config { tile_m: 128, cluster_size: 2, split_k: true });
        assert_eq!(best(4, 128, 128), Config { tile_m: 16, cluster_size: 1, split_k: false });
    }
}
