//! The calls to NCCL on emulated GPUs, with a mock of the library. That allows several ranks, and needs no GPU.

use crate::nccl;
use crate::ranks::Host;
use crate::two_ranks::build_mock;
use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor};
use fbgemm_genai_comm::{AllReduce, Communicator, UniqueId};
use fbgemm_testkit::{assert_error, floats, integers, to_f64};
use std::process::Command;

const ARGUMENT: &str = "--use-the-mock";
const RANKS: usize = 3;

/// A process loads one NCCL, so the checks run in another.
pub fn run_in_subprocess() {
    let directory = tempfile::tempdir().unwrap();
    let library = directory.path().join("mock.so");
    let run = || Command::new(std::env::current_exe().unwrap()).arg(ARGUMENT).env("FBGEMM_RS_NCCL", &library).output();
    let complaint = String::from_utf8(run().unwrap().stderr).unwrap();
    assert!(complaint.contains("mock.so is not a usable NCCL"), "{complaint}");

    build_mock(&library);
    let output = run().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

pub fn serve_if_asked() {
    if !std::env::args().any(|argument| argument == ARGUMENT) {
        return;
    }
    [nccl::one_rank, nccl::bias, nccl::bad_arguments].into_iter().for_each(|test| test(Host::emulated(32)));
    let host = Host::emulated(32);
    let id = UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..RANKS {
            let context = host.context(rank);
            scope.spawn(move || take_part(&context, Communicator::join(&context, &id, rank, RANKS).unwrap()));
        }
    });
    std::process::exit(0);
}

/// Element `at` of rank `r` is `10 r + at`.
fn take_part(context: &Context, mut nccl: Communicator) {
    let rank = nccl.rank();
    let value = |rank: usize, at: usize| 10 * rank + at;
    let sum = |at: usize| 30 + RANKS * at;
    let next = (rank + 1) % RANKS;
    let previous = (rank + RANKS - 1) % RANKS;
    let own: Vec<_> = (0..6).map(|at| value(rank, at) as i64).collect();
    let as_floats = floats(context, DType::F32, &own.iter().map(|&value| value as f64).collect::<Vec<_>>());
    for source in &[integers(context, DType::I32, &own), integers(context, DType::I64, &own), as_floats] {
        type Call<'a> = &'a dyn Fn(&mut Communicator, &mut Tensor) -> Result<()>;
        let mut check = |len: usize, call: Call<'_>, expected: &dyn Fn(usize) -> usize| {
            let mut target = context.zeros(source.dtype(), &[len]).unwrap();
            call(&mut nccl, &mut target).unwrap();
            assert_eq!(to_f64(context, &target), (0..len).map(|at| expected(at) as f64).collect::<Vec<_>>());
        };
        check(6, &|nccl, target| nccl.all_reduce(context, AllReduce::new(source, target)), &sum);
        check(2, &|nccl, target| nccl.reduce_scatter(context, source, target), &|at| sum(2 * rank + at));
        check(18, &|nccl, target| nccl.all_gather(context, source, target), &|at| value(at / 6, at % 6));
        check(6, &|nccl, target| nccl.broadcast(context, source, 1, target), &|at| value(1, at));
        check(6, &|nccl, target| nccl.all_to_all(context, source, target), &|at| value(at / 2, 2 * rank + at % 2));
        let pass_on = |nccl: &mut Communicator, target: &mut Tensor| {
            nccl.exchange(context, &[(next, source.view())], &mut [])?;
            nccl.exchange(context, &[], &mut [(previous, target.view_mut())])
        };
        check(6, &pass_on, &|at| value(previous, at));
    }

    let four = context.zeros(DType::F16, &[4]).unwrap();
    let mut halves = context.zeros(DType::F16, &[4]).unwrap();
    assert_error(nccl.all_to_all(context, &four, &mut halves), ErrorKind::InvalidArgument, &["among 3 ranks", "[4]"]);
    // The mock does not add this type.
    let refused = nccl.all_reduce(context, AllReduce::in_place(&mut halves));
    assert_error(refused, ErrorKind::Device, &["all_reduce: NCCL failed with invalid argument: said the mock"]);
}
