//! C++ names for WGSL's.
//!
//! Each is ASCII, starts with a letter and ends in one underscore. No keyword, macro or built-in of
//! C++ or CUDA has that form, nor does any name that the writer makes up, so there is no list of
//! reserved words to keep current.

use std::collections::HashSet;

#[derive(Default)]
pub(super) struct Names<'a> {
    outer: Option<&'a Names<'a>>,
    taken: HashSet<String>,
}

impl<'a> Names<'a> {
    /// A scope whose names hide none of this one's.
    pub fn inner(&'a self) -> Self {
        Self {
            outer: Some(self),
            taken: HashSet::new(),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.taken.contains(name) || self.outer.is_some_and(|outer| outer.has(name))
    }

    pub fn take(&mut self, wgsl: Option<&str>) -> String {
        const LONGEST: usize = 48;
        let mut stem = String::new();
        for c in wgsl.unwrap_or_default().chars().take(LONGEST) {
            match c {
                '_' if stem.is_empty() || stem.ends_with('_') => {}
                '0'..='9' if stem.is_empty() => stem.extend(['v', c]),
                _ if c == '_' || c.is_ascii_alphanumeric() => stem.push(c),
                _ => stem += &format!("u{:04x}", u32::from(c)),
            }
        }
        let stem = if stem.is_empty() {
            "v"
        } else {
            stem.trim_end_matches('_')
        };
        let mut name = format!("{stem}_");
        // Counting up from 2 reads best, but would be quadratic for a name that is reused a lot.
        let mut numbers = (2..10).chain(self.taken.len()..);
        while self.has(&name) {
            name = format!("{stem}_{}_", numbers.next().unwrap_or_default());
        }
        self.taken.insert(name.clone());
        name
    }
}
