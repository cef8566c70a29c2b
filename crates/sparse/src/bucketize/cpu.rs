//! Tasks take runs of whole bags. Each counts its ids by bucket; then it knows where they go, and writes them.

use super::route::Route;
use super::{Deal, Outputs};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists::filled;
use fbgemm_core::{DType, Result};
use fbgemm_segments::check::{self, Violation};
use fbgemm_segments::{HostInts, Int, Operator, each_int};
use std::ops::Range;
use std::sync::Mutex;

/// The ids and bags that a task takes.
const SHARE: usize = 1 << 15;

struct Plan<'a> {
    deal: &'a Deal<'a>,
    offsets: &'a [i64],
    first_bags: Vec<i64>,
    routes: Vec<Route<'a>>,
}

pub(super) fn run(op: &Operator<'_>, deal: &Deal<'_>) -> Result<()> {
    let features = deal.features;
    let offsets = deal.offsets.view().as_slice::<i64>()?;
    if offsets[deal.bags] != deal.ids.len() as i64 {
        return Err(Violation::Total.error(deal.size.name, 0, deal.ids.len() as i64, offsets[deal.bags]));
    }
    let first_bags = match &features.first_bags {
        Some(list) => list.to_vec(op)?,
        None => (0..=features.count).map(|feature| (deal.bags / features.count * feature) as i64).collect(),
    };
    if first_bags[features.count] != deal.bags as i64 {
        return Err(Violation::Total.error("len(lengths)", 0, deal.bags as i64, first_bags[features.count]));
    }
    if deal.expected.is_some() {
        check::indices(op, deal.ids, features.buckets)?;
    }
    let routes = (0..features.count).map(|feature| Route::new(features, feature)).collect::<Result<_>>()?;
    let plan = Plan { deal, offsets, first_bags, routes };
    each_int!(deal.ids.host()?, |ids| plan.run(op, ids))?;

    let Some(expected) = deal.expected else { return Ok(()) };
    let view = deal.lengths.view();
    let given = expected.host()?;
    let found = HostInts::new(view)?;
    let wrong = (0..given.len()).find(|&at| given.get(at) != found.get(at));
    wrong.map_or(Ok(()), |at| Err(Violation::Exactly.error(expected.name(), at, given.get(at), found.get(at))))
}

impl Plan<'_> {
    fn run<T: Int>(&self, op: &Operator<'_>, ids: &[T]) -> Result<()> {
        let bags = self.deal.bags;
        let buckets = self.deal.features.buckets;
        // No more tasks than bags, so that their counters take no more room than the new lengths.
        let tasks = (ids.len() + bags).div_ceil(SHARE).min(bags);
        let first_bag = |task: usize| {
            let cost = (ids.len() + bags).div_ceil(tasks) * task;
            let spent = |offset: &i64| {
                *offset as usize + (std::ptr::from_ref(offset).addr() - self.offsets.as_ptr().addr()) / 8
            };
            self.offsets[..bags].partition_point(|offset| spent(offset) < cost)
        };
        // A cache line more keeps two tasks' counters apart.
        let counters = (0..tasks).map(|_| filled(0, buckets + 16).map(Mutex::new)).collect::<Result<Vec<_>>>()?;
        let of_task = |task: usize| counters[task].lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        op.parallel_for(tasks, &|task| self.count(ids, first_bag(task)..first_bag(task + 1), &mut of_task(task)));
        let (mut all, mut next): (Vec<_>, _) = ((0..tasks).map(of_task).collect(), 0);
        for bucket in 0..if tasks == 0 { 0 } else { buckets } {
            all.iter_mut().for_each(|counts| next += std::mem::replace(&mut counts[bucket], next));
        }
        drop(all);
        op.parallel_for(tasks, &|task| self.place(ids, first_bag(task)..first_bag(task + 1), &mut of_task(task)));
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
        let lengths = Shared(self.deal.lengths.data::<u8>());
        let wide = self.deal.lengths.dtype() == DType::I64;
        let all_bags = self.deal.bags;
        for (route, bags) in self.by_feature(bags) {
            for bag in bags {
                for &id in &ids[self.ids_of(bag..bag + 1)] {
                    let bucket = route.of(id).0;
                    counts[bucket] += 1;
                    let at = bucket * all_bags + bag;
                    // SAFETY: there is a zeroed length for each bucket and bag, and the bag is this task's.
                    unsafe {
                        if wide { *lengths.0.cast::<i64>().add(at) += 1 } else { *lengths.0.cast::<i32>().add(at) += 1 }
                    };
                }
            }
        }
    }

    /// Writes the outputs of these bags' ids, given where each bucket's first one goes.
    fn place<T: Int>(&self, ids: &[T], bags: Range<usize>, next: &mut [usize]) {
        let Outputs { ids: new_ids, positions, permutation, mapping, weights, given_weights, weight_bytes } =
            self.deal.outputs;
        let plain = [positions, permutation, mapping, weights].iter().all(|output| output.is_null());
        for (route, bags) in self.by_feature(bags) {
            let mut bag = bags.start;
            for at in self.ids_of(bags) {
                let (bucket, id) = route.of(ids[at]);
                let to = next[bucket];
                next[bucket] += 1;
                // SAFETY: `count` saw the same buckets, so each id gets a place of its own below their number.
                unsafe {
                    let write = |list: *mut u8, at: usize, value: T| {
                        if !list.is_null() {
                            list.cast::<T>().add(at).write(value)
                        }
                    };
                    write(new_ids, to, id);
                    if plain {
                        continue;
                    }
                    write(permutation, at, T::wrapped(to as i64));
                    write(mapping, at, T::wrapped(bucket as i64));
                    while !positions.is_null() && self.offsets[bag + 1] <= at as i64 {
                        bag += 1;
                    }
                    write(positions, to, T::wrapped(at as i64 - self.offsets[bag]));
                    match weight_bytes {
                        0 => {}
                        4 => weights.add(4 * to).copy_from_nonoverlapping(given_weights.add(4 * at), 4),
                        bytes => weights.add(bytes * to).copy_from_nonoverlapping(given_weights.add(bytes * at), bytes),
                    }
                }
            }
        }
    }
}
