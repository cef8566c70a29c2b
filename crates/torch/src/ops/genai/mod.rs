//! The operators of the GenAI crates.

mod attention;
mod cache;
mod collectives;
mod convolution;
mod gemm;
mod micro;
mod moe;
mod nccl;
mod quantizers;
mod ranks;
mod setup;
mod writers;

use fbgemm::genai::quantize::Quantized;
use fbgemm::{Error, ErrorKind, Result, Tensor};

/// For a quantizer that works its scales out.
fn codes_and_scales(quantized: Quantized) -> Result<(Tensor, Tensor)> {
    let fixed = || Error::new(ErrorKind::InvalidArgument, "a quantizer with a fixed scale returns none");
    Ok((quantized.codes, quantized.scales.ok_or_else(fixed)?))
}
