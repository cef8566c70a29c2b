//! The operators of the GenAI crates.

mod attention;
mod cache;
mod collectives;
mod moe;
pub mod nccl;
mod products;
mod quantizers;
pub mod ranks;
mod writers;

use crate::stack::Operator;
use fbgemm::genai::quantize::Quantized;
use fbgemm::{Error, Result, Tensor};

pub static GROUPS: &[&[Operator]] = &[
    attention::OPERATORS,
    collectives::OPERATORS,
    moe::OPERATORS,
    nccl::OPERATORS,
    products::OPERATORS,
    quantizers::OPERATORS,
    writers::OPERATORS,
];

/// The codes and the scales of a quantizer that works its scales out.
fn pair(quantized: Quantized) -> Result<(Tensor, Tensor)> {
    Ok((quantized.codes, quantized.scales.ok_or_else(|| Error::invalid("quantizer", "one with scales", "fixed"))?))
}
