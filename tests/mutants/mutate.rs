//! Plants one fault at a time in a kernel's text.
//!
//! No loop's header is changed, so a mutant ends whenever its kernel does. The kernels keep each
//! `if` on the line of its brace, and each atomic store or update on a line of its own.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Barrier,
    Atomic,
    Index,
    Guard,
}

impl Fault {
    pub const ALL: [(Self, &str); 4] = [
        (Self::Barrier, "A dropped barrier"),
        (Self::Atomic, "An atomic made plain"),
        (Self::Index, "An index off by one"),
        (Self::Guard, "A guard dropped, or off by one"),
    ];
}

pub struct Mutant {
    /// `None` for the kernel as it is.
    pub fault: Option<Fault>,
    /// What was changed.
    pub change: String,
    pub source: String,
}

/// The kernel itself, and then each of its mutants that compiles.
pub fn mutants(source: &str) -> Vec<Mutant> {
    let mut all = vec![Mutant {
        fault: None,
        change: "unchanged".into(),
        source: source.into(),
    }];
    let lines = Vec::from_iter(source.lines());
    for (at, line) in lines.iter().enumerate() {
        let code = line.trim_start();
        if code.starts_with("//") {
            continue;
        }
        let faults = [
            (
                Fault::Barrier,
                Vec::from_iter(code.ends_with("Barrier();").then(String::new)),
            ),
            (Fault::Atomic, Vec::from_iter(split_update(code))),
            (Fault::Index, shifted_indices(code)),
            (Fault::Guard, weakened_guards(code).unwrap_or_default()),
        ];
        for (fault, replacements) in faults {
            all.extend(replacements.into_iter().map(|new| {
                Mutant {
                    fault: Some(fault),
                    change: format!("line {}: `{code}` becomes `{new}`", at + 1),
                    source: [&lines[..at], &[&*new], &lines[at + 1..]]
                        .concat()
                        .join("\n"),
                }
            }));
        }
        if let Some((name, _)) = code.split_once(": ").filter(|_| code.contains("atomic<")) {
            let name = name.rsplit(' ').next().unwrap_or(name);
            let lines = lines.iter().map(|line| without_atomics(line, name));
            all.push(Mutant {
                fault: Some(Fault::Atomic),
                change: format!("`{name}` is not atomic"),
                source: Vec::from_iter(lines).join("\n"),
            });
        }
    }
    all.retain(|mutant| gpu_wgsl::compile(&mutant.source, "main", &[]).is_ok());
    all
}

fn replaced(code: &str, range: Range<usize>, new: &str) -> String {
    [&code[..range.start], new, &code[range.end..]].concat()
}

/// Where the bracket at `open` closes.
fn closing(code: &str, open: usize) -> usize {
    let mut depth = 0;
    let closes = |c| {
        depth += i32::from(matches!(c, '[' | '(')) - i32::from(matches!(c, ']' | ')'));
        depth == 0
    };
    open + code[open..]
        .find(closes)
        .expect("brackets close on their line")
}

/// An atomic update as a load and a store.
fn split_update(code: &str) -> Option<String> {
    let (binding, call) = code.split_once("atomic")?;
    let (function, arguments) = call.strip_suffix(");")?.split_once("(&")?;
    let (place, value) = arguments.split_once(", ")?;
    let old = binding.split(' ').nth(1).unwrap_or("old");
    let new = match function {
        "Add" => format!("{old} + {value}"),
        "Max" => format!("max({old}, {value})"),
        _ => return None,
    };
    let both = format!("let {old} = atomicLoad(&{place}); atomicStore(&{place}, {new});");
    Some(if binding.is_empty() {
        format!("{{ {both} }}")
    } else {
        both
    })
}

/// The line with the variable `name` as a plain one.
fn without_atomics(line: &str, name: &str) -> String {
    if line.contains(&format!(" {name}: ")) {
        return line.replace("atomic<u32>", "u32");
    }
    let updates = ["Add", "Max"]
        .iter()
        .any(|it| line.contains(&format!("atomic{it}(&{name}")));
    let mut code = split_update(line.trim_start())
        .filter(|_| updates)
        .unwrap_or(line.into());
    for function in ["atomicLoad", "atomicStore"] {
        while let Some(start) = code.find(&format!("{function}(&{name}")) {
            let open = start + function.len();
            let close = closing(&code, open);
            let plain = code[open + "(&".len()..close].replacen(", ", " = ", 1);
            code = replaced(&code, start..close + 1, &plain);
        }
    }
    code
}

fn shifted_indices(code: &str) -> Vec<String> {
    let shifted = |(open, _)| {
        let close = closing(code, open);
        ["+ 1", "- 1"].map(|by| replaced(code, close..close, &format!(" {by}")))
    };
    code.match_indices('[').flat_map(shifted).collect()
}

/// The line without each part of its `if`'s condition, and with each `<` in that as `<=`.
fn weakened_guards(code: &str) -> Option<Vec<String>> {
    let (condition, body) = code.strip_prefix("if ")?.split_once(" {")?;
    let leaves = ["return", "break", "continue"]
        .iter()
        .any(|word| body.contains(word));
    let (separator, neutral) = if leaves {
        (" || ", "false")
    } else {
        (" && ", "true")
    };
    let parts = Vec::from_iter(condition.split(separator));
    let with = |at: usize, part: &str| {
        let parts = [&parts[..at], &[part], &parts[at + 1..]].concat();
        format!("if {} {{{body}", parts.join(separator))
    };
    let weakened = parts.iter().enumerate().flat_map(|(at, part)| {
        let loosened = part
            .contains(" < ")
            .then(|| with(at, &part.replace(" < ", " <= ")));
        [with(at, neutral)].into_iter().chain(loosened)
    });
    Some(weakened.collect())
}
