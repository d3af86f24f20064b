//! Pieces of C++ that know when they need parentheses.

use std::fmt;

/// How loosely an expression binds. Levels that readers mix up are merged, and so get parentheses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Binds {
    Postfix,
    Prefix,
    Product,
    Sum,
    Loosely,
}

#[derive(Clone)]
pub(super) struct Text {
    code: String,
    binds: Binds,
}

impl Text {
    pub fn new(code: String, binds: Binds) -> Self {
        Self { code, binds }
    }

    pub fn postfix(code: impl Into<String>) -> Self {
        Self::new(code.into(), Binds::Postfix)
    }

    pub fn call(function: impl fmt::Display, arguments: &[Self]) -> Self {
        Self::postfix(format!("{function}({})", list(arguments)))
    }

    pub fn prefix(op: &str, operand: &Self) -> Self {
        Self::new(
            format!("{op}{}", operand.within(Binds::Postfix)),
            Binds::Prefix,
        )
    }

    pub fn infix(left: &Self, op: &str, right: &Self) -> Self {
        let (binds, left_limit, right_limit) = match op {
            "*" | "/" | "%" => (Binds::Product, Binds::Product, Binds::Prefix),
            "+" | "-" => (Binds::Sum, Binds::Sum, Binds::Product),
            "==" | "!=" | "<" | "<=" | ">" | ">=" => (Binds::Loosely, Binds::Sum, Binds::Sum),
            _ => (Binds::Loosely, Binds::Prefix, Binds::Prefix),
        };
        Self::new(
            format!(
                "{} {op} {}",
                left.within(left_limit),
                right.within(right_limit)
            ),
            binds,
        )
    }

    pub fn conditional(condition: &Self, accept: &Self, reject: &Self) -> Self {
        let [condition, accept, reject] =
            [condition, accept, reject].map(|part| part.within(Binds::Sum));
        Self::new(format!("{condition} ? {accept} : {reject}"), Binds::Loosely)
    }

    /// This followed by `.member`, `[index]` or the like.
    pub fn then(&self, suffix: impl fmt::Display) -> Self {
        Self::postfix(format!("{}{suffix}", self.within(Binds::Postfix)))
    }

    fn within(&self, limit: Binds) -> String {
        if self.binds <= limit {
            self.code.clone()
        } else {
            format!("({})", self.code)
        }
    }

    /// Whether it is a name, a member of one or a literal, and so reads as well as a temporary.
    pub fn is_simple(&self) -> bool {
        !self.code.contains([' ', '(', '[', '{'])
    }

    pub fn is_long(&self) -> bool {
        self.code.len() > 100
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.code)
    }
}

pub(super) fn list(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Indented lines.
#[derive(Default)]
pub(super) struct Lines {
    pub text: String,
    pub depth: usize,
}

impl Lines {
    pub fn line(&mut self, line: impl fmt::Display) {
        let line = line.to_string();
        // An `else if` chain nests, and past some depth indentation only makes the text quadratic.
        let indent = if line.is_empty() {
            0
        } else {
            self.depth.min(24)
        };
        self.text.extend([&"    ".repeat(indent), &line, "\n"]);
    }

    pub fn open(&mut self, head: impl fmt::Display) {
        self.line(format!("{head} {{").trim_start());
        self.depth += 1;
    }

    pub fn close(&mut self, tail: &str) {
        self.depth -= 1;
        self.line(format_args!("}}{tail}"));
    }
}
