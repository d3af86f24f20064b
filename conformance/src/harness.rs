//! The suite as a `cargo test` target.

use std::process::ExitCode;
use std::sync::{Arc, LazyLock};

use gpu_core::{ErrorKind, Result, backend};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Outcome, Subject, Workers, cases, serve_if_worker};

/// Runs every case on every subject, with the arguments and the output of Rust's own test harness.
/// [`suite!`](crate::suite) calls this.
///
/// Unsupported cases and expected failures show as ignored, with the reason.
/// `GPULANE_CONFORM_PROGRAMS` and `GPULANE_CONFORM_SEED` override each subject's settings.
pub fn run_as_tests(subjects: Vec<Subject>) -> ExitCode {
    let subjects: Result<Vec<_>> = subjects
        .into_iter()
        .map(Subject::with_environment)
        .collect();
    let subjects = match subjects {
        Ok(subjects) => subjects,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    serve_if_worker(&subjects);

    let workers = Arc::new(Workers::default());
    let mut trials = Vec::new();
    for subject in subjects {
        let probed = subject.clone();
        let missing = Arc::new(LazyLock::new(move || reason_to_skip(&probed)));
        for case in cases() {
            let name = format!("{}::{}", subject.name(), case.name());
            let (subject, workers, missing) = (subject.clone(), workers.clone(), missing.clone());
            trials.push(Trial::ignorable_test(name, move || {
                let outcome =
                    Option::clone(&missing).unwrap_or_else(|| workers.run(&subject, &case));
                match outcome {
                    Outcome::Passed => Ok(Completion::Completed),
                    Outcome::Failed(why) => Err(why.into()),
                    Outcome::Unsupported(why) => Ok(Completion::ignored_with(why)),
                    Outcome::ExpectedFailure(why) => {
                        Ok(Completion::ignored_with(format!("expected failure: {why}")))
                    }
                }
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// The outcome of every case, if the backend does not open.
fn reason_to_skip(subject: &Subject) -> Option<Outcome> {
    let error = subject.info().err()?;
    let may_be_missing = subject.may_be_unavailable || backend::setting("CI").is_none();
    Some(
        if error.kind() == ErrorKind::Unavailable && may_be_missing {
            Outcome::Unsupported(
                error
                    .to_string()
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
            )
        } else {
            Outcome::Failed(format!("the backend does not open: {error:?}"))
        },
    )
}
