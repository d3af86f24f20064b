//! The settings for WGSL kernels.

use gpu_wgsl::interpreter::{Dice, Hazard, Options};

use super::Builder;
use crate::schedule::Schedule;

#[derive(Clone, Debug, Default)]
pub(crate) struct KernelSettings {
    options: Options,
    subgroup_size: Option<u32>,
    /// Whether to report a hazard in the kernels of one name. The last that applies wins.
    exceptions: Vec<(String, Hazard, bool)>,
}

/// WGSL kernels.
///
/// ```
/// use gpu_mock::{Hazard, Mock};
///
/// let simulator = Mock::builder().deny(Hazard::NonFinite).allow_in("hogwild", Hazard::Race);
/// ```
impl Builder {
    /// Stops reporting `hazard`, in the kernels that have no setting of their own.
    pub fn allow(mut self, hazard: Hazard) -> Self {
        self.kernels.options.reports.set(hazard, false);
        self
    }

    /// Reports `hazard`, in the kernels that have no setting of their own.
    pub fn deny(mut self, hazard: Hazard) -> Self {
        self.kernels.options.reports.set(hazard, true);
        self
    }

    /// Stops reporting `hazard` in the kernel `name`.
    pub fn allow_in(mut self, name: &str, hazard: Hazard) -> Self {
        self.kernels.exceptions.push((name.into(), hazard, false));
        self
    }

    /// Reports `hazard` in the kernel `name`.
    pub fn deny_in(mut self, name: &str, hazard: Hazard) -> Self {
        self.kernels.exceptions.push((name.into(), hazard, true));
        self
    }

    /// Short for `allow(Hazard::Race)`, which makes kernels faster.
    pub fn allow_kernel_races(self) -> Self {
        self.allow(Hazard::Race)
    }

    /// Sets the scalar instructions that one WGSL workgroup may run, over all its invocations, before
    /// it counts as an endless loop. The default is 2³⁰.
    pub fn step_budget(mut self, steps: u64) -> Self {
        self.kernels.options.step_budget = steps;
        self
    }

    /// Sets the invocations in a WGSL subgroup: a power of two from 4 to 128. By default it depends
    /// on the schedule, and is 32 for the seed 0.
    pub fn subgroup_size(mut self, size: u32) -> Self {
        if !(size.is_power_of_two() && (4..=128).contains(&size)) {
            self.objection = Some(error!(
                InvalidArgument,
                "a subgroup's size is a power of two from 4 to 128, not {size}"
            ));
        }
        self.kernels.subgroup_size = Some(size);
        self
    }

    /// Sizes go by turns and not by chance, so that a few schedules have them all.
    pub(crate) fn chosen_subgroup_size(&self) -> u32 {
        const SIZES: [u32; 7] = [32, 8, 64, 16, 32, 4, 128];
        let turn = self.chosen_schedule().seed() % SIZES.len() as u64;
        self.kernels.subgroup_size.unwrap_or(SIZES[turn as usize])
    }

    /// How to run one launch of the kernel `name`.
    pub(crate) fn interpreter(&self, name: &str, dice: &mut Dice) -> Options {
        let (schedule, mut options) = (self.chosen_schedule(), self.kernels.options.clone());
        options.seed = matches!(schedule, Schedule::Random(_)).then(|| dice.roll());
        options.fuses = schedule.seed() % 2 == 1;
        options.subgroup_size = self.chosen_subgroup_size();
        for (kernel, hazard, is_reported) in &self.kernels.exceptions {
            if kernel == name {
                options.reports.set(*hazard, *is_reported);
            }
        }
        options
    }
}
