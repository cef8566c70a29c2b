//! The operators of fbgemm-sparse.

mod bucketize;
mod lookups;
mod permute;
mod requests;
pub mod select;
pub(super) mod sums;
mod variable;

use fbgemm::View;
use fbgemm::sparse::Bags;

fn bags<'a>(lengths: View<'a>, values: View<'a>, weights: Option<View<'a>>) -> Bags<'a> {
    let bags = Bags::new(lengths, values);
    weights.map_or(bags, |weights| bags.with_weights(weights))
}
