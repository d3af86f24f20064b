//! Every output of a profile, checked with the programs that people read it in.

mod browser;
mod jobs;
mod names;
mod page;
mod sample;
mod saved;
mod text;
mod trace;

use libtest_mimic::{Arguments, Trial};

/// Lists tests by the names of their functions.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        vec![$(libtest_mimic::Trial::test(
            format!("{}::{}", module_path!().trim_start_matches("outputs::"), stringify!($name)),
            || {
                $name();
                Ok(())
            },
        )),*]
    };
}
pub(crate) use tests;

/// Ignores the test if there is no Chromium. CI installs it, so there the test runs and fails.
fn needing_browser(trial: Trial) -> Trial {
    if browser::program().is_some() || std::env::var_os("CI").is_some() {
        return trial;
    }
    trial.with_kind("needs chromium").with_ignored_flag(true)
}

fn main() {
    let mut trials = Vec::new();
    trials.extend(
        [saved::tests(), text::tests(), names::tests(), jobs::tests()]
            .into_iter()
            .flatten(),
    );
    trials.extend(
        [page::tests(), trace::tests()]
            .into_iter()
            .flatten()
            .map(needing_browser),
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
