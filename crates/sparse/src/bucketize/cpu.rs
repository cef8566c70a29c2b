//! Tasks take ranges of whole bags. Each counts its ids by bucket; then it knows where they go, and writes them.

use super::route::Route;
use super::{Job, Outputs};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::internal::lock;
use fbgemm_core::{DType, Result};
use fbgemm_segments::check::{self, Violation};
use fbgemm_segments::{HostInts, Int, Operator, each_int};
use std::ops::Range;
use std::sync::Mutex;

/// The ids and bags that a task takes.
const TASK_COST: usize = 1 << 15;

struct HostJob<'a> {
    job: &'a Job<'a>,
    offsets: &'a [i64],
    first_bags: Vec<i64>,
    routes: Vec<Route<'a>>,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let features = job.features;
    let offsets = job.offsets.view().as_slice::<i64>()?;
    if offsets[job.bags] != job.ids.len() as i64 {
        return Err(Violation::Total.error(job.size.name, 0, job.ids.len() as i64, offsets[job.bags]));
    }
    let first_bags = match &features.first_bags {
        Some(list) => list.to_vec(op)?,
        None => (0..=features.count).map(|feature| (job.bags / features.count * feature) as i64).collect(),
    };
    if first_bags[features.count] != job.bags as i64 {
        return Err(Violation::Total.error("len(lengths)", 0, job.bags as i64, first_bags[features.count]));
    }
    if job.expected.is_some() {
        check::indices(op, job.ids, features.buckets)?;
    }
    let routes = (0..features.count).map(|feature| Route::new(features, feature)).collect::<Result<_>>()?;
    let host = HostJob { job, offsets, first_bags, routes };
    each_int!(job.ids.host()?, |ids| host.run(op, ids))?;

    let Some(expected) = job.expected else { return Ok(()) };
    let view = job.lengths.view();
    let given = expected.host()?;
    let found = HostInts::new(view)?;
    match (0..given.len()).find(|&at| given.get(at) != found.get(at)) {
        Some(at) => Err(Violation::Exactly.error(expected.name(), at, given.get(at), found.get(at))),
        None => Ok(()),
    }
}

impl HostJob<'_> {
    fn run<T: Int>(&self, op: &Operator<'_>, ids: &[T]) -> Result<()> {
        let bags = self.job.bags;
        let buckets = self.job.features.buckets;
        // No more tasks than bags, so that their counters take no more room than the new lengths.
        let tasks = (ids.len() + bags).div_ceil(TASK_COST).min(bags);
        if tasks == 0 {
            return Ok(());
        }
        let first_bag = |task: usize| {
            let cost = (ids.len() + bags).div_ceil(tasks) * task;
            let spent = |offset: &i64| {
                *offset as usize + (std::ptr::from_ref(offset).addr() - self.offsets.as_ptr().addr()) / 8
            };
            self.offsets[..bags].partition_point(|offset| spent(offset) < cost)
        };
        // A cache line more keeps two tasks' counters apart.
        let counters = (0..tasks).map(|_| filled(0, buckets + 16).map(Mutex::new)).collect::<Result<Vec<_>>>()?;
        let of_task = |task: usize| lock(&counters[task]);
        op.parallel_for(tasks, &|task| self.count(ids, first_bag(task)..first_bag(task + 1), &mut of_task(task)));
        let mut all: Vec<_> = (0..tasks).map(of_task).collect();
        let mut next = 0;
        for bucket in 0..buckets {
            for counts in &mut all {
                next += std::mem::replace(&mut counts[bucket], next);
            }
        }
        drop(all);
        op.parallel_for(tasks, &|task| self.scatter(ids, first_bag(task)..first_bag(task + 1), &mut of_task(task)));
        Ok(())
    }

    /// The parts of a range of bags that belong to one feature each.
    fn by_feature(&self, bags: Range<usize>) -> impl Iterator<Item = (Route<'_>, Range<usize>)> {
        let first = self.first_bags.partition_point(|&first| first as usize <= bags.start) - 1;
        let parts = self.first_bags[first..]
            .windows(2)
            .map(move |pair| bags.start.max(pair[0] as usize)..bags.end.min(pair[1] as usize));
        self.routes[first..].iter().copied().zip(parts).take_while(|(_, part)| part.start <= part.end)
    }

    fn ids_of(&self, bags: Range<usize>) -> Range<usize> {
        self.offsets[bags.start] as usize..self.offsets[bags.end] as usize
    }

    /// Writes the new lengths of these bags, and adds their sum for each bucket to `counts`.
    fn count<T: Int>(&self, ids: &[T], bags: Range<usize>, counts: &mut [usize]) {
        let lengths = Shared(self.job.lengths.data::<u8>());
        let wide = self.job.lengths.dtype() == DType::I64;
        let all_bags = self.job.bags;
        for (route, bags) in self.by_feature(bags) {
            for bag in bags {
                route.for_each(&ids[self.ids_of(bag..bag + 1)], |routed| {
                    let bucket = routed.bucket as usize;
                    counts[bucket] += 1;
                    let at = bucket * all_bags + bag;
                    // SAFETY: there is a zeroed length for each bucket and bag, and the bag is this task's.
                    unsafe {
                        if wide { *lengths.0.cast::<i64>().add(at) += 1 } else { *lengths.0.cast::<i32>().add(at) += 1 }
                    };
                });
            }
        }
    }

    /// Writes the outputs of these bags' ids, given where each bucket's first one goes.
    fn scatter<T: Int>(&self, ids: &[T], bags: Range<usize>, next: &mut [usize]) {
        let Outputs { ids: new_ids, positions, permutation, mapping, weights, input_weights, weight_bytes } =
            self.job.outputs;
        let only_ids =
            !new_ids.is_null() && [positions, permutation, mapping, weights].iter().all(|list| list.is_null());
        let mut take_position = |bucket: u64| {
            let position = next[bucket as usize];
            next[bucket as usize] += 1;
            position
        };
        for (route, bags) in self.by_feature(bags) {
            let mut bag = bags.start;
            let range = self.ids_of(bags);
            if only_ids {
                route.for_each(&ids[range], |routed| {
                    let to = take_position(routed.bucket);
                    // SAFETY: `count` saw the same buckets, so each id gets a position of its own below their number.
                    unsafe { new_ids.cast::<T>().add(to).write(T::wrapped(routed.id as i64)) };
                });
                continue;
            }
            let mut at = range.start;
            route.for_each(&ids[range], |routed| {
                let to = take_position(routed.bucket);
                while !positions.is_null() && self.offsets[bag + 1] <= at as i64 {
                    bag += 1;
                }
                // SAFETY: as above, and every output that exists has an element for each id.
                unsafe {
                    let write = |list: *mut u8, at: usize, value: i64| {
                        if !list.is_null() {
                            list.cast::<T>().add(at).write(T::wrapped(value))
                        }
                    };
                    write(new_ids, to, routed.id as i64);
                    write(permutation, at, to as i64);
                    write(mapping, at, routed.bucket as i64);
                    write(positions, to, at as i64 - self.offsets[bag]);
                    match weight_bytes {
                        0 => {}
                        4 => weights.add(4 * to).copy_from_nonoverlapping(input_weights.add(4 * at), 4),
                        bytes => weights.add(bytes * to).copy_from_nonoverlapping(input_weights.add(bytes * at), bytes),
                    }
                }
                at += 1;
            });
        }
    }
}
