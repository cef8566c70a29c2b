//! Kernel source files and their includes.

use std::fmt::Write;

/// A `.cu` or `.cuh` file, and the files that its `#include "..."` lines name.
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
    pub includes: &'static [&'static Source],
}

/// The [`Source`] of a file beside the calling one: `source!("softmax/", "softmax.cu", [PRELUDE])`.
#[macro_export]
macro_rules! source {
    ($folder:literal, $name:literal, [$($include:expr),*]) => {
        $crate::Source { name: $name, text: include_str!(concat!($folder, $name)), includes: &[$(&$include),*] }
    };
}

impl Source {
    /// Appends the text with each include expanded once, so that every compiler sees the same single file.
    pub(crate) fn flatten(&self, text: &mut String, seen: &mut Vec<&'static str>) {
        if seen.contains(&self.name) {
            return;
        }
        seen.push(self.name);
        let mark = |text: &mut String, line: usize| writeln!(text, "#line {line} \"{}\"", self.name).unwrap_or(());
        mark(text, 1);
        for (index, line) in self.text.lines().enumerate() {
            let named = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
            match self.includes.iter().find(|include| Some(include.name) == named) {
                Some(include) => {
                    include.flatten(text, seen);
                    mark(text, index + 2);
                }
                // Compilers warn of this line outside a header.
                None if line == "#pragma once" => text.push('\n'),
                None => text.extend([line, "\n"]),
            }
        }
    }
}
