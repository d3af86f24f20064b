//! The cases of all three tiers.

use crate::{Case, programs, raw, safe};

/// Every case, by rule.
pub fn cases() -> Vec<Case> {
    let mut all = [
        raw::CASES.concat(),
        safe::CASES.concat(),
        programs::CASES.concat(),
    ]
    .concat();
    all.sort_by_key(|case| case.rule);
    all
}
