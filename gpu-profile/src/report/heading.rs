//! The sentences around a profile's tables. All of them are safe to show.

use super::figure::Unit;
use crate::model::Timing;
use crate::plain;
use crate::{DeviceSummary, Profile};

/// Such as `train, rank 0 of 2, on node7`.
pub fn title(profile: &Profile) -> String {
    let process = &profile.run.process;
    let mut title = program(profile);
    if let (Some(rank), Some(ranks @ 2..)) = (process.rank, process.ranks) {
        title += &format!(", rank {rank} of {ranks},");
    }
    if !process.host.is_empty() {
        title += &format!(" on {}", plain::line(&process.host, 64));
    }
    title.trim_end_matches(',').into()
}

pub fn program(profile: &Profile) -> String {
    match profile.run.process.program.as_str() {
        "" => "a program".into(),
        program => plain::line(program, 64),
    }
}

/// Such as `cuda:0 NVIDIA H100`.
pub fn device_name(device: &DeviceSummary) -> String {
    format!(
        "{} {}",
        plain::line(&device.id, 32),
        plain::line(&device.name, 64)
    )
}

/// A device's name, its peaks and where its times come from.
pub fn device(device: &DeviceSummary) -> String {
    let mut parts = vec![device_name(device)];
    if let Some(peak) = device.peaks.f32_flops_per_second {
        parts.push(format!("{} in f32", Unit::FlopsPerSecond.of(peak)));
    }
    if let Some(peak) = device.peaks.bytes_per_second {
        parts.push(Unit::BytesPerSecond.of(peak).to_string());
    }
    parts.extend(match device.timing {
        Timing::Activity => Some("times from the driver's activity records".into()),
        Timing::Events => Some("times from events".into()),
        Timing::Timestamps => Some("times from timestamp queries".into()),
        Timing::Simulated => Some("device times are simulated".into()),
        Timing::None => Some("no device times".into()),
        Timing::Unknown => None,
    });
    parts.join(", ")
}

/// The profile's own notes, and what it had to leave out.
pub fn notes(profile: &Profile) -> Vec<String> {
    let dropped = &profile.run.dropped;
    let losses = [
        (
            dropped.names,
            "calls and launches that got no row of their own",
        ),
        (
            dropped.timeline,
            "records missing from the timeline, which `timeline.limit=N` lengthens",
        ),
        (
            dropped.device_records,
            "operations whose device time was lost",
        ),
    ];
    let losses = (losses.into_iter().filter(|&(count, _)| count > 0))
        .map(|(count, what)| format!("{what}: {count}"));
    let own = profile.notes().iter().map(|note| plain::line(note, 1000));
    own.chain(losses).collect()
}
