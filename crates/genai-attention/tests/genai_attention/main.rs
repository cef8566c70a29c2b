//! The tests of this crate, against plain loops in `f64`.

mod attention;
mod cache;
mod writing;

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.on_devices("attention_matches_reference", attention::attention_matches_reference);
    suite.on_hardware("attention_in_every_format", attention::attention_in_every_format);
    suite.on_hardware("attention_over_long_and_many_sequences", attention::attention_over_long_and_many_sequences);
    suite.on_hardware("attention_over_even_sequences", attention::attention_over_even_sequences);
    suite.on_devices("values_have_scales_of_any_size", attention::values_have_scales_of_any_size);
    suite.on_devices("softmax_is_stable", attention::softmax_is_stable);
    suite.on_devices("attention_keeps_nan", attention::attention_keeps_nan);
    suite.on_devices("attention_reads_caches_with_gaps", attention::attention_reads_caches_with_gaps);
    suite.on_devices("attention_refuses_bad_input", attention::attention_refuses_bad_input);
    writing::add(&mut suite);
    suite.compiles("genai-attention");
    suite.run()
}
