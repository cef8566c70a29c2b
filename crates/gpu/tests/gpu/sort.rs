use fbgemm_core::{Context, DType};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_testkit::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_gpus("sort_is_stable", |context| {
        for (count, bits) in
            [(0, 5), (1, 1), (33, 9), (4096, 10), (4097, 18), (9000, 27), (700, 32), (5000, 33), (300, 64)]
        {
            check(context, count, bits, true);
        }
        check(context, 9000, 20, false);
    });
    // Only many tiles at once make the look-back wait and skip.
    suite.on_real_gpus("sort_handles_millions", |context| {
        check(context, 5_000_001, 25, true);
        check(context, 1_000_001, 25, false);
        check(context, 100_001, 40, false);
    });
}

fn check(context: &Context, count: usize, bits: u32, has_values: bool) {
    let mut rng = fastrand::Rng::with_seed(count as u64);
    let largest = u64::MAX >> (64 - bits);
    let keys: Vec<u64> =
        (0..count).map(|_| [rng.u64(..) & largest, largest, 5 & largest][rng.usize(..5).saturating_sub(2)]).collect();
    let mut order: Vec<i32> = (0..count as i32).collect();

    let key_size = if bits > 32 { 8 } else { 4 };
    let bytes =
        |keys: &[u64]| keys.iter().flat_map(|key| key.to_le_bytes().into_iter().take(key_size)).collect::<Vec<_>>();
    let sorted_keys = context.zeros(DType::U8, &[count * key_size]).unwrap();
    let sorted_values = context.zeros(DType::I32, &[count]).unwrap();
    Stream::run(context, |stream| {
        let values = if has_values { sorted_values.data() } else { std::ptr::null_mut() };
        let sort = Sort::new(stream, Pairs { keys: sorted_keys.data(), values }, count, bits)?;
        // SAFETY: the input arrays have room for `count` pairs, and so has the result.
        unsafe {
            let input = |data, dtype, len| fbgemm_core::ViewMut::from_raw_parts(data, dtype, context.device(), &[len]);
            context.copy_into(&bytes(&keys), input(sort.input().keys, DType::U8, count * key_size)?)?;
            if has_values {
                context.copy_into(&order, input(sort.input().values.cast(), DType::I32, count)?)?;
            }
            sort.run(stream)
        }
    })
    .unwrap();

    order.sort_by_key(|&i| keys[i as usize]);
    let values = context.to_vec::<i32>(&sorted_values).unwrap();
    assert!(!has_values || values == order, "values of {count} pairs with {bits} bits");
    let expected: Vec<_> = order.iter().map(|&i| keys[i as usize]).collect();
    assert!(context.to_vec::<u8>(&sorted_keys).unwrap() == bytes(&expected), "keys of {count} pairs with {bits} bits");
}
