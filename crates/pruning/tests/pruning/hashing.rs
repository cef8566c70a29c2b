//! Zero-collision hashing.

use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind, Tensor};
use fbgemm_pruning::{Eviction, Probing, Slots, Taken, find_slots, murmur_hash3, take_slots};
use fbgemm_testkit::{Suite, assert_error, integers};

fn read(context: &Context, tensor: &Tensor) -> Vec<i64> {
    match tensor.dtype() {
        DType::I32 => context.to_vec::<i32>(tensor).unwrap().into_iter().map(i64::from).collect(),
        _ => context.to_vec(tensor).unwrap(),
    }
}

const PART: i64 = 150;

/// Several batches into a table of two parts. It checks the rules after each, and returns all that it saw.
fn history(context: &Context, seed: u64, count: usize) -> Vec<Vec<i64>> {
    let mut rng = Rng::with_seed(seed);
    let mut seen = Vec::new();
    let reach = [3, 200][rng.usize(..2)];
    let reserved = 10 * rng.i64(0..2);
    let order = [Eviction::FirstExpired, Eviction::Oldest][rng.usize(..2)];
    let [mut identities, mut stamps, mut counts] =
        [DType::I64, DType::I32, DType::I64].map(|dtype| integers(context, dtype, &[-1; 2 * PART as usize]));
    for time in 1..6 {
        let ids: Vec<_> = (0..count)
            .map(|_| (rng.i64(0..40 * time) * 0x1234_5678_9ABD) ^ rng.i64(-1..1))
            .filter(|&id| id != -1)
            .collect();
        let starts: Vec<_> = ids.iter().map(|id| (id & 1) * PART).collect();
        let draws: Vec<_> = ids.iter().map(|_| rng.i64(0..100) * i64::from(reserved > 0)).collect();
        let lists = [&ids, &starts, &vec![PART; ids.len()], &draws].map(|list| integers(context, DType::I64, list));
        let now = integers(context, DType::I32, &[time]);
        let before = read(context, &identities);
        let old = read(context, &stamps);
        let probing = Probing::new(reach)
            .with_reserved(reserved as usize)
            .with_parts(Some(lists[1].view()), Some(lists[2].view()));
        let slots =
            Slots::new(&mut identities).with_counts(&mut counts).with_expiry(&mut stamps, &now, time as i32 - 1, order);
        let slots = if reserved > 0 { slots.with_admission(&lists[3], 70) } else { slots };
        let Taken { slots: taken, evicted, .. } = take_slots(context, slots, &lists[0], probing).unwrap();
        let found = find_slots(context, &identities, &lists[0], probing).unwrap();
        let hashes = read(context, &murmur_hash3(context, &lists[0], 0, 0).unwrap());
        let [taken, evicted, found, after, new, counts] =
            [&taken, &evicted, &found, &identities, &stamps, &counts].map(|t| read(context, t));

        assert_eq!(taken, found);
        let lost: Vec<_> =
            (0..2 * PART).filter(|&slot| ![-1, after[slot as usize]].contains(&before[slot as usize])).collect();
        assert_eq!(evicted, lost);
        assert!(lost.iter().all(|&slot| old[slot as usize] < time - 1 && !ids.contains(&before[slot as usize])));
        for (at, &id) in ids.iter().enumerate() {
            let hash = hashes[at] as u64;
            let open = (PART - reserved) as u64;
            let slot = taken[at] as usize;
            let mut window =
                (0..open.min(reach as u64)).map(|step| (starts[at] as u64 + (hash % open + step) % open) as usize);
            assert_eq!(after.iter().filter(|&&own| own == id).count(), usize::from(after[slot] == id));
            if after[slot] == id {
                assert!(window.any(|own| own == slot) && new[slot] == time);
                assert!(before[slot] == id || counts[slot] == ids.iter().filter(|&&own| own == id).count() as i64);
            } else {
                assert!(draws[at] >= 70 || window.all(|own| after[own] != -1 && new[own] >= time - 1));
                assert_eq!(slot as u64, starts[at] as u64 + if reserved > 0 { open + hash % 10 } else { hash % open });
            }
        }
        seen.extend([taken, evicted, after, new, counts]);
    }
    seen
}

