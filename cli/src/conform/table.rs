//! The outcomes as text: each case that did not pass, and then a table by rule.

use std::fmt::Write;
use std::time::Duration;

use gpu_conformance::Outcome;

use super::Ran;

const COLUMNS: [&str; 4] = ["passed", "failed", "unsupported", "expected to fail"];

fn counts(ran: &[Ran]) -> [usize; 4] {
    let mut counts = [0; 4];
    for ran in ran {
        counts[match ran.outcome {
            Outcome::Passed => 0,
            Outcome::Unsupported(_) => 2,
            Outcome::ExpectedFailure(_) => 3,
            _ => 1,
        }] += 1;
    }
    counts
}

pub(super) fn render(ran: &[Ran], time: Duration) -> String {
    let mut text = String::new();
    for Ran { case, outcome, .. } in ran {
        let _ = match outcome {
            Outcome::Failed(why) => writeln!(
                text,
                "FAILED {}\n  {}\n",
                case.name(),
                why.replace('\n', "\n  ")
            ),
            Outcome::Unsupported(why) => writeln!(text, "unsupported {}: {why}", case.name()),
            Outcome::ExpectedFailure(_) => writeln!(text, "failed as expected {}", case.name()),
            _ => Ok(()),
        };
    }
    if !text.is_empty() && !text.ends_with("\n\n") {
        text.push('\n');
    }

    let width = ran
        .iter()
        .map(|ran| ran.case.rule().summary().len())
        .max()
        .unwrap_or(0);
    let _ = writeln!(text, "rule  {:width$}  {}", "", COLUMNS.join("  "));
    for cases in ran.chunk_by(|a, b| a.case.rule() == b.case.rule()) {
        let rule = cases[0].case.rule();
        let _ = write!(text, "{rule:4}  {:width$}", rule.summary());
        for (count, column) in counts(cases).into_iter().zip(COLUMNS) {
            let cell = if count == 0 {
                "-".into()
            } else {
                count.to_string()
            };
            let _ = write!(text, "  {cell:>0$}", column.len());
        }
        text.push('\n');
    }
    let totals = counts(ran)
        .into_iter()
        .zip(COLUMNS)
        .map(|(count, column)| format!("{count} {column}"));
    let _ = writeln!(
        text,
        "\n{}, in {:.1} s",
        totals.collect::<Vec<_>>().join(", "),
        time.as_secs_f64()
    );
    text
}
