//! `enable bf16;`, which naga does not know.
//!
//! The type is an alias of naga's `u16`, declared with its conversions after the last line of the
//! source. Such a source may not name `u16`, so every `u16` in its module is a `bf16`.

use naga::valid::ModuleInfo;
use naga::{Expression, Function, Handle, Literal, Module, Scalar, Span, Statement};

use super::text::{enables, tokens};
use crate::{Error, ErrorKind, Location, walk};

pub(super) const LIBRARY: &str = include_str!("bf16.wgsl");

/// What a function of [`LIBRARY`] does to each component. CUDA and the interpreter have their own.
#[derive(Clone, Copy)]
pub(crate) enum Conversion {
    Widen,
    Narrow,
}

impl Conversion {
    pub(super) fn of(function: &Function) -> Option<Self> {
        match function.name.as_deref()? {
            "from_bf16" | "from_bf16x2" | "from_bf16x4" => Some(Self::Widen),
            "to_bf16" | "to_bf16x2" | "to_bf16x4" => Some(Self::Narrow),
            _ => None,
        }
    }
}

/// Whether `source` enables `bf16`. If so, it becomes WGSL that naga reads.
pub(super) fn expand(source: &mut String) -> Result<bool, Error> {
    let names = enables(source).into_iter().flatten();
    let names = Vec::from_iter(names.filter_map(|(at, name)| (name == "bf16").then_some(at)));
    if names.is_empty() {
        return Ok(false);
    }
    if let Some((at, _)) = tokens(source).find(|(_, token)| *token == "u16") {
        let message = "a source that enables `bf16` cannot use `u16`";
        return Err(Error::new(ErrorKind::Unsupported, message)
            .label(Location::new(source, at), "")
            .help("use `i16` or `u32`, or a source of its own"));
    }
    let (mut expanded, mut copied) = (String::new(), 0);
    for name in names {
        expanded.extend([&source[copied..name.start], "wgpu_int16"]);
        copied = name.end;
    }
    *source = expanded + &source[copied..] + LIBRARY;
    Ok(true)
}

/// Refuses whatever would take the bits of a `bf16` for an integer.
pub(super) fn refuse_arithmetic(
    source: &str,
    module: &Module,
    info: &ModuleInfo,
) -> Result<(), Error> {
    // naga has folded `bf16(1.0)` to the integer 1. Only zero has the same bits in both.
    let is_number = |value: &Expression| match value {
        Expression::Literal(literal) => matches!(literal, Literal::U16(1..)),
        Expression::As { target, .. } => *target == Scalar::U16,
        _ => false,
    };
    let constants = &module.global_expressions;
    let mut misuse = (constants.iter().find(|(_, value)| is_number(value)))
        .map(|(handle, _)| constants.get_span(handle));

    for (function, info) in walk::functions(module, info) {
        if Conversion::of(function).is_some() {
            continue;
        }
        let is_bf16 = |value: Handle<Expression>| {
            info[value].ty.inner_with(&module.types).scalar() == Some(Scalar::U16)
        };
        let mut refuse = |span: Span| misuse = misuse.or(Some(span));
        for (handle, expression) in function.expressions.iter() {
            let computes = match *expression {
                Expression::Unary { .. }
                | Expression::Binary { .. }
                | Expression::Math { .. }
                | Expression::As { .. } => walk::operands(expression).into_iter().any(is_bf16),
                Expression::Access { index, .. } => is_bf16(index),
                _ => false,
            };
            if computes || is_number(expression) {
                refuse(function.expressions.get_span(handle));
            }
        }
        walk::each(&function.body, &mut |statement| match *statement {
            Statement::SubgroupCollectiveOperation { result, .. } if is_bf16(result) => {
                refuse(function.expressions.get_span(result));
            }
            _ => {}
        });
    }
    misuse.map_or(Ok(()), |span| {
        let message = "`bf16` is only for storage: it has no arithmetic, comparisons or casts";
        Err(Error::new(ErrorKind::Invalid, message)
            .at(source, span)
            .help("compute in `f32`, between `from_bf16(..)` and `to_bf16(..)`"))
    })
}