/// Batches whose ids have their own timestamps, some expired, into a crowded table of 32-bit identities.
fn crowded(context: &Context, slots: usize, count: usize, order: Eviction) -> Vec<Vec<i64>> {
    let mut rng = Rng::with_seed(1);
    let [mut identities, mut stamps, mut counts] =
        [DType::I32, DType::I32, DType::I64].map(|dtype| integers(context, dtype, &vec![-1; slots]));
    let mut seen = Vec::new();
    for time in 1..5 {
        let ids: Vec<_> =
            (0..count).map(|_| rng.i64(-1..slots as i64 / 2 * time) + (rng.i64(-30..2).max(0) << 32)).collect();
        let times: Vec<_> = ids.iter().map(|_| 4 * time + rng.i64(-6..3)).collect();
        let times = integers(context, DType::I32, &times);
        let table = Slots::new(&mut identities).with_counts(&mut counts);
        let table = table.with_expiry(&mut stamps, &times, 4 * time as i32 - 2, order);
        let probing = Probing::new(9).by_remainder(true);
        let taken = take_slots(context, table, &integers(context, DType::I64, &ids), probing).unwrap();
        seen.extend([&taken.slots, &taken.evicted, &identities, &stamps, &counts].map(|list| read(context, list)));
    }
    seen
}

fn check_crowded(context: &Context, slots: usize, count: usize) {
    for order in [Eviction::FirstExpired, Eviction::Oldest] {
        assert!(crowded(context, slots, count, order) == crowded(&Context::cpu(), slots, count, order), "{order:?}");
    }
}

pub fn add(suite: &mut Suite) {
    suite.on_gpus("bids_end_as_insertions_one_by_one_do", |context| {
        check_crowded(context, 600, 900);
        check_crowded(context, 700, 300);
    });
    suite.on_real_gpus("many_bids_end_as_insertions_one_by_one_do", |context| check_crowded(context, 100_000, 150_000));
    suite.on_devices("ids_take_slots_by_the_rules_alike_everywhere", |context| {
        for seed in 0..8 {
            let found = history(context, seed, 300);
            assert!(found == history(&Context::cpu(), seed, 300), "seed {seed}");
        }
    });
    suite.on_hardware("a_large_batch_fills_a_table_alike_everywhere", |context| {
        let ids: Vec<_> = (0..200_000).map(|at| at % 150_001 * 7919).collect();
        let [found, expected] = [context, &Context::cpu()].map(|context| {
            let mut table = integers(context, DType::I32, &vec![-1; 160_000]);
            let ids = integers(context, DType::I64, &ids);
            let Taken { slots, .. } =
                take_slots(context, Slots::new(&mut table), &ids, Probing::new(64).without_fallback()).unwrap();
            [read(context, &slots), read(context, &table)]
        });
        assert!(found == expected && (1..15_000).contains(&found[0].iter().filter(|&&slot| slot == -1).count()));
    });
    suite.on_devices("the_order_of_eviction_is_kept", |context| {
        let first =
            read(context, &murmur_hash3(context, &integers(context, DType::I64, &[9]), 0, 0).unwrap())[0] as u64;
        for (order, steps) in [(Eviction::FirstExpired, 1), (Eviction::Oldest, 2)] {
            let mut given = [7, 4, 2, 3];
            given.rotate_right(first as usize % 4);
            let [mut table, mut stamps, ids] =
                [&[1, 2, 3, 4][..], &given, &[9]].map(|list| integers(context, DType::I32, list));
            let slots = Slots::new(&mut table).with_expiry(&mut stamps, &ids, 5, order);
            let Taken { slots: taken, evicted, .. } = take_slots(context, slots, &ids, Probing::new(4)).unwrap();
            assert_eq!([read(context, &taken), read(context, &evicted)], [[((first % 4 + steps) % 4) as i64]; 2]);
        }
    });
    suite.on_devices("a_part_outside_the_table_is_named", |context| {
        let [table, ids, starts] = [&[-1; 4][..], &[1, 2], &[0, 3]].map(|list| integers(context, DType::I64, list));
        let found =
            find_slots(context, &table, &ids, Probing::new(9).with_parts(Some(starts.view()), Some(ids.view())));
        assert_error(found, ErrorKind::OutOfBounds, &["`offsets[1]`", "at most 2"]);
    });
}
