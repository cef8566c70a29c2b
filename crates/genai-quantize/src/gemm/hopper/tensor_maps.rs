//! How TMA sees the tensors of `gemm_hopper.cu`. A tiling's axes go from the contiguous one outwards.

use super::config::{TILE_N, box_m};
use super::form::{Form, Mainloop};
use crate::formats::ElementType;
use crate::gemm::problem::{Operand, Problem, Scaling, Strided, Strides};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::Tiling;

pub(super) struct Tilings {
    pub x: Tiling,
    pub w: Tiling,
    /// `None` if TMA cannot address it. The kernel then uses plain stores.
    pub out: Option<Tiling>,
    /// These two are those of 4-bit integers.
    pub scales: Option<Tiling>,
    pub zeros: Option<Tiling>,
    /// What `x` and `w` point to, if they had strides that TMA cannot follow.
    _copies: Vec<Tensor>,
}

impl Tilings {
    /// `None` if TMA cannot address an operand.
    ///
    /// # Safety
    /// The problem must describe live memory on the stream's GPU.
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

        let x_tiling = match form.mainloop() {
            Mainloop::GroupedK => tile_codes(transposed(x), [m, k, 1], [64, tile_k])?,
            _ => tile_codes(x.codes, [k, m, problem.matrices()], [tile_k, box_m(tile_m)])?,
        };
        let w_tiling = match form.mainloop() {
            Mainloop::TransposedW => tile_codes(transposed(w), [n, k, groups], [64, tile_k])?,
            Mainloop::GroupedK => tile_codes(transposed(w), [n, k, 1], [64, tile_k])?,
            Mainloop::PackedInt4 => tile_codes(w.codes, [k / 2, n, groups], [stage_k / 2, TILE_N])?,
            Mainloop::ShuffledInt4 => {
                // An element is one thread's fragment of one wgmma, and a row has the fragments for all of N.
                let wgmma_k = w.codes.element_type.shuffled_tile_k();
                let fragments = 2 * n;
                let extents = [fragments, k / wgmma_k, groups];
                let strides = [fragments, fragments * k / wgmma_k];
                unswizzled(tiling(w.codes.data, wgmma_k / 4, extents, strides, [2 * TILE_N, 4 * k_tiles]))
            }
            _ => tile_codes(w.codes, [k, n, groups], [stage_k, TILE_N])?,
        };
        let tile_int4_scales = |scales: Strided| {
            if !form.w_is_int4() || scales.data.is_null() {
                return None;
            }
            let size = if w.scaling == Scaling::Tables { 8 } else { scales.element_type.size() };
            let strides = [scales.strides.k, scales.strides.group];
            Some(unswizzled(tiling(scales.data, size, [n, k / w.block_k, groups], strides, [TILE_N, k_tiles])))
        };
        let out = tiling(problem.out, 2, [n, m, problem.matrices()], [n, m * n], [64, box_m(tile_m)]);
        let tilings = Self {
            x: x_tiling,
            w: w_tiling,
            out: out.is_possible().then_some(out),
            scales: tile_int4_scales(w.scales),
            zeros: tile_int4_scales(w.zeros),
            _copies: copies,
        };
        let loaded = [Some(tilings.x), Some(tilings.w), tilings.scales, tilings.zeros];
        Ok(loaded.iter().flatten().all(Tiling::is_possible).then_some(tilings))
    }
}

/// An operand's codes as `[groups, K, rows]`.
fn transposed(operand: &Operand) -> Strided {
    let Strides { group, row, k } = operand.codes.strides;
    Strided { strides: Strides { group, row: k, k: row }, ..operand.codes }
}

/// Swizzled tiles of a batch of matrices whose rows are contiguous. `strides` count elements of `size` bytes.
fn tiling(data: *const u8, size: usize, extents: [usize; 3], strides: [usize; 2], tile: [usize; 2]) -> Tiling {
    // An axis of one has any stride.
    let pitches = [0, 1].map(|axis| if extents[axis + 1] == 1 { 16 } else { strides[axis] * size });
    Tiling { data, element: size as u32, extents, pitches, tile: tile.map(|extent| extent as u32), swizzled: true }
}

fn unswizzled(tiling: Tiling) -> Tiling {
    Tiling { swizzled: false, ..tiling }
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
/// either, none is made and the tiling is not possible.
///
/// # Safety
/// The codes must be live, with these extents.
unsafe fn tile_codes(
    stream: &Stream<'_>,
    codes: Strided,
    extents: [usize; 3],
    tile: [usize; 2],
    copies: &mut Vec<Tensor>,
) -> Result<Tiling> {
    let size = codes.element_type.size();
    let in_place = tiling(codes.data, size, extents, [codes.strides.row, codes.strides.group], tile);
    if codes.strides.k == 1 && in_place.is_possible() {
        return Ok(in_place);
    }
    let [columns, rows, matrices] = extents;
    let mut copied = tiling(std::ptr::null(), size, extents, [columns, rows * columns], tile);
    if copied.is_possible() {
        // SAFETY: the caller's promise.
        let copy = stream.context().copy(unsafe { view_of(stream, codes, &[matrices, rows, columns])? })?;
        copied.data = copy.data();
        copies.push(copy);
    }
    Ok(copied)
}
