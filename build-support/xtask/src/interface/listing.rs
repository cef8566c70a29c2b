//! Makes the list of a crate's items short, and the same whichever compiler has described them.

use regex_lite::{Captures, Regex};
use std::collections::{BTreeMap, BTreeSet};

/// Which of these a type has depends on the compiler, or is no promise of ours.
const UNLISTED: [&str; 7] =
    ["Drop", "Freeze", "Unpin", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe", "StructuralPartialEq"];

/// A type's traits share a line, without their methods, and paths leave out where an item is defined.
pub fn condense(own_crate: &str, items: impl Iterator<Item = String>) -> Vec<String> {
    let pattern = |text| Regex::new(text).expect("the patterns are valid");
    let path = pattern(r"\b([a-z]\w*)::((?:[a-z]\w*::)*)");
    let header = pattern(r"^impl(?:<[^ ]*>|<.*?> )? ?(.+) for (.+?)(?: where .*)?$");
    let shorten = |found: &Captures<'_>| match &found[1] {
        name if name == own_crate => found[2].to_owned(),
        "alloc" | "core" | "std" | "serde" | "serde_core" | "fbgemm_core" => String::new(),
        name if name.starts_with("fbgemm") => format!("{name}::"),
        _ => found[0].to_owned(),
    };
    let mut lines = Vec::new();
    let mut traits = BTreeMap::<_, BTreeSet<_>>::new();
    let mut implementer = None::<String>;
    for item in items.map(|item| path.replace_all(&item, shorten).into_owned()) {
        if let Some(found) = header.captures(&item) {
            implementer = found[2].split('<').next().map(str::to_owned);
            if !UNLISTED.contains(&found[1].trim_start_matches('!')) {
                traits.entry(found[2].to_owned()).or_default().insert(found[1].to_owned());
            }
        } else if item.starts_with("impl") {
            implementer = None;
        } else if !implementer.as_ref().is_some_and(|name| is_member(&item, name)) {
            lines.push(item.replacen("pub ", "", 1));
        }
    }
    lines.extend(traits.into_iter().map(|(of, traits)| format!("impl {of}: {}", Vec::from_iter(traits).join(" + "))));
    lines
}

fn is_member(item: &str, of: &str) -> bool {
    let named =
        ["pub fn ", "pub type ", "pub const "].iter().find_map(|kind| item.strip_prefix(kind)?.strip_prefix(of));
    named.is_some_and(|rest| rest.starts_with([':', '<']))
}
