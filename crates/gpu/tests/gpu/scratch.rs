use fbgemm_gpu::{Scratch, Stream};
use fbgemm_testkit::Suite;

const MIB: usize = 1 << 20;

pub fn add(suite: &mut Suite) {
    suite.on_gpus("scratch_memory_has_one_borrower_at_a_time", |context| {
        let stream = Stream::open(context).unwrap();
        // More of each size than a stream keeps, and then again after they have come back.
        let sizes = [1, 2 * MIB, 100, 2 * MIB + 1, 16 * MIB, 16 * MIB + 1];
        for _ in 0..2 {
            let lent = sizes.map(|bytes| (Scratch::new(&stream, bytes).unwrap(), bytes));
            for (scratch, bytes) in &lent {
                // SAFETY: the memory has this size.
                unsafe { stream.zero(scratch.data(), *bytes).unwrap() };
            }
            let mut starts = lent.each_ref().map(|(scratch, bytes)| (scratch.data::<u8>().addr(), *bytes));
            starts.sort();
            assert!(starts.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0), "{starts:?}");
        }
        context.check().unwrap();
    });
}
