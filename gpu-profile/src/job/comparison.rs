//! Two runs side by side.

use std::collections::BTreeSet;
use std::fmt;

use gpu_core::{Error, ErrorKind, Result};

use super::merge::Merged;
use super::{Job, Metric, notes, title};
use crate::model::Timing;
use crate::report::figure::{Figure, Unit};
use crate::report::table::{Subject, Table};
use crate::report::{heading, text};
use crate::{DeviceSummary, Profile};

/// How one [`Metric`] of each range and kernel changed between two runs of the same work.
///
/// Each run counts with its greatest rank. A range or kernel that only one run has is no regression
/// by itself, but it counts in the ranges around it.
///
/// ```no_run
/// use gpu_profile::{Comparison, Job, Metric, Profile};
///
/// let baseline = Job::from(Profile::open("main.json")?);
/// let run = Job::from(Profile::open("branch.json")?);
/// let comparison = Comparison::new(&baseline, &run, Metric::DeviceTime)?.threshold(0.1);
/// assert_eq!(comparison.regressions(), 0, "{comparison}");
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Comparison<'a> {
    baseline: &'a Job,
    run: &'a Job,
    metric: Metric,
    threshold: f64,
    floor: f64,
}

/// A figure in the baseline and in the run, where they have the range or kernel.
type Pair = [Option<f64>; 2];

impl<'a> Comparison<'a> {
    /// Compares `run` with `baseline`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the verdict would mean nothing: a run lacks the metric because it was
    /// not recorded, or the times of only one are simulated.
    pub fn new(baseline: &'a Job, run: &'a Job, metric: Metric) -> Result<Self> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidArgument, message));
        for (job, which) in [(baseline, "baseline"), (run, "run")] {
            let is_recorded = |profile: &Profile| match metric {
                Metric::DeviceTime => !profile.root().total.device_time.is_zero(),
                Metric::Flops(source) | Metric::Bytes(source) => {
                    profile.root().total.work(source).is_some()
                }
                _ => true,
            };
            if !job.profiles.iter().any(is_recorded) {
                return invalid(format!(
                    "the {which} has no {metric}; record it, or compare another metric"
                ));
            }
        }
        let is_simulated = |job| devices(job).any(|device| device.timing == Timing::Simulated);
        if metric.unit() == Unit::Seconds && is_simulated(baseline) != is_simulated(run) {
            return invalid(format!(
                "only one of the runs is simulated, so their {metric} cannot be compared; \
                 compare a count, such as launches"
            ));
        }
        Ok(Self {
            baseline,
            run,
            metric,
            threshold: 0.05,
            floor: 0.01,
        })
    }

    /// Sets the growth that is still no regression. The default is 0.05, which is 5%.
    #[must_use]
    pub fn threshold(self, growth: f64) -> Self {
        Self {
            threshold: growth.max(0.0),
            ..self
        }
    }

    /// Sets how small a range or kernel is never a regression, as a share of the whole baseline.
    /// The default is 0.01, since the times of small ones are mostly noise.
    #[must_use]
    pub fn floor(self, share: f64) -> Self {
        Self {
            floor: share.max(0.0),
            ..self
        }
    }

    /// How many ranges and kernels grew by more than the threshold. The whole run is one range.
    pub fn regressions(&self) -> usize {
        let whole = self.whole();
        [Subject::Range, Subject::Kernel]
            .into_iter()
            .flat_map(|subject| self.pairs(subject).1)
            .filter(|&pair| self.is_regression(pair, whole))
            .count()
    }

    fn whole(&self) -> f64 {
        let roots = self.baseline.profiles.iter().map(Profile::root);
        (roots.map(|root| self.metric.of(root.host_time, &root.total))).fold(0.0, f64::max)
    }

    fn pairs(&self, subject: Subject) -> (Merged<'a>, Vec<Pair>) {
        let (baseline, run) = (&self.baseline.profiles, &self.run.profiles);
        let merged = Merged::new(subject, baseline.iter().chain(run));
        let pairs = (0..merged.len()).map(|node| {
            [0..baseline.len(), baseline.len()..usize::MAX]
                .map(|among| Some(merged.spread(node, self.metric, among)?.max))
        });
        let pairs = pairs.collect();
        (merged, pairs)
    }

    fn is_regression(&self, pair: Pair, whole: f64) -> bool {
        // Growth of exactly the threshold must pass, however the product rounds.
        let allowed = (1.0 + self.threshold) * (1.0 + 4.0 * f64::EPSILON);
        matches!(pair, [Some(old), Some(new)] if new > old * allowed && new >= self.floor * whole)
    }

    fn table(&self, subject: Subject) -> Option<Table> {
        let ((merged, pairs), whole) = (self.pairs(subject), self.whole());
        let size = |node: usize| pairs[node].into_iter().flatten().fold(0.0, f64::max);
        // A regression is never among the rows that are left out.
        let entries = merged.outline(|node| match self.is_regression(pairs[node], whole) {
            true => f64::INFINITY,
            false => size(node),
        });
        Table::new(("", self.metric.title()), subject, &entries, |node| {
            let pair @ [old, new] = pairs[node];
            let change = match pair {
                _ if size(node) == 0.0 => return None,
                [Some(old), Some(new)] if old > 0.0 => {
                    format!("{:+.1}%", (new / old - 1.0) * 100.0)
                }
                [_, None] => "gone".into(),
                _ => "new".into(),
            };
            let verdict = if self.is_regression(pair, whole) {
                "REGRESSION"
            } else {
                ""
            };
            Some(vec![
                ("Baseline", self.metric.unit().maybe(old)),
                ("This run", self.metric.unit().maybe(new)),
                ("Change", Figure(change, 0.0)),
                ("Verdict", Figure(verdict.into(), 0.0)),
            ])
        })
    }

    fn notes(&self) -> Vec<String> {
        let mut all = Vec::new();
        for (job, which) in [(self.baseline, "baseline"), (self.run, "this run")] {
            all.extend(
                notes(&job.profiles)
                    .iter()
                    .map(|note| format!("{which}: {note}")),
            );
        }
        let [old, new] = [self.baseline, self.run].map(|job| {
            let names: BTreeSet<_> = devices(job).map(heading::device_name).collect();
            Vec::from_iter(names).join(", ")
        });
        if old != new {
            all.push(format!(
                "the devices differ: the baseline had {old}; this run had {new}"
            ));
        }
        all
    }
}

fn devices(job: &Job) -> impl Iterator<Item = &DeviceSummary> {
    job.profiles.iter().flat_map(Profile::devices)
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Baseline: {}", title(&self.baseline.profiles))?;
        writeln!(f, "This run: {}", title(&self.run.profiles))?;
        for subject in [Subject::Range, Subject::Kernel] {
            self.table(subject)
                .iter()
                .try_for_each(|table| table.fmt(f))?;
        }
        text::write_notes(f, &self.notes())?;
        let (metric, threshold) = (self.metric, Unit::Share.maybe(Some(self.threshold)));
        match self.regressions() {
            0 => writeln!(f, "\npassed: {metric} grew by no more than {threshold}"),
            count => writeln!(
                f,
                "\nFAILED: {metric} grew by more than {threshold} in {count} of the rows"
            ),
        }
    }
}
