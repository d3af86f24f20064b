//! Whether compiled code has state that outlasts a launch.

use std::collections::HashSet;

/// What the compiler makes by itself and never writes: strings, the tables of the math functions, and
/// virtual tables.
const GENERATED: [&str; 5] = ["$str", "__unnamed_", "__cudart_", "__const_$", "_ZTV"];

/// Which kernels of a module use a `__device__` variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VariableUsers {
    None,
    OtherKernels,
    /// The one that was asked for does, or some function that it may call.
    Entry,
}

impl VariableUsers {
    pub(super) const ALL: [Self; 3] = [Self::None, Self::OtherKernels, Self::Entry];

    /// Looks for code that names a variable in global memory. Headers leave thousands that none does.
    pub(super) fn in_ptx(ptx: &str, entry: &str) -> Self {
        let (mut variables, mut in_other_kernel, mut users) = (HashSet::new(), false, Self::None);
        for line in ptx.lines() {
            let line = line.split_once("//").map_or(line, |(code, _)| code);
            let mut words = line
                .split(|it: char| !(it.is_alphanumeric() || matches!(it, '_' | '$' | '.' | '%')))
                .filter(|word| !word.is_empty());
            let mut directives = words.clone().take_while(|word| word.starts_with('.'));
            if let Some(kind) = directives.find(|it| [".global", ".entry", ".func"].contains(it)) {
                let name = words
                    .find(|word| !word.starts_with(|it: char| it == '.' || it.is_ascii_digit()));
                in_other_kernel = kind == ".entry" && name != Some(entry);
                let is_users = |name: &&str| !GENERATED.iter().any(|it| name.starts_with(it));
                variables.extend(name.filter(|_| kind == ".global").filter(is_users));
            }
            if words.any(|word| variables.contains(word)) {
                if !in_other_kernel {
                    return Self::Entry;
                }
                users = Self::OtherKernels;
            }
        }
        users
    }
}

#[cfg(test)]
mod tests {
    use super::VariableUsers::{self, *};

    #[test]
    fn a_variable_counts_if_it_is_the_users_and_code_names_it() {
        let declared = ".global .align 4 .u32 count = 3;\n\
                        .visible .global .align 4 .b8 table[8];\n\
                        .global .align 1 .b8 $str$1[2] = {105};\n\
                        .const .align 4 .b8 weights[8];\n";
        for (function, code, users) in [
            (".visible .entry f(", "st.global.u32 [count], %r1;", Entry),
            (
                ".visible .entry g(",
                "ld.global.u32 %r1, [table+4];",
                OtherKernels,
            ),
            (".func (.param .b32 out) g(", "mov.u64 %rd1, count;", Entry),
            (".visible .entry f(", "mov.u64 %rd1, $str$1;", None),
            (".visible .entry f(", "mov.u64 %rd1, weights;", None),
            (".visible .entry f(", "call counter; // count", None),
        ] {
            let ptx = format!("{declared}{function})\n{{\n\t{code}\n}}\n");
            assert_eq!(VariableUsers::in_ptx(&ptx, "f"), users, "{code}");
        }
    }
}
