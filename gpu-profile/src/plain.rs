//! Keeps the user's text from acting on whatever shows it.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use unicode_width::UnicodeWidthChar;

/// Whether a character moves the cursor, starts an escape sequence or reorders the text around it.
fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` as one line of at most `columns`, with its active characters spelled out.
pub fn line(text: &str, columns: usize) -> String {
    let (mut line, mut width) = (String::new(), 0);
    // Marks that take no room count as well, or endless ones would get through.
    let mut push = |character: char| {
        width += character.width().unwrap_or(0);
        let fits = width <= columns && line.len() < 8 * columns;
        fits.then(|| line.push(character))
    };
    let whole = text.chars().try_for_each(|character| {
        if is_active(character) {
            character.escape_default().try_for_each(&mut push)
        } else {
            push(character)
        }
    });
    if whole.is_none() {
        line.pop();
        line.push('…');
    }
    line
}

/// Writes JSON that is also safe in a terminal, and inside a page's `<script>`.
pub fn json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(out, Escaping))?)
}

struct Escaping;

impl Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut written = 0;
        for (at, character) in text.char_indices() {
            if character == '<' || is_active(character) {
                write!(out, "{}\\u{:04x}", &text[written..at], u32::from(character))?;
                written = at + character.len_utf8();
            }
        }
        out.write_all(&text.as_bytes()[written..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_cut_by_the_columns_that_it_takes() {
        assert_eq!(line("abcd", 4), "abcd");
        assert_eq!(line("abcde", 4), "abc…");
        assert_eq!(line("层层层", 4), "层…");
        assert_eq!(line("a\n\u{1b}\u{202e}", 20), r"a\n\u{1b}\u{202e}");
        assert!(line(&"\u{301}".repeat(10_000), 4).len() < 40);
    }
}
