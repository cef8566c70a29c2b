//! Chooses the tile and the stages of `attention_hopper.cu`, whose shared memory `rings.cuh` lays out.

/// The rows of a consumer, and the elements of a row in one TMA copy. Shared memory is counted in such boxes.
pub(super) const BOX: usize = 64;
pub(super) const WARP_ROWS: usize = 16;
/// That is 224 KiB. The other 3 hold tasks, barriers and a softmax's statistics.
const SHARED_BOXES: usize = 28;
const MOST_STAGES: usize = 4;

/// The dim that the kernel computes with. TMA fills the rest with zeros.
pub(super) fn padded(dim: u32) -> u32 {
    if dim <= 32 { 32 } else { dim.next_multiple_of(BOX as u32) }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub dim: usize,
    pub value_dim: usize,
    pub backward: bool,
    pub has_bias: bool,
    /// Whether larger tiles would leave SMs idle.
    pub few_rows: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Config {
    /// Warpgroups, each with [`BOX`] rows.
    pub consumers: usize,
    pub row_stages: usize,
    pub first_stages: usize,
    pub second_stages: usize,
    /// The boxes through which each consumer's results leave. Without any, they go straight from its registers.
    pub staging_panels: usize,
}

impl Shape {
    /// Whether a consumer lacks the registers for the gradients of both the keys and the values.
    pub fn separates_values(&self) -> bool {
        self.dim + self.value_dim > 256
    }

    pub fn config(&self) -> Config {
        let widest = self.dim.max(self.value_dim);
        // Three share each load among more rows, and hide each other's score functions better, but have fewer registers.
        let fits_three = widest <= if self.backward { 64 } else { 128 };
        let consumers = if self.few_rows { 1 } else { 2 + usize::from(fits_three) };

        let [panels, value_panels] = [self.dim, self.value_dim].map(|dim| dim.div_ceil(BOX));
        let rows = consumers * (panels + if self.backward { value_panels } else { 0 });
        let first = panels + if self.has_bias { consumers } else { 0 };
        let second = value_panels;
        let row_stages = if widest <= BOX { 2 } else { 1 };
        let free = SHARED_BOXES - row_stages * rows;
        // The bias's gradient always leaves through TMA.
        let spare = free.saturating_sub(2 * first + second) / consumers;
        let staging_panels = spare.clamp(self.has_bias.into(), widest.div_ceil(BOX).min(2));
        let free = free - consumers * staging_panels;
        let second_stages = (free / (first + second)).min(MOST_STAGES);
        let first_stages = ((free - second_stages * second) / first).min(MOST_STAGES);
        Config { consumers, row_stages, first_stages, second_stages, staging_panels }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_has_stages_that_fit() {
        let dims = [32, 64, 128, 192, 256];
        let flags = [(false, false), (false, true), (true, false)];
        for (dim, value_dim) in dims.into_iter().flat_map(|dim| dims.map(|value_dim| (dim, value_dim))) {
            for ((backward, few_rows), has_bias) in flags.into_iter().flat_map(|pair| [(pair, false), (pair, true)]) {
                let shape = Shape { dim, value_dim, backward, has_bias, few_rows };
                let config = shape.config();
                let [first, second] = [dim, value_dim].map(|dim| dim.div_ceil(BOX));
                let rows = config.row_stages * (first + usize::from(backward) * second);
                let bias = usize::from(has_bias) * config.first_stages;
                let columns = config.first_stages * first + config.second_stages * second;
                assert!(
                    config.consumers * (rows + bias + config.staging_panels) + columns <= SHARED_BOXES,
                    "{shape:?}"
                );
                assert!(config.first_stages > 0 && config.second_stages > 0, "{shape:?}");
            }
        }
    }
}
