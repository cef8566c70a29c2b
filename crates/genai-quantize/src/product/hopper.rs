//! Launches `product_hopper.cu`, for the formats and layouts that it has.

use super::gpu::Job;
use super::layout::{Grouping, Layout, Numbers, Operand, Scaling};
use super::plan::{FEATURES, Feed, Plan, Shape};
use crate::formats::Kind;
use crate::kernels::PRODUCT_HOPPER;
use crate::rescale::rescale;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::{TensorMap, Tiling};

#[repr(C)]
struct Launch {
    /// Of `x`, `w`, the result, the scales of `w` and their zero points.
    maps: [TensorMap; 5],
    job: Job,
    shared_bytes: u32,
    maps_out: u32,
    /// Whether each element of `w` is read only once.
    streams_w: u32,
}

fn feed(p: &Layout, fast: bool) -> Option<Feed> {
    let x = &p.x;
    let w = &p.w;
    let has_blocks = |of: &Operand| {
        let whole = of.block_places.is_multiple_of(128) || of.block_places >= p.depth;
        matches!(of.scaling, Scaling::Blocks | Scaling::BlocksByGroup) && of.scales.kind == Kind::F32 && whole
    };
    let plain = x.scaling == Scaling::None && w.scaling == Scaling::None;
    let runs = x.scaling == Scaling::None && w.block_places.is_multiple_of(128 / x.codes.kind.size());
    let out = if x.codes.kind == Kind::F16 { Kind::F16 } else { Kind::BF16 };
    let is_plainly_stored = p.adds == 0 && p.out_kind == out;
    let is_deep = p.grouping == Grouping::Deep && plain && (is_plainly_stored || p.out_kind == Kind::F32);
    match (x.codes.kind, w.codes.kind) {
        _ if p.depth == 0 || p.groups == 0 => None,
        (Kind::F16, Kind::F16) | (Kind::BF16, Kind::BF16) if is_deep => Some(Feed::Deep),
        _ if p.grouping == Grouping::Deep || !is_plainly_stored => None,
        (Kind::E4M3 | Kind::E5M2, Kind::E4M3) if plain && fast => Some(Feed::Direct),
        (Kind::E4M3 | Kind::E5M2, Kind::E4M3) if plain || (has_blocks(x) && has_blocks(w)) => Some(Feed::Promoted),
        // Longer sums could overflow.
        (Kind::I8, Kind::I8) if plain && p.depth < 1 << 17 => Some(Feed::Direct),
        (Kind::F16, Kind::F16) | (Kind::BF16, Kind::BF16) if plain => {
            Some(if w.codes.line == 1 && w.codes.place != 1 { Feed::Across } else { Feed::Direct })
        }
        (Kind::BF16, Kind::E4M3) if plain => Some(Feed::Widened),
        (Kind::BF16, Kind::Int4) if runs => Some(Feed::Packed),
        (Kind::BF16, Kind::Int4ForBf16) | (Kind::E4M3, Kind::Int4ForFp8) if runs => Some(Feed::Shuffled),
        _ => None,
    }
}

/// Tiles of a stack of matrices whose rows are contiguous. `strides` count elements.
fn tiling(data: *const u8, element: usize, extents: [usize; 3], strides: [usize; 2], tile: [usize; 2]) -> Tiling {
    // An axis of one has any stride.
    let pitches = [0, 1].map(|axis| if extents[axis + 1] == 1 { 16 } else { strides[axis] * element });
    Tiling { data, element: element as u32, extents, pitches, tile: tile.map(|extent| extent as u32), swizzled: true }
}

/// # Safety
/// The codes must have these extents, the places first, and stay live during `'a`.
unsafe fn view_of<'a>(stream: &Stream<'_>, codes: Numbers, [width, lines, matrices]: [usize; 3]) -> Result<View<'a>> {
    let dtype = match codes.kind {
        Kind::E4M3 => DType::F8E4M3,
        Kind::E5M2 => DType::F8E5M2,
        kind => kind.float().unwrap_or(DType::U8),
    };
    let strides = [codes.group, codes.line, codes.place];
    // SAFETY: the caller's promise.
    unsafe { View::from_raw_parts(codes.data, dtype, stream.info().device, &[matrices, lines, width], &strides) }
}

/// Tiles of codes, from a dense copy if the copy engine cannot follow their strides.
fn codes(
    stream: &Stream<'_>,
    codes: Numbers,
    extents: [usize; 3],
    tile: [usize; 2],
) -> Result<(Tiling, Option<Tensor>)> {
    let size = codes.kind.size();
    let [width, lines, _] = extents;
    let direct = tiling(codes.data, size, extents, [codes.line, codes.group], tile);
    if codes.place == 1 && direct.is_possible() {
        return Ok((direct, None));
    }
    let dense = |data| tiling(data, size, extents, [width, lines * width], tile);
    if !dense(std::ptr::null()).is_possible() {
        return Ok((Tiling { extents: [0; 3], ..direct }, None));
    }
    // SAFETY: callers give the codes' own extents.
    let copy = stream.context().copy(unsafe { view_of(stream, codes, extents)? })?;
    Ok((dense(copy.data()), Some(copy)))
}

/// In the order of a launch's maps.
type Tilings = [Option<Tiling>; 5];

