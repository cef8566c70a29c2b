//! Loads a checkpoint of training, and takes a step with whatever is accepted. Once that is saved, any flipped bit must
//! be refused.
#![no_main]

use fbgemm::Context;
use fbgemm::tbe::{Batch, EmbeddingBags};
use fbgemm_fuzz::{MOST, assert_format, checkpoint_of, file_of, flip_a_bit, one_sample};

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
    let saved = file_of(&[]);
    if bags.save(&saved).is_ok() {
        EmbeddingBags::load(bags.context(), &saved).unwrap();
        flip_a_bit(&saved, bytes);
        assert_format(EmbeddingBags::load(bags.context(), &saved).unwrap_err());
    }
});
