//! Refuses the small sources on which naga's parser would take minutes or gigabytes.

use std::collections::HashMap;
use std::ops::Range;

use super::text::tokens;
use crate::{Error, ErrorKind, Location, limits};

pub(super) fn check(source: &str) -> Result<(), Error> {
    let tokens: Vec<_> = tokens(source).collect();
    let refuse = |message, at: Range<usize>| {
        Error::new(ErrorKind::Limit, message).label(Location::new(source, at), "")
    };
    if let Some(at) = long_function(&tokens) {
        let message = format!(
            "a function is too long; the limit is {} words and symbols",
            limits::FUNCTION_TOKENS
        );
        return Err(refuse(message, at).help("use a loop, or split it into functions"));
    }
    if let Some(at) = large_constant(&tokens) {
        let message = format!(
            "a constant is too large; the limit is {} bytes",
            limits::PRIVATE_BYTES
        );
        return Err(refuse(message, at).help("pass large tables in a storage buffer"));
    }
    Ok(())
}

type Token<'a> = (Range<usize>, &'a str);

/// Parsing a function takes time in the square of its length.
fn long_function(tokens: &[Token<'_>]) -> Option<Range<usize>> {
    tokens
        .split(|(_, token)| *token == "fn")
        .skip(1)
        .find_map(|function| {
            let mut depth = 0;
            let end = function.iter().position(|(_, token)| {
                depth += i32::from(*token == "{") - i32::from(*token == "}");
                depth == 0 && *token == "}"
            });
            (end.unwrap_or(function.len()) > limits::FUNCTION_TOKENS).then(|| function[0].0.clone())
        })
}

/// A constant of abstract type is copied into each of its uses, so a chain of
/// `const b = array(a, a);` doubles at every link before any type has a size to check.
fn large_constant(tokens: &[Token<'_>]) -> Option<Range<usize>> {
    let declarations = tokens.split(|(_, token)| *token == "const").skip(1);
    let arrays: Vec<_> = declarations
        .filter_map(|rest| rest.split(|(_, token)| *token == ";").next()?.split_first())
        .filter(|(_, value)| value.iter().any(|(_, token)| *token == "array"))
        .collect();
    // Declarations come in any order, so sizes settle over as many rounds as types can nest.
    let mut elements = HashMap::<&str, usize>::new();
    for _ in 0..limits::TYPE_DEPTH {
        let mut settled = true;
        for ((at, name), value) in &arrays {
            let whole = value
                .windows(2)
                .filter(|pair| pair[0].1 != *name && pair[1].1 != "[");
            let count = 1 + whole
                .map(|pair| {
                    elements
                        .get(pair[0].1)
                        .copied()
                        .unwrap_or(usize::from(pair[0].1 == ","))
                })
                .sum::<usize>();
            if count > limits::PRIVATE_BYTES as usize {
                return Some(at.clone());
            }
            let known = elements.entry(name).or_default();
            settled &= count <= *known;
            *known = count.max(*known);
        }
        if settled {
            break;
        }
    }
    None
}
