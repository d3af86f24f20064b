//! What the user sees.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const BAR_WIDTH: u128 = 50;
const ROWS: usize = 20;

pub fn size(bytes: u64) -> String {
    let unit = [("GiB", 30), ("MiB", 20), ("KiB", 10)]
        .into_iter()
        .find(|(_, shift)| bytes >> shift > 0);
    unit.map_or(format!("{bytes} bytes"), |(unit, shift)| {
        format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64)
    })
}

/// Progress on stderr: one line that changes on a terminal, and a line now and then in a log.
pub struct Progress {
    total: Option<u64>,
    terminal: bool,
    shown: Instant,
}

impl Progress {
    pub fn new(total: Option<u64>) -> Self {
        Self {
            total,
            terminal: io::stderr().is_terminal(),
            shown: Instant::now(),
        }
    }

    pub fn show(&mut self, done: u64) {
        if self.shown.elapsed() >= Duration::from_millis(if self.terminal { 100 } else { 2000 }) {
            self.shown = Instant::now();
            let share = self
                .total
                .map(|total| format!(" of {} ({}%)", size(total), (done * 100 / total).min(100)));
            let (start, end) = if self.terminal {
                ("\r", "\x1b[K")
            } else {
                ("", "\n")
            };
            eprint!(
                "{start}read {}{}{end}",
                size(done),
                share.unwrap_or_default()
            );
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.terminal {
            eprint!("\r\x1b[K");
        }
    }
}

fn found(counts: &[u64]) -> impl Iterator<Item = (u8, u64)> {
    (0..=u8::MAX)
        .zip(counts.iter().copied())
        .filter(|&(_, count)| count > 0)
}

pub fn csv(out: &mut impl Write, counts: &[u64]) -> io::Result<()> {
    found(counts).try_for_each(|(byte, count)| writeln!(out, "{byte},{count}"))
}

/// The most frequent bytes.
pub fn chart(out: &mut impl Write, counts: &[u64]) -> io::Result<()> {
    let mut rows: Vec<_> = found(counts).collect();
    rows.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let Some(&(_, most)) = rows.first() else {
        return writeln!(out, "the file is empty");
    };
    let (total, width) = (counts.iter().sum::<u64>(), most.to_string().len());
    for &(byte, count) in rows.iter().take(ROWS) {
        let bar = "█".repeat((u128::from(count) * BAR_WIDTH).div_ceil(most.into()) as usize);
        let (name, share) = (
            format!("'{}'", byte.escape_ascii()),
            100.0 * count as f64 / total as f64,
        );
        writeln!(out, "{byte:3} {name:6} {count:width$} {share:5.1}% {bar}")?;
    }
    if rows.len() > ROWS {
        writeln!(
            out,
            "and {} rarer bytes; --csv lists all",
            rows.len() - ROWS
        )?;
    }
    Ok(())
}
