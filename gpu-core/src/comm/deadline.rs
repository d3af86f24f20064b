//! Rounds that take too long, and the report that says who they wait for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::communicator::{Communicator, State};
use super::round::Round;
use crate::agree::report::{self, Progress, Ranks};
use crate::error::error;

/// How often in one timeout a local communicator looks at its rounds.
const LOOKS: u32 = 10;

impl Communicator {
    /// The ranks that `round` of `member` is known to be waiting for a call of.
    pub fn absent(&self, state: &State, member: usize, round: &Round) -> Vec<usize> {
        let rank = self.first_rank + member;
        let behind = (self.first_rank..)
            .zip(state.round_queues())
            .filter(|(_, other)| round.number.is_some_and(|number| other.called < number));
        let unmatched = round
            .posts
            .iter()
            .filter(|&&(pair, number)| round.checked && !state.agreement.is_matched(pair, number));
        let mut absent: Vec<_> = behind
            .map(|(rank, _)| rank)
            .chain(unmatched.map(|(pair, _)| pair.other(rank)))
            .collect();
        absent.sort_unstable();
        absent.dedup();
        absent
    }

    /// How far each rank in this process has got.
    pub fn progress(&self, state: &State) -> BTreeMap<usize, Progress> {
        (self.first_rank..)
            .zip(state.round_queues().map(|rounds| rounds.progress()))
            .collect()
    }

    /// The unfinished round that has waited longest, with its member and the start of its wait.
    ///
    /// Time behind the member's earlier rounds does not count, since the host may be any distance
    /// ahead of a job that is going well.
    fn oldest<'a>(&self, state: &'a State) -> Option<(usize, &'a Round, Duration)> {
        let firsts = state.round_queues().enumerate().filter_map(|(at, rounds)| {
            let round = rounds.unfinished().next()?;
            Some((at, round, round.called_at.max(rounds.progressed_at)))
        });
        firsts.min_by_key(|&(.., since)| since)
    }

    pub fn next_deadline(&self, state: &State) -> Option<Duration> {
        self.oldest(state)
            .map(|(.., since)| since.saturating_add(self.options.timeout))
    }

    /// Makes sure that something will notice if a round takes too long or needs a rank that is gone.
    pub fn watch_deadlines(self: &Arc<Self>) {
        let mut state = self.lock();
        let anyone_gone = !state.gone.is_empty();
        if std::mem::replace(&mut state.timer_set, true) {
            drop(state);
        } else if self.session.is_some() {
            Self::wake_sleepers(state);
        } else {
            let deadline = self.next_deadline(&state);
            state.timer_set = deadline.is_some();
            drop(state);
            // A round's time starts when the one before it is seen to have ended, so look often.
            let soon = self
                .clock
                .now()
                .saturating_add(self.options.timeout / LOOKS);
            let this = Arc::downgrade(self);
            let job = move || this.upgrade().into_iter().for_each(|this| this.on_timer());
            if let Some(Err(error)) =
                deadline.map(|deadline| self.clock.at(deadline.min(soon), Box::new(job)))
            {
                self.fail(error, &[]);
            }
        }
        if anyone_gone {
            self.check_departures();
        }
    }

    fn on_timer(self: &Arc<Self>) {
        self.check_devices();
        let now = self.clock.now();
        let mut state = self.lock();
        state.timer_set = false;
        let overdue = self
            .next_deadline(&state)
            .is_some_and(|deadline| deadline <= now)
            .then(|| self.progress(&state));
        drop(state);
        match overdue {
            Some(progress) => self.time_out(&progress),
            None => self.watch_deadlines(),
        }
    }

    /// Fails an overdue round, naming the ranks that it waits for. `progress` lacks the silent ones.
    pub fn time_out(self: &Arc<Self>, progress: &BTreeMap<usize, Progress>) {
        let now = self.clock.now();
        let state = self.lock();
        // A call that some rank never made says more than an earlier one that is merely slow.
        let unmade = (state.round_queues().enumerate())
            .filter_map(|(at, rounds)| Some((at, rounds.next()?)))
            .find(|(at, round)| {
                round.called_at.saturating_add(self.options.timeout) <= now
                    && !self.absent(&state, *at, round).is_empty()
            });
        let Some((member, round)) =
            unmade.or_else(|| self.oldest(&state).map(|(at, round, _)| (at, round)))
        else {
            return;
        };
        let (rank, timeout) = (self.first_rank + member, self.options.timeout);
        let absent = self.absent(&state, member, round);
        let is_peer = |theirs| (round.posts.iter()).any(|(pair, _)| pair.other(rank) == theirs);
        let those = |test: &dyn Fn(usize, &Progress) -> bool| -> Vec<usize> {
            let found = progress
                .iter()
                .filter(|&(&rank, theirs)| test(rank, theirs));
            found.map(|(&rank, _)| rank).collect()
        };
        let silent = (0..self.size)
            .filter(|rank| !progress.contains_key(rank))
            .collect();
        let behind = those(&|other, theirs| {
            round.number > Some(theirs.called) || absent.binary_search(&other).is_ok()
        });
        let held = those(&|other, theirs| {
            let takes_part = |held| {
                round.number >= Some(held) || is_peer(other) || (other == rank && round.is_held())
            };
            theirs.held_at.is_some_and(takes_part) && !behind.contains(&other)
        });
        let peers = those(&|other, _| is_peer(other));

        let mut text = format!(
            "rank {rank} has waited {timeout:.1?} for {}",
            round.describe()
        );
        drop(state);
        let mut blamed = Vec::new();
        for (ranks, how) in [
            (silent, "no answer"),
            (behind, "has not made the call"),
            (held, "has made the call, but its stream is held before it"),
        ] {
            if !Vec::is_empty(&ranks) {
                text += &format!("\n  {}: {how}", Ranks::from_iter(ranks.iter().copied()));
                blamed.extend(ranks);
            }
        }
        if blamed.is_empty() && !peers.is_empty() {
            text += &format!(
                "\n  {}: has not done its part of a send or receive; two ranks must group the calls between them alike",
                Ranks::from_iter(peers)
            );
        } else if blamed.is_empty() {
            text += "\n  every rank has started it, so a device or the network is stuck or slow";
        }
        text += &report::last_calls(progress.iter().map(|(&rank, progress)| (rank, progress)));
        self.fail(
            error!(
                Timeout,
                "{text}\nhelp: if the wait is expected, raise GPULANE_TIMEOUT"
            ),
            &blamed,
        );
    }
}
