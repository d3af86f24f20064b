//! Rewrites what naga's own back ends get wrong, in the source that is handed to them.

use naga::valid::ModuleInfo;
use naga::{Expression, Module, Scalar};

use super::text::tokens;

/// naga's SPIR-V extends an integer by the sign of the target, so `i64(0xFFFFFFFFu)` is −1 there
/// and nowhere else. Widening first and changing the sign after means the same everywhere.
///
/// `None` if there is nothing to change. Lines keep their numbers.
pub(super) fn widen_before_changing_sign(
    source: &str,
    module: &Module,
    info: &ModuleInfo,
) -> Option<String> {
    let functions = module
        .functions
        .iter()
        .map(|(handle, function)| (function, &info[handle]));
    let mut insertions = Vec::new();
    for (function, info) in
        functions.chain([(&module.entry_points[0].function, info.get_entry_point(0))])
    {
        for (handle, expression) in function.expressions.iter() {
            let Expression::As { expr, target } = *expression else {
                continue;
            };
            let (size, wide) = match (
                info[expr]
                    .ty
                    .inner_with(&module.types)
                    .vector_size_and_scalar(),
                target,
            ) {
                (Some((size, Scalar::U32)), Scalar::I64) => (size, "u64"),
                (Some((size, Scalar::I32)), Scalar::U64) => (size, "i64"),
                _ => continue,
            };
            let Some(call) = function.expressions.get_span(handle).to_range() else {
                continue;
            };
            let Some((open, _)) = tokens(&source[call.clone()]).find(|(_, token)| *token == "(")
            else {
                continue;
            };
            let ty = size.map_or(wide.to_owned(), |size| {
                format!("vec{}<{wide}>", size as u32)
            });
            insertions.extend([
                (call.start + open.end, format!("{ty}(")),
                (call.end, ")".to_owned()),
            ]);
        }
    }
    insertions.sort();
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (at, text) in &insertions {
        rewritten.extend([&source[copied..*at], text]);
        copied = *at;
    }
    (!insertions.is_empty()).then(|| rewritten + &source[copied..])
}
