//! How kernels name an operator and an argument when they report bad data.

use super::{List, Violation};
use crate::kernels::CHECK;
use crate::{DeviceInts, Ints, Operator};
use fbgemm_core::internal::lock;
use fbgemm_core::{Error, Result};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use std::sync::Mutex;

const RULES: [Violation; 9] = [
    Violation::AtLeast,
    Violation::AtMost,
    Violation::Exactly,
    Violation::Below,
    Violation::Distinct,
    Violation::SumAtMost,
    Violation::Total,
    Violation::Rows,
    Violation::Multiple,
];

/// It grows only by string literals, so it stays short.
static NAMES: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

/// The number by which a kernel names an argument.
pub fn name_id(name: &'static str) -> u32 {
    let mut names = lock(&NAMES);
    let place = names.iter().position(|known| *known == name).unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    });
    place as u32
}

fn describe([what, position, found, bound]: [i64; 4]) -> Error {
    let name = lock(&NAMES).get(what as usize >> 8).copied().unwrap_or("an argument");
    RULES[(what as usize & 0xFF) % RULES.len()].error(name, position as usize, found, bound)
}

/// `Checks` of `checks.cuh`: where a kernel reports this operator's bad data.
pub fn checks(op: &Operator<'_>, stream: &Stream<'_>) -> FaultSink {
    stream.fault_sink(op.name, describe, true)
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    list: DeviceInts,
    bound: i64,
    kind: u32,
}

pub(super) fn run(op: &Operator<'_>, list: &Ints<'_>, kind: List, bound: usize) -> Result<()> {
    Stream::run(op, |stream| {
        let bound = i64::try_from(bound).unwrap_or(i64::MAX);
        let params = Params { checks: checks(op, stream), list: list.device(), bound, kind: kind as u32 };
        // SAFETY: the kernel only reads the list.
        unsafe { stream.launch_untyped(CHECK.general(), "check_list", Grid::covering(list.len(), 1024, 256), &params) }
    })
}
