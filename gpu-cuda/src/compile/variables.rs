//! Whether compiled code has state that outlasts a launch.

use std::collections::HashSet;

/// What the compiler makes by itself and never writes: strings, the tables of the math functions, and
/// virtual tables.
const GENERATED: [&str; 5] = ["$str", "__unnamed_", "__cudart_", "__const_$", "_ZTV"];

/// Whether code in `ptx` names a variable in global memory. Headers leave thousands that nothing uses.
pub(super) fn any_is_used(ptx: &str) -> bool {
    let mut variables = HashSet::new();
    for line in ptx.lines() {
        let line = line.split_once("//").map_or(line, |(code, _)| code);
        let mut words = line
            .split(|it: char| !(it.is_alphanumeric() || matches!(it, '_' | '$' | '.' | '%')))
            .filter(|word| !word.is_empty());
        let mut directives = words.clone().take_while(|word| word.starts_with('.'));
        if directives.any(|word| word == ".global") {
            let name =
                words.find(|word| !word.starts_with(|it: char| it == '.' || it.is_ascii_digit()));
            variables.extend(name.filter(|name| !GENERATED.iter().any(|it| name.starts_with(it))));
        }
        if words.any(|word| variables.contains(word)) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::any_is_used;

    #[test]
    fn a_variable_counts_if_it_is_the_users_and_code_names_it() {
        let declared = ".global .align 4 .u32 count = 3;\n\
                        .visible .global .align 4 .b8 table[8];\n\
                        .global .align 1 .b8 $str$1[2] = {105};\n\
                        .const .align 4 .b8 weights[8];\n";
        let is_used = |code: &str| any_is_used(&format!("{declared}\t{code}\n"));
        assert!(is_used("st.global.u32 [count], %r1;") && is_used("ld.global.u32 %r1, [table+4];"));
        for code in [
            "mov.u64 %rd1, $str$1;",
            "mov.u64 %rd1, weights;",
            "call counter; // count",
        ] {
            assert!(!is_used(code), "{code}");
        }
    }
}
