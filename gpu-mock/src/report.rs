//! The pieces that reports are written from.

use std::fmt;
use std::panic::Location;

/// A line of the user's source.
pub(crate) type Source = &'static Location<'static>;

/// Prints a source location as `file:line`.
pub(crate) struct Line(pub Source);

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.file(), self.0.line())
    }
}

/// Moves all lines but the first to the right.
pub(crate) fn indented(text: &str) -> String {
    text.replace('\n', "\n  ")
}
