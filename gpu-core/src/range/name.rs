//! The text of a label. A short one takes no allocation.

use std::fmt::{self, Write};

/// With its length and the tag, this fills four words.
const SHORT: usize = 30;

#[derive(Clone)]
pub(super) enum Name {
    Constant(&'static str),
    Short(Short),
    Long(String),
}

/// Text in place. Its first `length` bytes are whole strings, one after another.
#[derive(Clone)]
pub(super) struct Short {
    length: u8,
    bytes: [u8; SHORT],
}

impl Short {
    #[inline]
    fn as_str(&self) -> &str {
        // SAFETY: only `append` writes the fields, and it adds a whole string or nothing.
        unsafe { str::from_utf8_unchecked(&self.bytes[..usize::from(self.length)]) }
    }

    /// Says whether `more` fits.
    #[inline]
    fn append(&mut self, more: &str) -> bool {
        let start = usize::from(self.length);
        let Some(place) = self.bytes.get_mut(start..start + more.len()) else {
            return false;
        };
        self.length += more.len() as u8;
        place.copy_from_slice(more.as_bytes());
        true
    }
}

impl Name {
    pub const EMPTY: Self = Self::Short(Short {
        length: 0,
        bytes: [0; SHORT],
    });

    #[inline]
    pub fn as_str(&self) -> &str {
        match self {
            Self::Constant(text) => text,
            Self::Short(short) => short.as_str(),
            Self::Long(text) => text,
        }
    }
}

impl Write for Name {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        #[cold]
        #[inline(never)]
        fn lengthen(name: &mut Name, more: &str) {
            match name {
                Name::Long(text) => text.push_str(more),
                _ => {
                    // Spare room saves the later pieces from growing it again.
                    let mut text = String::with_capacity(4 * SHORT + more.len());
                    text.extend([name.as_str(), more]);
                    *name = Name::Long(text);
                }
            }
        }
        let fits = match self {
            Self::Short(short) => short.append(more),
            _ => false,
        };
        if !fits {
            lengthen(self, more);
        }
        Ok(())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// The bare name of the function that holds the closure whose type has this name.
pub(super) fn of_function(closure: &str) -> &str {
    let path = closure.trim_end_matches("::{{closure}}");
    // Split at the last `::` that is not inside generic arguments.
    let mut depth = 0;
    let separator = path.char_indices().rfind(|&(at, character)| {
        let closes = character == '>' && !path[..at].ends_with('-');
        depth += i32::from(closes) - i32::from(character == '<');
        depth <= 0 && character == ':'
    });
    let name = &path[separator.map_or(0, |(at, _)| at + 1)..];
    name.split('<').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_named_without_its_path_or_generic_arguments() {
        for path in [
            "app::step",
            "app::Model<app::Layer>::step<u8>::{{closure}}",
            "<app::Model as app::Train>::step",
            "app::step<fn(app::Batch) -> core::option::Option<f32>>",
        ] {
            assert_eq!(of_function(&format!("{path}::{{{{closure}}}}")), "step");
        }
    }

    #[test]
    fn a_name_holds_all_its_pieces_on_either_side_of_the_short_limit() {
        for piece in ["a", "é", "层层", &"x".repeat(SHORT), &"x".repeat(257)] {
            let mut name = Name::EMPTY;
            for count in 1..2 * SHORT {
                name.write_str(piece).unwrap();
                assert_eq!(name.as_str(), piece.repeat(count));
            }
        }
    }
}
