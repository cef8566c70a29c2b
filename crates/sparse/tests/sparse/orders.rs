//! Permutations.

use crate::{draw, offsets, read, spans, tensor};
use fbgemm_core::Context;
use fbgemm_core::DType::{F32, I32, I64};
use fbgemm_sparse::{Bags, expand_permutation, invert_permutation, permute, permute_backward};
use fbgemm_testkit::{Suite, spread};

pub fn add(suite: &mut Suite) {
    let small = [(50, 1, 70), (4, 0, 3), (300, 3, 200), (5, 100, 0), (3, 2100, 2)];
    suite.on_devices("permuted_bags_match_reference", move |context| permutes(context, &small));
    let large = [(200_000, 1, 200_000), (64, 4096, 70)];
    suite.on_hardware("many_permuted_bags_match_reference", move |context| permutes(context, &large));
    suite.on_devices("permutations_are_inverted_and_expanded", |context| {
        for (dtype, count) in [(I32, 0), (I64, 300), (I32, 2500)] {
            let mut order = (0..count).collect::<Vec<_>>();
            let mut random = fastrand::Rng::with_seed(4);
            random.shuffle(&mut order);
            let list = tensor(context, dtype, &order);
            let inverse = read(context, &invert_permutation(context, &list).unwrap());
            assert!(order.iter().map(|&place| inverse[place as usize]).eq(0..count));

            let lengths = draw(&mut random, order.len(), 0..3);
            let spans = spans(&lengths);
            let moved = order.iter().map(|&at| lengths[at as usize]).collect::<Vec<_>>();
            let expected: Vec<_> =
                order.iter().flat_map(|&at| spans[at as usize].clone()).map(|row| row as i64).collect();
            let from = tensor(context, I64, &offsets(&lengths));
            let to = tensor(context, I32, &offsets(&moved));
            assert_eq!(
                read(context, &expand_permutation(context, &list, &from, &to, expected.len()).unwrap()),
                expected
            );
        }
    });
}

/// Each case has the number of runs, their bags, and the length of an order with repeats.
fn permutes(context: &Context, cases: &[(usize, usize, usize)]) {
    let mut random = fastrand::Rng::with_seed(5);
    for (turn, &(count, run, picks)) in cases.iter().enumerate() {
        let lengths = draw(&mut random, count * run, 0..4);
        let order = draw(&mut random, picks, 0..count as i64);
        let spans = spans(&lengths);
        let rows = lengths.iter().sum::<i64>() as usize + 2;
        let values = draw(&mut random, rows, 0..1 << 40);
        let weights = draw(&mut random, 2 * rows, 0..99);
        let bags: Vec<_> = order.iter().flat_map(|&at| at as usize * run..(at as usize + 1) * run).collect();
        let sources: Vec<_> = bags.iter().flat_map(|&bag| spans[bag].clone()).collect();

        let given = tensor(context, [I32, I64][turn % 2], &lengths);
        let ids = tensor(context, I64, &values);
        let pairs = tensor(context, F32, &weights);
        let order = tensor(context, I32, &order);
        let hint = (turn % 2 == 0).then_some(sources.len());
        let result =
            permute(context, Bags::new(&given, &ids).with_weights(spread(&pairs, 1, 2)), &order, run, hint).unwrap();
        assert!(read(context, &result.lengths).into_iter().eq(bags.iter().map(|&bag| lengths[bag])), "case {turn}");
        assert!(read(context, &result.values).into_iter().eq(sources.iter().map(|&row| values[row])), "case {turn}");
        let moved = result.weights.unwrap();
        assert!(read(context, &moved).into_iter().eq(sources.iter().map(|&row| weights[2 * row + 1])), "case {turn}");

        let mut expected = vec![0; rows];
        sources.iter().for_each(|&row| expected[row] += weights[2 * row + 1]);
        let matrix = given.view().reshape(&[count, run]).unwrap();
        assert!(
            read(context, &permute_backward(context, &moved, matrix, &order, run, rows).unwrap()) == expected,
            "case {turn}"
        );
    }
}
