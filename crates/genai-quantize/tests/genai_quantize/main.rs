//! The tests of this crate.

mod convolutions;
mod operands;
mod products;
mod quantizers;
mod reference;
mod stacks;

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.on_devices_sparingly("every_format", products::every_format);
    suite.on_devices_sparingly("every_grouping", products::every_grouping);
    suite.on_devices_sparingly("bad_products", products::bad_arguments);
    for (number, pair) in products::PAIRS.into_iter().chain(products::HOPPER_PAIRS).enumerate() {
        suite.on_real_gpus(&format!("large_shapes_{number:02}"), move |context| products::large_shapes(context, pair));
    }
    suite.on_devices_sparingly("scaled_by_the_largest", quantizers::scaled_by_the_largest);
    suite.on_devices_sparingly("four_bit_integers", quantizers::four_bit_integers);
    suite.on_devices_sparingly("micro_scales", quantizers::micro_scales);
    suite.on_devices_sparingly("stochastic_rounding_is_unbiased", quantizers::stochastic_rounding_is_unbiased);
    suite.on_devices_sparingly("unusual_values", quantizers::unusual_values);
    suite.on_devices_sparingly("shuffled_order_is_fixed", quantizers::shuffled_order_is_fixed);
    suite.on_devices("quantized_product_is_close", quantizers::quantized_product_is_close);
    suite.on_devices_sparingly("stacked_groups_are_matrices", stacks::each_group_is_a_matrix);
    suite.on_devices_sparingly("stacked_bad_lists", stacks::bad_lists);
    suite.on_devices_sparingly("blocks_are_normalized", stacks::blocks_are_normalized);
    suite.on_devices_sparingly("convolutions_follow_the_definition", convolutions::follow_the_definition);
    suite.on_devices("convolutions_refuse_bad_arguments", convolutions::bad_arguments);
    suite.compiles("genai-quantize");
    suite.run()
}
