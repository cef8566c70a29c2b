//! How kernels name an operator and an argument when they report bad data.

use super::{ListKind, Violation};
use crate::{DeviceInts, Ints, Operator};
use fbgemm_codegen::{ConstantType, DeviceType, Kernel, header};
use fbgemm_core::internal::lock;
use fbgemm_core::{Error, Result};
use fbgemm_gpu::{FaultSink, Stream, grid_stride_blocks};
use std::sync::Mutex;

const THREADS: usize = 256;

header!("checks.cuh", types(Checks, DeviceInts, Violation));

/// It grows only by string literals, so it stays short.
static NAMES: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

/// The number by which a kernel names an argument.
pub fn name_id(name: &'static str) -> u32 {
    let mut names = lock(&NAMES);
    let id = names.iter().position(|known| *known == name).unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    });
    id as u32
}

fn describe([code, position, found, bound]: [i64; 4]) -> Error {
    let name = lock(&NAMES).get(code as usize >> 8).copied().unwrap_or("an argument");
    Violation::from_number(code as u32 & 0xFF).error(name, position as usize, found, bound)
}

/// Where a kernel reports an operator's bad data. `checks.cuh` has its methods.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct Checks {
    sink: FaultSink,
}

pub fn checks(op: &Operator<'_>, stream: &Stream<'_>) -> Checks {
    Checks { sink: stream.fault_sink(op.name, describe, true) }
}

#[derive(Kernel)]
#[kernel(file = "check.cu", constants(THREADS))]
#[entry(check_list(CheckParams), threads = THREADS)]
struct CheckKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CheckParams {
    checks: Checks,
    list: DeviceInts,
    bound: i64,
    kind: ListKind,
}

pub(super) fn run(op: &Operator<'_>, list: &Ints<'_>, kind: ListKind, bound: usize) -> Result<()> {
    Stream::run(op, |stream| {
        let bound = i64::try_from(bound).unwrap_or(i64::MAX);
        let params = CheckParams { checks: checks(op, stream), list: list.device(), bound, kind };
        // SAFETY: the kernel only reads the list.
        unsafe { stream.launch(CheckKernel.check_list(), grid_stride_blocks(list.len(), 4 * THREADS), &params) }
    })
}
