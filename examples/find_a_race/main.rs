//! From a bug to its report to its fix, with no GPU: `cargo run --example find_a_race`.
//!
//! `pipeline.rs` waits for each upload before it launches a kernel, but refills a slot without
//! waiting for the kernel that reads it. On a GPU that is right whenever the kernel is quick enough.

#![forbid(unsafe_code)]

mod pipeline;

use std::io::Write;
use std::time::Duration;

use gpulane::mock::{Builder, Failure, Link, Mock, Schedule};
use gpulane::{Error, Result, Waits};
use pipeline::{BATCH, Version, add_up};

/// A batch takes 2 ms to upload and 3 ms to add.
fn simulator(waits: Waits) -> Builder {
    Mock::builder()
        .waits(waits)
        .bandwidth(Link::Upload, 4.0 * BATCH as f64 / 0.002)
        .kernel_time("add", Duration::from_millis(3))
}

fn adds_up(mock: &Mock, version: Version) -> Result<()> {
    let batches = [1, 10, 100, 1000].map(|value| [value; BATCH]);
    assert_eq!(add_up(&mock.device(0)?, &batches, version)?, [1111; BATCH]);
    Ok(())
}

/// In a test this is `check`, which panics with the same report.
fn check(version: Version) -> Result<(), Failure> {
    simulator(Waits::Explicit).try_check(|mock| adds_up(mock, version))
}

fn run_once(waits: Waits, version: Version) -> Result<Mock> {
    let mock = simulator(waits).schedule(Schedule::Latest).build();
    adds_up(&mock, version)?;
    Ok(mock)
}

fn main() -> Result<()> {
    let mut out = std::io::stdout();
    writeln!(out, "1. The buggy pipeline, with explicit waits:\n")?;
    let Err(failure) = check(Version::Buggy) else {
        return Err(Error::other("the simulator missed the bug"));
    };
    writeln!(out, "{failure}")?;

    writeln!(
        out,
        "\n2. With inferred waits it gives the right sums, as gpulane adds this wait:\n"
    )?;
    for wait in run_once(Waits::Inferred, Version::Buggy)?.inferred_waits() {
        writeln!(out, "{wait}")?;
    }

    check(Version::Fixed).map_err(Error::other)?;
    writeln!(
        out,
        "\n3. The fixed pipeline passes every schedule, and its uploads still overlap its kernels:\n"
    )?;
    write!(
        out,
        "{}",
        run_once(Waits::Explicit, Version::Fixed)?.trace()
    )?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the manual quotes `text`, whichever way this system writes paths and line ends.
    fn is_quoted(text: impl ToString) -> bool {
        let manual = include_str!("../../docs/testing-without-a-gpu.md").replace('\r', "");
        manual.contains(&text.to_string().replace('\\', "/"))
    }

    #[test]
    fn the_bug_gives_the_report_that_the_manual_shows() {
        let failure = check(Version::Buggy).unwrap_err();
        assert_eq!(failure.error().kind(), gpulane::ErrorKind::Race);
        assert!(is_quoted(failure.error()), "{failure}");
    }

    #[test]
    fn inferred_waits_mend_the_bug_with_the_wait_that_the_manual_shows() -> Result<()> {
        let waits = run_once(Waits::Inferred, Version::Buggy)?.inferred_waits();
        assert!(waits.len() == 1 && is_quoted(&waits[0]), "{waits:?}");
        Ok(())
    }

    #[test]
    fn the_fix_passes_and_keeps_the_overlap() -> Result<()> {
        check(Version::Fixed).map_err(Error::other)?;
        let mock = run_once(Waits::Explicit, Version::Fixed)?;
        assert_eq!(mock.now().as_millis(), 14);
        Ok(())
    }
}
