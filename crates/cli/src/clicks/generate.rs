//! A made-up click log, for trying the command without a file.

use super::rows::{Key, Rows};
use super::text;
use anyhow::Result;
use fastrand::Rng;
use std::io::{Cursor, Write};

const ROWS: usize = 200_000;
const FACTORS: usize = 4;

/// Users and items have a hidden bias and hidden tastes, and items have tags. Popular ones appear more often.
pub fn generate() -> Result<Rows> {
    let mut rng = Rng::with_seed(1);
    let mut hidden =
        |count| (0..count).map(|_| std::array::from_fn(|_| rng.f32() * 2.0 - 1.0)).collect::<Vec<[f32; FACTORS + 1]>>();
    let users = hidden(2000);
    let items = hidden(1000);
    let tags = hidden(30);

    let mut log = b"click,user,item,tags\n".to_vec();
    for _ in 0..ROWS {
        let mut popular = |count: usize| (rng.f32().powi(2) * count as f32) as usize % count;
        let user = popular(users.len());
        let item = popular(items.len());
        let own_tags: Vec<_> = (0..item % 4).map(|i| (item / 4 + 7 * i) % tags.len()).collect();
        let taste: f32 = (1..=FACTORS).map(|f| users[user][f] * items[item][f]).sum();
        let logit =
            users[user][0] + items[item][0] + own_tags.iter().map(|&tag| tags[tag][0] / 2.0).sum::<f32>() + 2.0 * taste
                - 1.0;
        let click = u8::from(rng.f32() < 1.0 / (1.0 + (-logit).exp()));
        let own_tags: Vec<_> = own_tags.iter().map(|tag| format!("t{tag}")).collect();
        writeln!(log, "{click},u{user},i{item},{}", own_tags.join("|"))?;
    }
    text::open(Cursor::new(log), Key::Label(None))
}
