//! NCCL with one rank, which is all that it allows on one GPU.

use crate::ranks::Host;
use crate::sums::{Call, Kind};
use fbgemm_core::internal::validate::FLOATS;
use fbgemm_core::{Context, DType, ErrorKind, Tensor};
use fbgemm_genai_comm::{AllReduce, Communicator, UniqueId};
use fbgemm_testkit::{assert_error, spread};
use std::time::Duration;

fn alone(host: &Host) -> (Context, Communicator) {
    let context = host.context(0).with_strict(true);
    let directory = tempfile::tempdir().unwrap();
    let id = UniqueId::through_file(directory.path().join("id"), 0, Duration::ZERO).unwrap();
    assert_eq!(UniqueId::through_file(directory.path().join("id"), 1, Duration::ZERO).unwrap(), id);
    let communicator = Communicator::join(&context, &id, 0, 1).unwrap();
    (context, communicator)
}

pub fn one_rank(host: Host) {
    let (context, mut nccl) = alone(&host);
    let context = &context;
    let values = (0..2000).collect::<Vec<i64>>();
    let source = context.copy(&values).unwrap();
    for (source, expected) in [(source.view(), values.clone()), (spread(&source, 1, 2), (1..2000).step_by(2).collect())]
    {
        let mut check = |call: &dyn Fn(&mut Communicator, &mut Tensor) -> fbgemm_core::Result<()>| {
            let mut target = context.zeros(DType::I64, source.shape()).unwrap();
            call(&mut nccl, &mut target).unwrap();
            assert_eq!(context.to_vec::<i64>(&target).unwrap(), expected);
        };
        check(&|nccl, target| nccl.all_reduce(context, AllReduce::new(source, target)));
        check(&|nccl, target| nccl.reduce_scatter(context, source, target));
        check(&|nccl, target| nccl.all_gather(context, source, target));
        check(&|nccl, target| nccl.broadcast(context, source, 0, target));
        check(&|nccl, target| nccl.all_to_all(context, source, target));
        check(&|nccl, target| nccl.exchange(context, &[(0, source)], &mut [(0, target.view_mut())]));
    }
    nccl.abort().unwrap();
}

pub fn bias(host: Host) {
    let (context, mut nccl) = alone(&host);
    for (&dtype, shape) in FLOATS.iter().flat_map(|dtype| [[0, 3], [5, 3], [33, 4096]].map(|shape| (dtype, shape))) {
        for axes in 0..3 {
            let call = Call::plain(Kind::OneShot, dtype, shape, 1);
            let call = Call { bias_axes: Some(axes), in_place: axes == 1, offset: axes % 2, ..call };
            let mut part = call.part(&context, 0);
            nccl.all_reduce(&context, part.all_reduce().unwrap()).unwrap();
            call.assert_near(&part.result(&context), &call.expected()[0]);
        }
    }
}

pub fn bad_arguments(host: Host) {
    let (context, mut nccl) = alone(&host);
    let context = &context;
    let zeros = |dtype, len| context.zeros(dtype, &[len]).unwrap();
    let three = zeros(DType::I32, 3);
    let mut four = zeros(DType::I32, 4);
    let mut flags = zeros(DType::Bool, 3);
    let refused = |result, words: &[&str]| assert_error::<()>(result, ErrorKind::InvalidArgument, words);
    refused(nccl.all_reduce(context, AllReduce::in_place(&mut flags)), &["all_reduce", "`target`", "bool"]);
    refused(nccl.all_reduce(context, AllReduce::in_place(&mut four).with_bias(&three)), &["`bias`", "i32"]);
    refused(nccl.reduce_scatter(context, &three, &mut four), &["`source`", "4 elements"]);
    refused(nccl.all_gather(context, &three, &mut four), &["`target`", "3 elements"]);
    refused(nccl.all_gather(context, &three, &mut flags), &["`source`", "bool"]);
    refused(nccl.all_gather(context, &[0i32; 4], &mut four), &["`source`", "on cpu"]);
    refused(nccl.all_to_all(context, &three, &mut four), &["`target`", "3 elements"]);
    refused(nccl.broadcast(context, &three, 0, &mut four), &["`source`", "4 elements"]);
    refused(nccl.broadcast(context, &three, 1, &mut four), &["`root`", "below 1"]);
    refused(nccl.exchange(context, &[(1, three.view())], &mut []), &["`rank`", "below 1"]);
    refused(nccl.exchange(context, &[(0, three.view())], &mut []), &["`targets`", "[12] bytes"]);
    refused(nccl.exchange(context, &[], &mut [(0, four.view_mut())]), &["`targets`", "[16]"]);
    refused(nccl.exchange(&Context::cpu(), &[], &mut []), &["`context`", "on cpu"]);
    nccl.exchange(context, &[], &mut []).unwrap();
}

/// The id is never given to NCCL, so this needs none.
pub fn ids_pass_through_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("id");
    let bytes = [5; 128];
    let soon = Duration::from_millis(20);
    assert_error(UniqueId::through_file(&path, 1, soon), ErrorKind::Io, &["rank 0 has not written", "20ms"]);
    std::fs::write(&path, &bytes[..100]).unwrap();
    assert_error(UniqueId::through_file(&path, 1, soon), ErrorKind::Io, &["rank 0 has not written"]);
    let id = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| UniqueId::through_file(&path, 1, Duration::from_secs(60)));
        std::thread::sleep(soon);
        std::fs::write(&path, bytes).unwrap();
        waiting.join().unwrap().unwrap()
    });
    assert_eq!(id.as_bytes(), bytes);
    assert_error(UniqueId::from_bytes(&bytes[..64]), ErrorKind::InvalidArgument, &["`id`", "128", "64"]);
    let join = |rank, ranks| Communicator::join(&Context::cpu(), &id, rank, ranks);
    assert_error(join(0, 0), ErrorKind::InvalidArgument, &["`ranks`", "is 0"]);
    assert_error(join(2, 2), ErrorKind::InvalidArgument, &["`rank`", "below 2"]);
    assert_error(join(0, 1), ErrorKind::InvalidArgument, &["`context`", "NVIDIA"]);
}
