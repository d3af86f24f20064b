//! Numbers as people read them.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Count,
    Seconds,
    Bytes,
    Flops,
    BytesPerSecond,
    FlopsPerSecond,
    /// A plain number with a fraction.
    Ratio,
    /// 1 is 100%.
    Share,
}

impl Unit {
    /// A figure that is left blank if it is zero.
    pub fn of(self, value: f64) -> Figure {
        self.maybe(Some(value).filter(|&value| value != 0.0))
    }

    pub fn maybe(self, value: Option<f64>) -> Figure {
        let value = value.filter(|value| value.is_finite());
        value.map_or_else(Figure::default, |value| Figure(self.write(value), value))
    }

    /// Prefixes are decimal, so that a size divided by a time gives the rate that is shown.
    fn write(self, value: f64) -> String {
        const LARGE: [&str; 9] = ["", "k", "M", "G", "T", "P", "E", "Z", "Y"];
        match self {
            Self::Count if value.fract() == 0.0 => format!("{value}"),
            Self::Count => format!("{value:.1}"),
            Self::Seconds => scaled(value * 1e9, &["n", "µ", "m", ""], "s"),
            Self::Bytes => scaled(value, &LARGE, "B"),
            Self::Flops => scaled(value, &LARGE, "FLOP"),
            Self::BytesPerSecond => scaled(value, &LARGE, "B/s"),
            Self::FlopsPerSecond => scaled(value, &LARGE, "FLOP/s"),
            Self::Ratio => three_digits(value),
            Self::Share if value > 0.0 && value < 0.0005 => "<0.1%".into(),
            Self::Share => format!("{:.1}%", value * 100.0),
        }
    }
}

fn scaled(mut value: f64, prefixes: &[&str], unit: &str) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < prefixes.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    match step {
        0 => format!("{value:.0} {}{unit}", prefixes[0]),
        _ => format!("{} {}{unit}", three_digits(value), prefixes[step]),
    }
}

fn three_digits(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].map(|bound| usize::from(value < bound));
    format!("{value:.0$}", decimals.iter().sum())
}

/// One cell of a table: its text, and the number that it sorts by.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figure(pub String, pub f64);

impl Figure {
    pub fn is_blank(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.is_blank() { "-" } else { &self.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_carry_into_the_next_unit() {
        for (unit, value, text) in [
            (Unit::Seconds, 12e-9, "12 ns"),
            (Unit::Seconds, 999.6e-6, "1.00 ms"),
            (Unit::Seconds, 9.996e-3, "10.0 ms"),
            (Unit::Seconds, 7200.0, "7200 s"),
            (Unit::Bytes, 536_870_912.0, "537 MB"),
            (Unit::FlopsPerSecond, 66.9e12, "66.9 TFLOP/s"),
            (Unit::Ratio, 1.0 / 6.0, "0.167"),
            (Unit::Share, 0.0001, "<0.1%"),
            (Unit::Count, 2.5, "2.5"),
            (Unit::Count, 0.0, "-"),
            (Unit::Share, f64::NAN, "-"),
        ] {
            assert_eq!(unit.of(value).to_string(), text);
        }
    }
}