/// All tiles, and the copies that those may be of.
fn tilings(stream: &Stream<'_>, p: &Layout, shape: &Shape, plan: Plan) -> Result<(Tilings, [Option<Tensor>; 2])> {
    let x = &p.x;
    let w = &p.w;
    let Shape { feed, depth, groups, features, .. } = *shape;
    let piece = plan.tokens.min(64);
    let slab = shape.slab();
    let slabs = shape.slabs(plan.tokens);
    let across = |of: &Operand, matrices| {
        codes(
            stream,
            Numbers { line: of.codes.place, place: of.codes.line, ..of.codes },
            [of.lines, depth, matrices],
            [64, slab],
        )
    };
    let of_x = match feed {
        Feed::Deep => across(x, 1)?,
        _ => codes(stream, x.codes, [depth, x.lines, p.matrices()], [slab, piece])?,
    };
    let of_w = match feed {
        Feed::Across => across(w, groups)?,
        Feed::Deep => across(w, 1)?,
        Feed::Packed => codes(stream, w.codes, [depth / 2, features, groups], [slabs * slab / 2, FEATURES])?,
        Feed::Shuffled => {
            // An element is one thread's part of one product, and a row has those of all features.
            let width = w.codes.kind.tile_width();
            let words = 2 * features;
            let extents = [words, depth / width, groups];
            let strides = [words, words * depth / width];
            (Tiling { swizzled: false, ..tiling(w.codes.data, width / 4, extents, strides, [256, 4 * slabs]) }, None)
        }
        _ => codes(stream, w.codes, [depth, features, groups], [slabs * slab, FEATURES])?,
    };
    let of_runs = |numbers: Numbers| {
        let size = if w.scaling == Scaling::Tables { 8 } else { numbers.kind.size() };
        let extents = [features, depth / w.block_places, groups];
        let strides = [numbers.place, numbers.group];
        let tiling = Tiling { swizzled: false, ..tiling(numbers.data, size, extents, strides, [FEATURES, slabs]) };
        (feed >= Feed::Packed && !numbers.data.is_null()).then_some(tiling)
    };
    let of_out = tiling(p.out, 2, [features, x.lines, p.matrices()], [features, x.lines * features], [64, piece]);
    let all =
        [Some(of_x.0), Some(of_w.0), Some(of_out).filter(Tiling::is_possible), of_runs(w.scales), of_runs(w.zeros)];
    Ok((all, [of_x.1, of_w.1]))
}

/// Whether the product was one for this kernel.
///
/// # Safety
/// As for `gpu::run`.
pub(super) unsafe fn run(stream: &Stream<'_>, mut job: Job, fast: bool, processors: usize) -> Result<bool> {
    let narrow = job.layout.x.codes;
    let p = &mut job.layout;
    // Weights with scales and zero points would lose bits as FP8, so `x` becomes BF16 instead.
    let widens = p.w.scaling == Scaling::Affine && matches!(narrow.kind, Kind::E4M3 | Kind::E5M2);
    if widens {
        p.x.codes = Numbers { group: p.x.lines * p.depth, line: p.depth, place: 1, kind: Kind::BF16, ..narrow };
    }
    let Some(feed) = feed(p, fast).filter(|_| stream.info().target.is_hopper()) else { return Ok(false) };
    let depth = p.depth;
    let groups = p.groups;
    let features = p.w.lines;
    let stacked = p.grouping == Grouping::Stacked;
    let rows = if stacked { p.x.lines.div_ceil(groups) } else { p.x.lines };
    let shape = Shape { x: p.x.codes.kind, feed, groups, rows, ragged: stacked, features, depth };
    let plan = shape.plan(processors);
    let scale_type = if p.w.scaling == Scaling::Affine { p.w.scales.kind } else { Kind::BF16 };
    let form = shape.x as u32 + 16 * feed as u32;
    let kernel =
        PRODUCT_HOPPER.with(&[form, plan.tokens as u32, plan.cluster as u32, plan.split.into(), scale_type as u32]);
    // The kernel counts a group's tiles in 32 bits.
    if !stream.can_run(kernel) || p.x.lines.div_ceil(plan.tokens) * features.div_ceil(FEATURES) >= 1 << 30 {
        return Ok(false);
    }
    let widen = || {
        // SAFETY: these are the operand's codes.
        let view = unsafe { view_of(stream, narrow, [depth, p.x.lines, p.matrices()])? };
        rescale(stream.context(), view, [None; 2], [1; 2], DType::BF16)
    };
    let widened = widens.then(widen).transpose()?;
    p.x.codes.data = widened.as_ref().map_or(narrow.data, |tensor| tensor.data());
    let (tilings, _copies) = tilings(stream, p, &shape, plan)?;
    if !tilings.iter().flatten().all(Tiling::is_possible) {
        return Ok(false);
    }

    let grid = shape.clusters(plan, processors);
    let streams_w = (rows <= plan.tokens / if stacked { 2 } else { 1 }).into();
    let maps_out = tilings[2].is_some().into();
    let mut launch = Launch { maps: [TensorMap::UNUSED; 5], job, shared_bytes: grid.shared, maps_out, streams_w };
    for (map, tiling) in launch.maps.iter_mut().zip(tilings) {
        if let Some(tiling) = tiling {
            *map = stream.tensor_map(&tiling)?;
        }
    }
    // SAFETY: the caller's promise, and the maps have the operands' extents and the variant's tiles.
    unsafe { stream.launch_clusters_untyped(kernel, "multiply_on_hopper", grid, &launch) }.map(|()| true)
}
