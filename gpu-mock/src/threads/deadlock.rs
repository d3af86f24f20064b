//! The report for members that all wait for each other.
//!
//! Only a blocked thread can say what it waits for, so it takes two passes: each gets a turn to
//! testify and blocks again, and then all get the same error. Were one told first, it would drop
//! its rank, and the others would see a lost peer in place of the cause.

use std::fmt::Write;

use gpu_core::Error;

use super::turns::{Status, Testimony, Turns};
use crate::report::indented;

/// How many threads a report lists in full.
const LISTED: usize = 16;

/// Takes the next step towards a report, and says whether that made a member ready.
pub(super) fn report(turns: &mut Turns) -> bool {
    let blocked = turns
        .members
        .iter()
        .filter(|(_, member)| matches!(member.status, Status::Blocked { .. }));
    let blocked: Vec<_> = blocked.map(|(&id, _)| id).collect();
    let testimonies = blocked.iter().map(|&id| match &turns[id].testimony {
        Testimony::Given(epoch, text) if *epoch == turns.epoch => Some((&turns[id].name, text)),
        _ => None,
    });
    let verdict = testimonies
        .collect::<Option<Vec<_>>>()
        .map(|testimonies| verdict(&testimonies));
    for &id in &blocked {
        turns[id].testimony = verdict.clone().map_or(Testimony::Asked, Testimony::Verdict);
        turns.set_status(id, Status::Ready);
        turns.deadlock.clone_from(&verdict);
    }
    !blocked.is_empty()
}

fn verdict(testimonies: &[(&String, &String)]) -> Error {
    let mut text = "deadlock: every thread waits, and nothing can wake one".to_owned();
    // Among a thousand ranks, the one that waits somewhere else is the one to see.
    let place = |testimony: &'_ str| testimony.split(" for ").next().map(str::to_owned);
    let (mut places, mut omitted) = (Vec::new(), 0);
    for (at, (name, testimony)) in testimonies.iter().enumerate() {
        let is_new = !places.contains(&place(testimony));
        if testimonies.len() <= LISTED || at < LISTED / 4 || (is_new && places.len() < LISTED) {
            places.push(place(testimony));
            let _ = write!(text, "\n  {name} {}", indented(testimony));
        } else {
            omitted += 1;
        }
    }
    if omitted > 0 {
        let _ = write!(text, "\n  and {omitted} more threads");
    }
    error!(
        Deadlock,
        "{text}\nhelp: let every rank make the same calls in the same order, and release what holds a stream before waiting for it"
    )
}
