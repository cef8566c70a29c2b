//! What Python's MX and NVFP4 quantizers call.

use super::codes_and_scales;
use crate::ops::quantize::exponent_rounding;
use fbgemm::genai::quantize::Quantizer;
use fbgemm::genai::quantize::internal::{self, RowPlaces, Source, Step};
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// `silu(input) * weight`, or with an `epsilon` each block normalized and multiplied by `weight`.
fn source<'a>(input: View<'a>, weight: Option<View<'a>>, epsilon: Option<f64>) -> Source<'a> {
    let step = match (weight, epsilon) {
        (None, _) => Step::None,
        (Some(gate), None) => Step::Gate(gate),
        (Some(weight), Some(epsilon)) => Step::Normalize { weight, epsilon: epsilon as f32 },
    };
    Source { step, ..Source::new(input) }
}

fn run(context: &Context, quantizer: Quantizer<'_>, source: &Source<'_>, tiled: bool) -> Result<(Tensor, Tensor)> {
    let quantizer = if tiled { quantizer } else { quantizer.transposed(false) };
    codes_and_scales(quantizer.run_on(context, source)?)
}

#[operator(fbgemm_rs)]
fn quantize_mx(
    context: &Context,
    input: View,
    fp4: bool,
    group_size: usize,
    rounding_mode: i64,
    tiled: bool,
    #[default(None)] weight: Option<View>,
    #[default(None)] epsilon: Option<f64>,
) -> Result<(Tensor, Tensor)> {
    let elements = if fp4 { Quantizer::mx(DType::F4E2M1X2).stored_as(DType::U8) } else { Quantizer::mx(DType::F8E4M3) };
    let quantizer = elements.micro_blocks(group_size, exponent_rounding(rounding_mode, 0)?);
    run(context, quantizer, &source(input, weight, epsilon), tiled)
}

/// `places` is empty, or what `locate_rows` gives.
#[operator(fbgemm_rs)]
fn quantize_nvfp4(
    context: &Context,
    input: View,
    global_scale: Option<View>,
    group_size: usize,
    powers_of_two: bool,
    tiled: bool,
    places: Vec<View>,
    weight: Option<View>,
    epsilon: Option<f64>,
) -> Result<(Tensor, Tensor)> {
    let quantizer = match places[..] {
        [] if powers_of_two => Quantizer::nvfp4_by_powers_of_two(global_scale, group_size),
        [] => Quantizer::nvfp4_of(global_scale, group_size),
        [starts, groups, within] if !powers_of_two => {
            Quantizer::nvfp4_stacked(global_scale, group_size, RowPlaces { starts, groups, within })
        }
        _ => return Err(Error::invalid("places", "empty, or three lists without `powers_of_two`", places.len())),
    };
    run(context, quantizer.stored_as(DType::U8), &source(input, weight, epsilon), tiled)
}

#[operator(fbgemm_rs, fake = (empty(m_sizes, [m_sizes.numel() + 1]), empty(m_sizes, [rows]), empty(m_sizes, [rows])))]
fn locate_rows(context: &Context, m_sizes: View, #[symbolic] rows: usize) -> Result<(Tensor, Tensor, Tensor)> {
    let RowPlaces { starts, groups, within } = internal::locate_rows(context, m_sizes, rows)?;
    Ok((starts, groups, within))
}

#[operator(fbgemm_rs, fake = empty(input, [m_sizes.numel()], float32))]
fn nvfp4_global_scales(context: &Context, input: View, m_sizes: View) -> Result<Tensor> {
    internal::global_scales(context, input, m_sizes)
}

#[operator(fbgemm_rs, fake = empty(
    scales,
    [((scales.shape[0] + 127) / 128 + m_sizes.numel()) * 128, (scales.shape[1] + 3) / 4 * 4],
))]
fn swizzle_scales(context: &Context, scales: View, m_sizes: View) -> Result<Tensor> {
    internal::swizzle_scales(context, scales, m_sizes)
}
