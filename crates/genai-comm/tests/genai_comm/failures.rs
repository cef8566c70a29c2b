//! Ranks that are missing or disagree, and bad arguments.

use crate::ranks::{Host, Rank, TIMEOUT, together};
use crate::sums::{Call, KINDS, Kind, Part};
use fbgemm_core::{Context, DType, ErrorKind, Result};
use fbgemm_genai_comm::{AllReduce, BufferHandle, PeerBuffer, PeerGroup};
use fbgemm_testkit::{assert_error, floats, spread, to_f64};
use std::time::Duration;

pub fn assert_failed(rank: &Rank, part: &Part, result: Result<()>, words: &[&str]) {
    assert_error(result, ErrorKind::Device, words);
    assert!(part.result(&rank.context).iter().all(|value| value.is_nan()));
}

pub fn dead_rank(host: Host) {
    for (count, kind) in [2, 4, 8, 2].into_iter().zip(KINDS) {
        let call = Call::plain(kind, DType::BF16, [8, 128], count);
        let mut ranks = host.group(count, 8192, TIMEOUT);
        call.run_and_check(&mut ranks);

        // Only the first rank is impatient, so the others must learn of the failure from it. It starts last.
        let Rank { context, group } = ranks.remove(0);
        ranks.insert(0, Rank { context, group: group.with_time_limit(Duration::from_millis(500)) });
        let mut parts = call.parts(&ranks);
        let results = together(&mut ranks[..count - 1], &mut parts, |rank, part| {
            std::thread::sleep(Duration::from_millis(if rank.group.rank() == 0 { 100 } else { 0 }));
            part.run(rank)
        });
        let words = format!("rank 0 gave up waiting for rank {}", count - 1);
        for ((rank, part), result) in ranks.iter().zip(&parts).zip(results) {
            assert_failed(rank, part, result, &[&words]);
        }

        // From now on each rank fails alone, the late one too.
        for (mut part, rank) in call.parts(&ranks).into_iter().zip(&mut ranks) {
            let result = part.run(rank);
            assert_failed(rank, &part, result, &[&words]);
        }
    }
}

pub fn different_calls(host: Host) {
    let usual = Call::plain(Kind::OneShot, DType::F16, [2, 64], 2);
    for other in [
        Call { kind: Kind::TwoShot, ..usual },
        Call { kind: Kind::Scatter(0), ..usual },
        Call { dtype: DType::BF16, ..usual },
        Call { shape: [2, 6400], ..usual },
        Call { shape: [0, 64], ..usual },
        Call { bias_axes: Some(1), ..usual },
    ] {
        let mut ranks = host.group(2, 1 << 20, TIMEOUT);
        let mut parts = [usual.part(&ranks[0].context, 0), other.part(&ranks[1].context, 1)];
        let results = together(&mut ranks, &mut parts, |rank, part| part.run(rank));
        for ((rank, part), result) in ranks.iter().zip(&parts).zip(results) {
            assert_failed(rank, part, result, &["different kinds or sizes"]);
        }
    }
}

