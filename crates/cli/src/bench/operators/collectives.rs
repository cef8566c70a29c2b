//! Our all-reduce kernels in a group of one rank. That shows what a call costs on its own GPU, and nothing of the
//! interconnect.

use super::{Sizes, Visitor, in_place};
use crate::bench::requests::{floats, noise};
use anyhow::Result;
use fbgemm::genai::comm::{AllReduce, PeerBuffer, PeerGroup};
use fbgemm::{Context, DType};
use std::cell::RefCell;

pub fn cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let buffer = PeerBuffer::new(context, 32 << 20)?;
    let len = 16 * samples;
    let value = |at| noise(seed, at);
    let handles = [buffer.handle()];
    let group = RefCell::new(PeerGroup::join(context, buffer, 0, &handles)?);
    let source = floats(context, DType::BF16, len, value)?;
    let target = || context.zeros(DType::BF16, &[len]).map(RefCell::new);
    visit(&[
        in_place(
            2 * len,
            0.0,
            &target()?,
            &|to| group.borrow_mut().one_shot_all_reduce(context, AllReduce::new(&source, to)),
            &value,
        ),
        in_place(
            2 * len,
            0.0,
            &target()?,
            &|to| group.borrow_mut().two_shot_all_reduce(context, AllReduce::new(&source, to)),
            &value,
        ),
    ])
}
