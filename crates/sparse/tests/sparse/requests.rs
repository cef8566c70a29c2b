//! Merging requests, and making them up.

use crate::{draw, offsets, read, spans, tensor};
use fbgemm_core::Context;
use fbgemm_core::DType::{I32, I64};
use fbgemm_sparse::internal::{Take, first_of_rows};
use fbgemm_sparse::{Requests, reorder_ad_lengths, reorder_ad_values, zipf};
use fbgemm_testkit::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_devices("reordered_ads_match_reference", ads);
    suite.on_devices("first_elements_match_reference", firsts);
    suite.on_devices("zipf_follows_its_law", |context| {
        // The values of Riemann's zeta function.
        for (exponent, zeta) in [(1.05, 20.580_844), (2.0, 1.644_934), (4.0, 1.082_323), (f64::INFINITY, 1.0)] {
            let numbers = read(context, &zipf(context, exponent, 20_000, 1).unwrap());
            // Numbers above 2^62 are never drawn.
            let kept = zeta - 2f64.powf(62.0 * (1.0 - exponent)) / (exponent - 1.0);
            for bound in [0, 1, 2, 3, 10, 1000] {
                let share = numbers.iter().filter(|&&number| number <= bound).count() as f64 / 20_000.0;
                let due = (1..=bound).map(|k| (k as f64).powf(-exponent)).sum::<f64>() / kept;
                assert!(
                    (share - due).abs() <= 4.0 * (due * (1.0 - due).abs() / 20_000.0).sqrt() + 1e-6,
                    "{exponent}, {bound}: {share}"
                );
            }
            assert_eq!(read(context, &zipf(context, exponent, 9, 1).unwrap()), numbers[..9]);
        }
        assert_ne!(
            read(context, &zipf(context, 1.1, 9, 1).unwrap()),
            read(context, &zipf(context, 1.1, 9, 2).unwrap())
        );
    });
}

fn ads(context: &Context) {
    let mut random = fastrand::Rng::with_seed(9);
    let features = 3;
    for (sizes, broadcast, padding) in
        [(&[2, 0, 90, 1][..], false, 0), (&[2, 0, 90, 1], true, 0), (&[4, 1], false, 2), (&[], false, 0)]
    {
        // The given bags of each feature's ads.
        let mut bags = vec![Vec::new(); features];
        let mut given = 0;
        for (&size, feature) in sizes.iter().flat_map(|size| (0..features).map(move |feature| (size, feature))) {
            bags[feature].extend((0..size as usize).map(|ad| Some(if broadcast { given } else { given + ad })));
            given += if broadcast { 1 } else { size as usize };
        }
        let ads = bags[0].len();
        let lengths = draw(&mut random, given, 0..5);
        let bags: Vec<_> = bags.into_iter().flat_map(|bags| bags.into_iter().chain(vec![None; padding])).collect();
        let spans = spans(&lengths);
        let values = draw(&mut random, lengths.iter().sum::<i64>() as usize, 0..999);
        let new_lengths: Vec<_> = bags.iter().map(|bag| bag.map_or(0, |bag| lengths[bag])).collect();

        let starts = tensor(context, I32, &offsets(sizes));
        let mut requests = Requests::new(&starts, ads);
        (requests.broadcast, requests.padded_ads) = (broadcast, Some(ads + padding));
        assert_eq!(
            read(context, &reorder_ad_lengths(context, &tensor(context, I32, &lengths), &requests).unwrap()),
            new_lengths
        );
        let from = tensor(context, I32, &offsets(&lengths));
        let to = tensor(context, I64, &offsets(&new_lengths));
        let expected: Vec<_> = bags.iter().flatten().flat_map(|&bag| values[spans[bag].clone()].to_vec()).collect();
        let check = |parts: &[Vec<i64>]| {
            let parts: Vec<_> = parts.iter().map(|part| tensor(context, I64, part)).collect();
            let views: Vec<_> = parts.iter().map(Into::into).collect();
            let found = reorder_ad_values(context, &views, &from, &to, &requests, None).unwrap();
            assert_eq!(read(context, &found), expected, "{sizes:?} in {} tensors", parts.len());
        };
        let (head, tail) = values.split_at(values.len() / 3);
        check(&[head.to_vec(), tail.to_vec()]);

        // A tensor for each request, of which every other one is padded.
        let request_bags: Vec<_> =
            sizes.iter().map(|&size| if broadcast { 1 } else { size } * features as i64).collect();
        let starts = offsets(&lengths);
        let padded = crate::spans(&request_bags).into_iter().zip([3, 0, 700, 0]).map(|(bags, spare)| {
            [&values[starts[bags.start] as usize..starts[bags.end] as usize], &vec![-7; spare]].concat()
        });
        if !sizes.is_empty() {
            check(&padded.collect::<Vec<_>>());
        }
    }
}

fn firsts(context: &Context) {
    let mut random = fastrand::Rng::with_seed(10);
    let values = draw(&mut random, 300 * 40, -9..10);
    let counts = draw(&mut random, 300, 0..9);
    let list = tensor(context, I64, &values);
    let bounds = tensor(context, I32, &offsets(&counts));
    for (take, counts) in [(Take::Each(6), vec![6; 300]), (Take::Between(bounds.view()), counts)] {
        for distinct in [false, true] {
            let of_row = |(row, &count): (&[i64], &i64)| {
                let usable = (0..row.len()).filter(|&at| !distinct || !row[..at].contains(&row[at]));
                let mut kept: Vec<_> = usable.take(count as usize).map(|at| row[at]).collect();
                kept.sort_by_key(|&value| if distinct { value } else { 0 });
                kept
            };
            let found = first_of_rows(context, list.view().reshape(&[3, 100, 40]).unwrap(), take, distinct).unwrap();
            assert!(read(context, &found).into_iter().eq(values.chunks(40).zip(&counts).flat_map(of_row)));
        }
    }
}
