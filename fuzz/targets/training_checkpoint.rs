//! Loads a checkpoint of training, and takes a step with whatever is accepted.
#![no_main]

use fbgemm::Context;
use fbgemm::tbe::{Batch, EmbeddingBags};
use fbgemm_fuzz::{MOST, assert_format, checkpoint_of, one_sample};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut bags) = EmbeddingBags::load(&Context::cpu(), checkpoint_of(bytes)).map_err(assert_format) else {
        return;
    };
    let (indices, offsets) = one_sample(bags.plan().feature_count());
    if bags.plan().tables().iter().all(|table| table.dim * indices.len() <= MOST)
        && let Ok((output, saved)) = bags.forward(&Batch::new(&indices, &offsets))
    {
        _ = bags.backward(&saved, &output);
    }
});
