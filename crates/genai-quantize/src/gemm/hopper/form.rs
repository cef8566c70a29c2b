//! The combinations of types and main loop that `gemm_hopper.cu` has.

use super::config::TILE_N;
use super::prepare_int4;
use crate::formats::ElementType;
use crate::gemm::problem::{Grouping, Operand, Problem, Scaling};
use fbgemm_codegen::DeviceType;

/// How `w` reaches the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, DeviceType)]
pub(super) enum Mainloop {
    /// From shared memory, with K contiguous.
    Direct,
    /// From shared memory, with N contiguous.
    TransposedW,
    /// As `TransposedW`, with `x` transposed too, in groups along K.
    GroupedK,
    /// As `Direct`, with FP8 accumulators that are promoted to `f32` after each stage.
    Promoted,
    /// Through registers, from E4M3.
    UpcastFp8,
    /// Through registers, from 4-bit integers in row-major order.
    PackedInt4,
    /// Through registers, from 4-bit integers that lie in the order of the fragments.
    ShuffledInt4,
    /// Through registers, from 4-bit integers in row-major order to FP8, with their scales applied by promotion.
    PromotedInt4,
}

/// Named for the type of `x`, and for that of `w` unless it is the same or both are FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, DeviceType)]
pub(super) enum Form {
    E4m3,
    /// With no block scales, or one pair of them for each warp's part of a tile.
    E4m3Promoted,
    /// With block scales that differ among a warp's rows of `x`.
    E4m3PromotedByRowOfX,
    /// With block scales that differ among a tile's rows of `w`.
    E4m3PromotedByRow,
    E4m3ByInt4,
    E4m3ByShuffledInt4,
    E5m2,
    E5m2Promoted,
    Int8,
    F16,
    F16TransposedW,
    F16GroupedK,
    Bf16,
    Bf16TransposedW,
    Bf16GroupedK,
    Bf16ByE4m3,
    Bf16ByInt4,
    Bf16ByShuffledInt4,
    /// These two have quantization groups that are no multiple of 128.
    Bf16ByFineInt4,
    Bf16ByFineShuffledInt4,
}

impl Form {
    pub fn of(problem: &Problem, fast_accumulation: bool) -> Option<Self> {
        use ElementType::{BF16, E4M3, E5M2, F16, F32, I8, Int4, Int4ForBf16, Int4ForFp8};

        if problem.k == 0 || problem.groups == 0 {
            return None;
        }
        let Problem { x, w, .. } = problem;
        let x_type = x.codes.element_type;
        let types = (x_type, w.codes.element_type);
        let unscaled = x.scaling == Scaling::None && w.scaling == Scaling::None;
        let stores_16_bits = problem.accumulate == 0 && problem.out_type == if x_type == F16 { F16 } else { BF16 };
        if problem.grouping == Grouping::AlongK {
            return match types {
                _ if !unscaled || !(stores_16_bits || problem.out_type == F32) => None,
                (F16, F16) => Some(Self::F16GroupedK),
                (BF16, BF16) => Some(Self::Bf16GroupedK),
                _ => None,
            };
        }
        if !stores_16_bits {
            return None;
        }
        let has_scale_per_stage = |operand: &Operand| {
            matches!(operand.scaling, Scaling::Blocks | Scaling::BlocksByGroup)
                && operand.scales.element_type == F32
                && (operand.block_k.is_multiple_of(128) || operand.block_k >= problem.k)
        };
        let can_promote = unscaled || (has_scale_per_stage(x) && has_scale_per_stage(w));
        let has_scale_per_tile = unscaled || w.block_rows.is_multiple_of(TILE_N) || w.block_rows >= w.rows;
        // Groups along M may start at any row.
        let x_blocks_align = x.block_rows.is_multiple_of(16) && problem.grouping != Grouping::AlongM;
        let has_scale_per_warp = unscaled || x_blocks_align || x.block_rows >= x.rows;
        let w_is_transposed = w.codes.strides.row == 1 && w.codes.strides.k != 1;
        let int4_groups_fit = x.scaling == Scaling::None && w.block_k.is_multiple_of(tile_k(x_type));
        let groups_are_fine = !w.block_k.is_multiple_of(128);
        match types {
            (E4M3, E4M3) if unscaled && fast_accumulation => Some(Self::E4m3),
            (E5M2, E4M3) if unscaled && fast_accumulation => Some(Self::E5m2),
            (E4M3, E4M3) if can_promote && has_scale_per_tile && has_scale_per_warp => Some(Self::E4m3Promoted),
            (E4M3, E4M3) if can_promote && has_scale_per_tile => Some(Self::E4m3PromotedByRowOfX),
            (E4M3, E4M3) if can_promote => Some(Self::E4m3PromotedByRow),
            (E5M2, E4M3) if can_promote => Some(Self::E5m2Promoted),
            // With a longer K the accumulators could overflow.
            (I8, I8) if unscaled && problem.k < 1 << 17 => Some(Self::Int8),
            (F16, F16) if unscaled => Some(if w_is_transposed { Self::F16TransposedW } else { Self::F16 }),
            (BF16, BF16) if unscaled => Some(if w_is_transposed { Self::Bf16TransposedW } else { Self::Bf16 }),
            (BF16, E4M3) if unscaled => Some(Self::Bf16ByE4m3),
            (BF16, Int4) if int4_groups_fit && groups_are_fine => Some(Self::Bf16ByFineInt4),
            (BF16, Int4ForBf16) if int4_groups_fit && groups_are_fine => Some(Self::Bf16ByFineShuffledInt4),
            (BF16, Int4) if int4_groups_fit => Some(Self::Bf16ByInt4),
            (BF16, Int4ForBf16) if int4_groups_fit => Some(Self::Bf16ByShuffledInt4),
            (E4M3, Int4) if int4_groups_fit && prepare_int4::can_read(&x.codes) => Some(Self::E4m3ByInt4),
            (E4M3, Int4ForFp8) if int4_groups_fit => Some(Self::E4m3ByShuffledInt4),
            _ => None,
        }
    }