pub fn bad_arguments(host: Host) {
    let mut ranks = host.group(2, 8192, TIMEOUT);
    let Rank { context, group } = &mut ranks[0];
    let zeros = |dtype, shape: &[usize]| context.zeros(dtype, shape).unwrap();
    let source = zeros(DType::F32, &[2, 3]);
    let mut target = zeros(DType::F32, &[2, 3]);
    let mut half = zeros(DType::F32, &[3]);
    let mut integers = zeros(DType::I32, &[6]);
    let short = zeros(DType::F32, &[2]);
    let narrow = zeros(DType::F16, &[3]);
    let refused = |result, words: &[&str]| assert_error::<()>(result, ErrorKind::InvalidArgument, words);
    let mut sum = |sum: AllReduce<'_>| group.one_shot_all_reduce(context, sum);
    refused(sum(AllReduce::new(&short, &mut target)), &["one_shot_all_reduce", "`source`", "6 elements", "[2]"]);
    refused(sum(AllReduce::new(&narrow, &mut half)), &["`source`", "f32", "f16"]);
    refused(sum(AllReduce::new(&[0f32; 6], &mut target)), &["`source`", "on cpu"]);
    refused(sum(AllReduce::in_place(&mut vec![0f32; 6])), &["`target`", "on cpu"]);
    refused(sum(AllReduce::in_place(&mut integers)), &["`target`", "i32"]);
    refused(sum(AllReduce::in_place(&mut target).with_bias(&short)), &["`bias`", "[2, 3]", "[2]"]);
    refused(sum(AllReduce::in_place(&mut target).with_bias(&narrow)), &["`bias`", "f16"]);
    refused(sum(AllReduce::in_place(&mut target).with_bias(&[0f32; 3])), &["`bias`", "on cpu"]);
    refused(group.two_shot_all_reduce(&Context::cpu(), AllReduce::in_place(&mut target)), &["`context`", "on cpu"]);
    refused(group.reduce_scatter(context, &source, 1, &mut half), &["reduce_scatter", "2 ranks", "[2, 3]"]);
    refused(group.reduce_scatter(context, &source, 2, &mut half), &["`axis`", "below 2"]);
    refused(group.reduce_scatter(context, &source, 0, &mut target), &["`target`", "3 elements"]);
    Call::plain(Kind::TwoShot, DType::F32, [2, 3], 2).run_and_check(&mut ranks);

    // Strides are no mistake.
    let Rank { context, group } = &mut host.group(1, 8192, TIMEOUT)[0];
    let source = floats(context, DType::F32, &[1.0, 2.0, 4.0, 8.0]);
    let mut target = context.zeros(DType::F32, &[2]).unwrap();
    let sum = AllReduce::new(spread(&source, 0, 2), &mut target).with_bias(spread(&source, 1, 2));
    group.one_shot_all_reduce(context, sum).unwrap();
    assert_eq!(to_f64(context, &target), [3.0, 12.0]);
    group.reduce_scatter(context, spread(&source, 1, 2), 0, &mut target).unwrap();
    assert_eq!(to_f64(context, &target), [2.0, 8.0]);
}

pub fn bad_handles(host: Host) {
    let context = &host.context(0);
    let buffer = |bytes| PeerBuffer::new(context, bytes).unwrap();
    let other = buffer(16384);
    let small = buffer(8192);
    let other = other.handle();
    let small = small.handle();
    let blank = BufferHandle::from_bytes(&[0; 64]).unwrap();
    let refused = |rank, handles: &dyn Fn(BufferHandle) -> Vec<BufferHandle>, words: &[&str]| {
        let own = buffer(16384);
        let handles = handles(own.handle());
        assert_error(PeerGroup::join(context, own, rank, &handles), ErrorKind::InvalidArgument, words);
    };
    refused(0, &|_| vec![], &["`handles`", "1 to 8", "of 0"]);
    refused(0, &|own| vec![own; 9], &["`handles`", "of 9"]);
    refused(2, &|own| vec![own, other], &["`rank`", "below 2"]);
    refused(1, &|own| vec![own, other], &["`handles[1]`", "this rank's buffer"]);
    refused(0, &|own| vec![own, other, other], &["`handles[2]`", "repeats the handle"]);
    refused(0, &|own| vec![own, small], &["`handles[1]`", "8192 bytes less"]);
    refused(0, &|own| vec![own, blank], &["`handles[1]`", "refused"]);
    assert_eq!(BufferHandle::from_bytes(other.as_bytes()).unwrap(), other);
    assert_error(BufferHandle::from_bytes(&[0; 63]), ErrorKind::InvalidArgument, &["63 bytes instead of 64"]);
    assert_error(PeerBuffer::new(context, 100), ErrorKind::InvalidArgument, &["`bytes`", "8192", "100"]);
    assert_error(PeerBuffer::new(context, usize::MAX), ErrorKind::OutOfMemory, &["cannot allocate"]);
    assert_error(PeerBuffer::new(&Context::cpu(), 8192), ErrorKind::InvalidArgument, &["`context`", "on a GPU"]);
}
