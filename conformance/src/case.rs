//! Cases, and what comes of running one.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_core::internal::panic_text;

use crate::check::{Check, Stop};
use crate::{Rule, Subject};

/// One test of one [`Rule`].
#[derive(Clone, Copy)]
pub struct Case {
    pub(crate) rule: Rule,
    pub(crate) module: &'static str,
    pub(crate) sentence: &'static str,
    pub(crate) body: fn(&Subject) -> Check,
}

/// What a case takes as its argument: a fresh instance of the backend, in some shape.
pub(crate) trait Fixture: Sized {
    fn open(subject: &Subject) -> Check<Self>;
}

/// Lists a file's functions as cases. One that is left out shows as dead code.
macro_rules! cases {
    ($($rule:ident: $($name:ident),+;)+) => {
        pub(crate) const CASES: &[$crate::Case] = &[$($($crate::Case {
            rule: $crate::Rule::$rule,
            module: module_path!(),
            sentence: stringify!($name),
            body: |subject| $name(&$crate::case::Fixture::open(subject)?),
        }),+),+];
    };
}

impl Fixture for Subject {
    fn open(subject: &Subject) -> Check<Self> {
        Ok(subject.clone())
    }
}

impl Case {
    /// The rule that it tests.
    pub fn rule(&self) -> Rule {
        self.rule
    }

    /// Its rule, its tier and the sentence that it proves, such as `O2::raw::waits_are_transitive`.
    pub fn name(&self) -> String {
        format!("{}::{}::{}", self.rule, self.tier(), self.sentence)
    }

    fn tier(&self) -> &'static str {
        self.module.split("::").nth(1).unwrap_or(self.module)
    }

    /// Whether it may leave the process unable to use the device, as a CUDA fault does.
    pub(crate) fn spoils_the_process(&self) -> bool {
        self.rule == Rule::F3
    }

    /// Runs it on the calling thread, with no time limit. See [`Workers`](crate::Workers) for one.
    pub fn run(&self, subject: &Subject) -> Outcome {
        let outcome = match catch_unwind(AssertUnwindSafe(|| (self.body)(subject))) {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Failed(why))) => Outcome::Failed(why),
            Ok(Err(Stop::Unsupported(why))) => Outcome::Unsupported(why),
            Err(panic) => Outcome::Failed(format!("panicked: {}", panic_text(&*panic))),
        };
        self.judge(subject, outcome)
    }

    /// Takes in the failures that `subject` expects.
    pub(crate) fn judge(&self, subject: &Subject, outcome: Outcome) -> Outcome {
        match (subject.expected_failure(&self.name()), outcome) {
            (Some(reason), Outcome::Failed(_)) => Outcome::ExpectedFailure(reason.into()),
            (Some(reason), Outcome::Passed) => Outcome::Failed(format!(
                "it passes, but is listed as failing ({reason}); remove the `expect_failure`"
            )),
            (_, outcome) => outcome,
        }
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

/// What came of a [`Case`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The backend keeps the rule.
    Passed,
    /// It does not, or the case ran out of time. The text says how.
    Failed(String),
    /// The device lacks what the text names, so nothing was proved.
    Unsupported(String),
    /// The case failed, as [`Subject::expect_failure`] said it would for this reason.
    ExpectedFailure(String),
}