    pub fn x_type(self) -> ElementType {
        match self {
            Self::E4m3Promoted | Self::E4m3PromotedByRowOfX | Self::E4m3PromotedByRow => ElementType::E4M3,
            Self::E4m3 | Self::E4m3ByInt4 | Self::E4m3ByShuffledInt4 => ElementType::E4M3,
            Self::E5m2 | Self::E5m2Promoted => ElementType::E5M2,
            Self::Int8 => ElementType::I8,
            Self::F16 | Self::F16TransposedW | Self::F16GroupedK => ElementType::F16,
            Self::Bf16 | Self::Bf16TransposedW | Self::Bf16GroupedK => ElementType::BF16,
            Self::Bf16ByE4m3 | Self::Bf16ByInt4 | Self::Bf16ByShuffledInt4 => ElementType::BF16,
            Self::Bf16ByFineInt4 | Self::Bf16ByFineShuffledInt4 => ElementType::BF16,
        }
    }

    pub fn mainloop(self) -> Mainloop {
        match self {
            Self::E4m3 | Self::E5m2 | Self::Int8 | Self::F16 | Self::Bf16 => Mainloop::Direct,
            Self::F16TransposedW | Self::Bf16TransposedW => Mainloop::TransposedW,
            Self::F16GroupedK | Self::Bf16GroupedK => Mainloop::GroupedK,
            Self::E4m3Promoted | Self::E4m3PromotedByRowOfX | Self::E4m3PromotedByRow => Mainloop::Promoted,
            Self::E5m2Promoted => Mainloop::Promoted,
            Self::E4m3ByInt4 => Mainloop::PromotedInt4,
            Self::Bf16ByE4m3 => Mainloop::UpcastFp8,
            Self::Bf16ByInt4 | Self::Bf16ByFineInt4 => Mainloop::PackedInt4,
            Self::Bf16ByShuffledInt4 | Self::Bf16ByFineShuffledInt4 | Self::E4m3ByShuffledInt4 => {
                Mainloop::ShuffledInt4
            }
        }
    }

    /// Whether the tile takes the loop of `unswapped.cuh`, which needs operands of one type.
    pub fn is_unswapped(self, tile_m: usize) -> bool {
        matches!(self, Self::E4m3Promoted | Self::E4m3PromotedByRowOfX) && tile_m >= 128
    }

    /// Whether the tile takes the loop of `short_int4.cuh`.
    pub fn is_short_int4(self, tile_m: usize) -> bool {
        matches!(self, Self::Bf16ByInt4 | Self::Bf16ByShuffledInt4) && tile_m == 16
    }

    pub fn w_is_int4(self) -> bool {
        matches!(self.mainloop(), Mainloop::PackedInt4 | Mainloop::ShuffledInt4 | Mainloop::PromotedInt4)
    }

    pub fn tile_k(self) -> usize {
        tile_k(self.x_type())
    }

    /// Where `w` is narrower than `x` and the tile is short, a stage holds several K-tiles.
    pub fn k_tiles_per_stage(self, tile_m: usize) -> usize {
        let upcasts_w = self.w_is_int4() || self.mainloop() == Mainloop::UpcastFp8;
        match tile_m {
            _ if self == Self::E4m3ByInt4 => 1,
            ..=16 if self.w_is_int4() => 256 / self.tile_k(),
            ..=64 if upcasts_w => 128 / self.tile_k(),
            _ => 1,
        }
    }

    /// The most quantization groups of 4-bit integers that reach into a stage.
    pub fn groups_per_stage(self, tile_m: usize) -> usize {
        if self.is_short_int4(tile_m) { 2 } else { self.k_tiles_per_stage(tile_m) }
    }

    /// Short tiles leave room for a second block, which hides the first one's stalls.
    pub fn blocks_per_sm(self, tile_m: usize, cluster_size: usize) -> usize {
        // That loop gains more from registers, but large clusters must share SMs if they are all to find room.
        if self.is_short_int4(tile_m) && cluster_size <= 2 {
            return 1;
        }
        let is_plain = matches!(self.mainloop(), Mainloop::Direct | Mainloop::TransposedW);
        if tile_m <= 32 || (tile_m == 64 && is_plain) { 2 } else { 1 }
    }
}

/// A K-tile is 128 bytes of each row of `x`: the width of the swizzle.
fn tile_k(x_type: ElementType) -> usize {
    128 / x_type.size()
}
