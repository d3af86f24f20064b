//! The text of a label. A short one takes no allocation.

use std::fmt::{self, Write};

/// With its length and the tag, this fills four words.
const SHORT: usize = 30;

#[derive(Clone)]
pub(super) enum Name {
    Constant(&'static str),
    Short { length: u8, bytes: [u8; SHORT] },
    Long(String),
}

impl Name {
    /// Unlike `to_string`, this does not panic if the user's `Display` fails.
    #[inline]
    pub fn format(text: fmt::Arguments<'_>) -> Self {
        let mut name = Self::Short {
            length: 0,
            bytes: [0; SHORT],
        };
        let _ = name.write_fmt(text);
        name
    }

    #[inline]
    pub fn as_str(&self) -> &str {
        match self {
            Self::Constant(text) => text,
            // Only whole strings are written, so the bytes are always text.
            Self::Short { length, bytes } => {
                str::from_utf8(&bytes[..usize::from(*length)]).unwrap_or_default()
            }
            Self::Long(text) => text,
        }
    }
}

impl Write for Name {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        match self {
            Self::Short { length, bytes } if more.len() <= SHORT - usize::from(*length) => {
                bytes[usize::from(*length)..][..more.len()].copy_from_slice(more.as_bytes());
                *length += more.len() as u8;
            }
            Self::Long(text) => text.push_str(more),
            _ => *self = Self::Long([self.as_str(), more].concat()),
        }
        Ok(())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
