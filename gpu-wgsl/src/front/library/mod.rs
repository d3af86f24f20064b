//! What gpulane adds to naga's WGSL: the elementary functions on `f64`, `erf`, the tests for NaN and
//! infinity, `atomic<f64>`, `debugPrintf` and `assert`.
//!
//! Each becomes plain WGSL before naga compiles the source: its calls are edited, and functions whose
//! names start with `gpulane_` are appended. WGSL has no overloading, so the edits depend on the types
//! of the arguments, which a first parse finds (`probe`).

mod calls;
mod edits;
mod format;
mod functions;
mod log;
mod probe;

use self::calls::{Kind, Survey};
pub(crate) use self::edits::Edited;
use self::edits::Edits;
use self::functions::Functions;
#[cfg(any(feature = "cuda", feature = "interpreter"))]
pub(crate) use self::functions::Intrinsic;
#[cfg(feature = "cuda")]
pub(crate) use self::log::INVOCATION;
pub(crate) use self::log::Messages;
#[cfg(any(feature = "cuda", feature = "interpreter"))]
pub(crate) use self::log::WORDS;
pub use self::log::{Log, Report};
use super::text::{enables, tokens};
use crate::{Error, ErrorKind};

/// What `atomic<f64>` becomes: an alias of `atomic<u64>` by this name, which holds the bits. A backend
/// must add and subtract those as floats.
pub const ATOMIC_F64: &str = "gpulane_atomic_f64";

const ATOMIC_LIBRARY: &str = "
alias gpulane_atomic_f64 = atomic<u64>;
fn gpulane_bits(x: f64) -> u64 { return bitcast<u64>(x); }
fn gpulane_float(bits: u64) -> f64 { return bitcast<f64>(bits); }
";

#[cfg(any(feature = "cuda", feature = "interpreter"))]
pub(crate) fn is_atomic_f64(module: &naga::Module, pointer: &naga::proc::TypeResolution) -> bool {
    matches!(*pointer.inner_with(&module.types), naga::TypeInner::Pointer { base, .. }
        if module.types[base].name.as_deref() == Some(ATOMIC_F64))
}

/// Gives WGSL that naga knows, and what its log can hold. With `reports_bounds` there is always a log.
pub(super) fn expand(
    source: &str,
    entry: &str,
    reports_bounds: bool,
) -> Result<(String, Edited, Messages), Error> {
    let survey = Survey::new(source);
    let mut edits = Edits::new(source);
    let mut messages = Messages::new(reports_bounds);
    let is_enabled = |name| enables(source).iter().flatten().any(|it| it.1 == name);
    if is_enabled("wgpu_cooperative_matrix") {
        mend_matrices(&survey, &mut edits);
    }

    let needs_types = reports_bounds
        || !survey.atomic_types.is_empty()
        || survey
            .calls
            .iter()
            .any(|it| !matches!(it.kind, Kind::Tile(_)));
    if let Some(probe) = needs_types
        .then(|| probe::parse(&survey))
        .transpose()?
        .flatten()
    {
        let mut functions = Functions::default();
        for call in &survey.calls {
            let types = probe.types(call);
            match call.kind {
                Kind::Elementary | Kind::Erf | Kind::Test => {
                    functions.redirect(&survey, call, types, &mut edits)?;
                }
                Kind::Print | Kind::Assert => {
                    messages.redirect(&survey, call, types, &mut edits)?
                }
                Kind::Atomic if !types.is_empty() => wrap_atomic(&survey, call, &mut edits)?,
                Kind::Atomic | Kind::Tile(_) => {}
            }
        }
        functions.append(&mut edits);
        messages.append(&survey, &probe.module, entry, &mut edits);
        for ty in &survey.atomic_types {
            edits.replace(ty.clone(), ATOMIC_F64);
        }
        if !survey.atomic_types.is_empty() {
            edits.append(ATOMIC_LIBRARY);
        }
    }
    refuse_hidden_names(&survey, edits.appended())?;
    let (text, edited) = edits.apply();
    Ok((text, edited, messages))
}

fn mend_matrices(survey: &Survey<'_>, edits: &mut Edits<'_>) {
    // naga takes every branch on `subgroup_id` for divergent, and would refuse a matrix under it.
    if !survey.mentions("derivative_uniformity") {
        edits.insert(0, "diagnostic(off, derivative_uniformity);");
    }
    // naga puts a store before its operands, unless the last of them is a call or a literal. It also
    // makes a stride of `16` an `i32`.
    for call in &survey.calls {
        if let Kind::Tile(stride) = call.kind
            && let Some(comma) = call.commas.get(stride - 1)
        {
            edits.insert(comma + 1, "gpulane_stride(");
            edits.insert(call.close, ")");
        }
    }
    edits.append("\nfn gpulane_stride(stride: u32) -> u32 { return stride; }\n");
}

fn wrap_atomic(
    survey: &Survey<'_>,
    call: &calls::Call,
    edits: &mut Edits<'_>,
) -> Result<(), Error> {
    let name = survey.name(call);
    if !["Load", "Store", "Add", "Sub", "Exchange"].contains(&&name["atomic".len()..]) {
        let message = format!("`{name}` is not supported on `atomic<f64>`");
        let help = "it has `atomicLoad`, `atomicStore`, `atomicAdd`, `atomicSub` and `atomicExchange`; \
                    for others, keep the bits in an `atomic<u64>`";
        return Err(survey
            .refuse(ErrorKind::Unsupported, message, call)
            .help(help));
    }
    if let Some(comma) = call.commas.first() {
        edits.insert(comma + 1, "gpulane_bits(");
        edits.insert(call.close, ")");
    }
    if name != "atomicStore" {
        edits.replace(call.name.clone(), format!("gpulane_float({name}"));
        edits.insert(call.close, ")");
    }
    Ok(())
}

/// The appended functions are in the source's own scope, where a declaration hides a built-in.
fn refuse_hidden_names(survey: &Survey<'_>, appended: &str) -> Result<(), Error> {
    let words = Vec::from_iter(tokens(appended).map(|(_, word)| word));
    let called = words.windows(2).filter(|pair| pair[1] == "(");
    let hidden = called.filter_map(|pair| Some((pair[0], survey.declaration(pair[0])?)));
    let Some((name, at)) = hidden.min_by_key(|(_, at)| at.start) else {
        return Ok(());
    };
    let message = format!("`{name}` hides a function that gpulane's own built-ins call");
    let error = Error::new(ErrorKind::Invalid, message);
    Err(error
        .label(survey.locate(at), "")
        .help("give it another name"))
}
