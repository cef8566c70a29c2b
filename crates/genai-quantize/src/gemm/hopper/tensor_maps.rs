//! How TMA sees the tensors of `gemm_hopper.cu`. A descriptor's axes go from the contiguous one outwards.

use super::config::{TILE_N, box_m};
use super::form::{Form, Mainloop};
use crate::formats::ElementType;
use crate::gemm::problem::{Operand, Problem, Scaling, Strided, Strides};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::TmaDescriptor;

pub(super) struct TmaDescriptors {
    pub x: TmaDescriptor,
    pub w: TmaDescriptor,
    /// `None` if TMA cannot address it. The kernel then uses plain stores.
    pub out: Option<TmaDescriptor>,
    /// These two are those of 4-bit integers.
    pub scales: Option<TmaDescriptor>,
    pub zeros: Option<TmaDescriptor>,
    /// What `x` and `w` point to, if they had strides that TMA cannot follow.
    _copies: Vec<Tensor>,
}

impl TmaDescriptors {
    /// `None` if TMA cannot address an operand.
    ///
    /// # Safety
    /// The problem must describe live memory on the stream's GPU, as `prepare_int4` leaves it if the form needs that.
    pub unsafe fn new(stream: &Stream<'_>, problem: &Problem, form: Form, tile_m: usize) -> Result<Option<Self>> {
        let Problem { ref x, ref w, k, groups, .. } = *problem;
        let m = x.rows;
        let n = w.rows;
        let tile_k = form.tile_k();
        let k_tiles = form.k_tiles_per_stage(tile_m);
        let stage_k = k_tiles * tile_k;
        let mut copies = Vec::new();
        // SAFETY: the caller's promise, and each call below gives the extents that its operand was checked for.
        let mut tile_codes = |codes, extents, tile| unsafe { tile_codes(stream, codes, extents, tile, &mut copies) };

        let x_descriptor = match form.mainloop() {
            Mainloop::GroupedK => tile_codes(transposed(x), [m, k, 1], [64, tile_k])?,
            Mainloop::PromotedInt4 => {
                tile_codes(x.codes, [x.codes.strides.row, m, problem.matrices()], [tile_k, box_m(tile_m)])?
            }
            _ => tile_codes(x.codes, [k, m, problem.matrices()], [tile_k, box_m(tile_m)])?,
        };
        let w_descriptor = match form.mainloop() {
            Mainloop::TransposedW => tile_codes(transposed(w), [n, k, groups], [64, tile_k])?,
            Mainloop::GroupedK => tile_codes(transposed(w), [n, k, 1], [64, tile_k])?,
            Mainloop::PackedInt4 | Mainloop::PromotedInt4 => {
                tile_codes(w.codes, [k / 2, n, groups], [stage_k / 2, TILE_N])?
            }
            Mainloop::ShuffledInt4 => {
                // An element is one thread's fragment of one wgmma, and a row has the fragments for all of N.
                let wgmma_k = w.codes.element_type.shuffled_tile_k();
                let fragments = 2 * n;
                let extents = [fragments, k / wgmma_k, groups];
                let strides = [fragments, fragments * k / wgmma_k];
                unswizzled(descriptor(w.codes.data, wgmma_k / 4, extents, strides, [2 * TILE_N, 4 * k_tiles]))
            }
            _ => tile_codes(w.codes, [k, n, groups], [stage_k, TILE_N])?,
        };
        let tile_int4_scales = |scales: Strided| {
            if !form.w_is_int4() || scales.data.is_null() {
                return None;
            }
            let size = if w.scaling == Scaling::Tables { 8 } else { scales.element_type.size() };
            let strides = [scales.strides.k, scales.strides.group];
            let tile = [TILE_N, form.groups_per_stage(tile_m)];
            Some(unswizzled(descriptor(scales.data, size, [n, k / w.block_k, groups], strides, tile)))
        };
        let zeros = match form.mainloop() {
            Mainloop::PromotedInt4 => {
                Some(tile_codes(w.zeros, [w.zeros.strides.row, n, groups], [stage_k / 2, TILE_N])?)
            }
            _ => tile_int4_scales(w.zeros),
        };
        let out = descriptor(problem.out, 2, [n, m, problem.matrices()], [n, m * n], [64, box_m(tile_m)]);
        let descriptors = Self {
            x: x_descriptor,
            w: w_descriptor,
            out: out.is_addressable().then_some(out),
            scales: tile_int4_scales(w.scales),
            zeros,
            _copies: copies,
        };
        let loaded = [Some(descriptors.x), Some(descriptors.w), descriptors.scales, descriptors.zeros];
        Ok(loaded.iter().flatten().all(TmaDescriptor::is_addressable).then_some(descriptors))
    }
}

/// An operand's codes as `[groups, K, rows]`.
fn transposed(operand: &Operand) -> Strided {
    let Strides { group, row, k } = operand.codes.strides;
    Strided { strides: Strides { group, row: k, k: row }, ..operand.codes }
}

/// Swizzled tiles of a batch of matrices whose rows are contiguous. `strides` count elements of `size` bytes.
fn descriptor(
    data: *const u8,
    size: usize,
    extents: [usize; 3],
    strides: [usize; 2],
    tile: [usize; 2],
) -> TmaDescriptor {
    // An axis of one has any stride.
    let pitches = [0, 1].map(|axis| if extents[axis + 1] == 1 { 16 } else { strides[axis] * size });
    TmaDescriptor {
        data,
        element: size as u32,
        extents,
        pitches,
        tile: tile.map(|extent| extent as u32),
        swizzled: true,
    }
}

fn unswizzled(descriptor: TmaDescriptor) -> TmaDescriptor {
    TmaDescriptor { swizzled: false, ..descriptor }
}

/// # Safety
/// The codes must have this shape, and stay live during `'a`.
pub(super) unsafe fn view_of<'a>(stream: &Stream<'_>, codes: Strided, shape: &[usize; 3]) -> Result<View<'a>> {
    let dtype = match codes.element_type {
        ElementType::E4M3 => DType::F8E4M3,
        ElementType::E5M2 => DType::F8E5M2,
        other => other.float().unwrap_or(DType::U8),
    };
    let Strides { group, row, k } = codes.strides;
    // SAFETY: the caller's promise.
    unsafe { View::from_raw_parts(codes.data, dtype, stream.info().device, shape, &[group, row, k]) }
}

/// Tiles of codes, from a contiguous copy if TMA cannot follow their strides. If it could not follow the copy's
/// either, none is made and the descriptor is not addressable.
///
/// # Safety
/// The codes must be live, with these extents.
unsafe fn tile_codes(
    stream: &Stream<'_>,
    codes: Strided,
    extents: [usize; 3],
    tile: [usize; 2],
    copies: &mut Vec<Tensor>,
) -> Result<TmaDescriptor> {
    let size = codes.element_type.size();
    let in_place = descriptor(codes.data, size, extents, [codes.strides.row, codes.strides.group], tile);
    if codes.strides.k == 1 && in_place.is_addressable() {
        return Ok(in_place);
    }
    let [columns, rows, matrices] = extents;
    let mut copied = descriptor(std::ptr::null(), size, extents, [columns, rows * columns], tile);
    if copied.is_addressable() {
        // SAFETY: the caller's promise.
        let copy = stream.context().copy(unsafe { view_of(stream, codes, &[matrices, rows, columns])? })?;
        copied.data = copy.data();
        copies.push(copy);
    }
    Ok(copied)
}
