//! Rewrites what naga's back ends or the drivers behind them get wrong, in the source that is
//! handed to them. Lines keep their numbers.

use std::collections::BTreeSet;

use naga::valid::ModuleInfo;
use naga::{Expression, Handle, MathFunction, Module, Scalar, VectorSize};

use super::text::tokens;
use crate::walk;

/// `None` if there is nothing to change.
pub(super) fn rewrite(source: &str, module: &Module, info: &ModuleInfo) -> Option<String> {
    let mut insertions = Vec::new();
    let mut rounded = BTreeSet::new();
    let suffix = unused_suffix(source);
    for (function, info) in walk::functions(module, info) {
        for (handle, expression) in function.expressions.iter() {
            let shape = |value: Handle<Expression>| {
                let ty = info[value].ty.inner_with(&module.types);
                ty.vector_size_and_scalar()
            };
            let Some(call) = function.expressions.get_span(handle).to_range() else {
                continue;
            };
            let after = |wanted| {
                let found = tokens(&source[call.clone()]).find(|(_, token)| *token == wanted);
                found.map(|(at, _)| call.start + at.end)
            };
            match *expression {
                // naga's SPIR-V extends an integer by the sign of the target, so `i64(0xFFFFFFFFu)`
                // is −1 there. Widening first and changing the sign after is the same everywhere.
                Expression::As { expr, target } => {
                    let widened = shape(expr).and_then(|(size, from)| {
                        Some((name(size, widened_first(from, target)?), after("(")?))
                    });
                    if let Some((ty, open)) = widened {
                        insertions.extend([(open, format!("{ty}(")), (call.end, ")".to_owned())]);
                    }
                }
                // On some processors lavapipe rounds 3.5 to 3.
                Expression::Math {
                    fun: MathFunction::Round,
                    arg,
                    ..
                } => {
                    if let (Some((size, Scalar::F64)), Some(end)) = (shape(arg), after("round")) {
                        insertions.push((end, format!("{suffix}{}", size.map_or(1, u32::from))));
                        rounded.insert(size);
                    }
                }
                _ => {}
            }
        }
    }
    insertions.sort();
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (at, text) in &insertions {
        rewritten.extend([&source[copied..*at], text]);
        copied = *at;
    }
    rewritten += &source[copied..];
    rewritten.extend(rounded.into_iter().map(|size| round(&suffix, size)));
    (!insertions.is_empty()).then_some(rewritten)
}

/// The integer type with the sign of `from` and the width of `to`, if both of those change.
fn widened_first(from: Scalar, to: Scalar) -> Option<&'static str> {
    match (from, to) {
        (Scalar::U16, Scalar::I32) => Some("u32"),
        (Scalar::I16, Scalar::U32) => Some("i32"),
        (Scalar::U16 | Scalar::U32, Scalar::I64) => Some("u64"),
        (Scalar::I16 | Scalar::I32, Scalar::U64) => Some("i64"),
        _ => None,
    }
}

fn name(size: Option<VectorSize>, scalar: &str) -> String {
    size.map_or(scalar.to_owned(), |size| {
        format!("vec{}<{scalar}>", size as u32)
    })
}

/// What makes `round` a name that starts no word of the source: it is longer than all of them.
fn unused_suffix(source: &str) -> String {
    let rests = tokens(source).filter_map(|(_, word)| word.strip_prefix("round"));
    "_".repeat(1 + rests.map(str::len).max().unwrap_or(0))
}

/// Rounds ties to even, in steps that are all exact.
fn round(suffix: &str, size: Option<VectorSize>) -> String {
    let (ty, count) = (name(size, "f64"), size.map_or(1, u32::from));
    format!(
        "\nfn round{suffix}{count}(x: {ty}) -> {ty} {{
    let whole = trunc(x);
    let outwards = select({ty}(1), {ty}(-1), x < {ty}());
    let rest = (x - whole) * outwards;
    let is_odd = trunc(whole * 0.5) * 2 != whole;
    return select(whole, whole + outwards, (rest > {ty}(0.5)) | ((rest == {ty}(0.5)) & is_odd));
}}"
    )
}
