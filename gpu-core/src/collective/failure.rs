//! Ranks that leave, deadlines that pass, and the end of a communicator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::communicator::{Communicator, Departure, Round, State};
use super::report::{self, Progress, Ranks};
use crate::error::error;
use crate::{Error, ErrorKind};

/// How long a round may still take once a rank that it needs has vanished. That rank may have done
/// its part and ended with no teardown, and what it sent may be on its way.
const GRACE: Duration = Duration::from_millis(1500);

/// How often in one timeout a local communicator looks at its rounds.
const LOOKS: u32 = 10;

impl Communicator {
    /// Fails the communicator, every round that has not ended, and all that is ordered after them.
    /// Only the first error counts.
    pub fn fail(self: &Arc<Self>, error: Error, blamed: &[usize]) {
        self.prune();
        let mut state = self.lock();
        let first = state.failure.is_none();
        if first {
            state.blamed.extend(blamed);
            if let Some(session) = &self.session {
                session.announce_failure(&error, blamed);
            }
        }
        // Local rounds that are running have all their ranks, so a later mismatch leaves them be.
        let stop_running = self.session.is_some() || error.kind() != ErrorKind::Mismatch;
        let error = state.failure.get_or_insert(error).clone();
        let mut rounds = Vec::new();
        for member in &mut state.members {
            if stop_running {
                rounds.extend(member.running.drain(..).map(|(round, _)| round));
            }
            rounds.extend(member.rounds.drain(..));
        }
        let raw = state.raw.clone();
        Self::wake_sleepers(state);

        // This comes before any abort, after which the rounds' events complete over garbage.
        if let Some(engine) = self.engine.upgrade() {
            let mut engine = engine.lock();
            for round in &rounds {
                if !engine.is_complete(round.point) {
                    engine.fail(round.point, &error);
                }
            }
        }
        drop(rounds);
        // With other processes, the watchdog aborts once they too have heard of the failure.
        if stop_running && self.session.is_none() {
            raw.iter().for_each(|raw| raw.abort());
        }
    }

    /// Fails the communicator because `member` cannot do its part.
    pub fn blame(self: &Arc<Self>, member: usize, cause: Error) {
        let rank = self.first_rank + member;
        if let Err(earlier) = self.check() {
            return self.fail(earlier, &[]);
        }
        self.fail(
            Error::caused_by(
                ErrorKind::PeerLost,
                format_args!("rank {rank} has failed"),
                cause,
            ),
            &[rank],
        );
    }

    /// The ranks that `round` of `member` is known to be waiting for a call of.
    pub fn absent(&self, state: &State, member: usize, round: &Round) -> Vec<usize> {
        let rank = self.first_rank + member;
        let behind = (self.first_rank..)
            .zip(&state.members)
            .filter(|(_, other)| round.number.is_some_and(|number| other.called < number));
        let unmatched = round
            .posts
            .iter()
            .filter(|&&(pair, number)| round.checked && !state.agreement.is_matched(pair, number));
        let mut absent: Vec<_> = behind
            .map(|(rank, _)| rank)
            .chain(unmatched.map(|(pair, _)| pair.from + pair.to - rank))
            .collect();
        absent.sort_unstable();
        absent.dedup();
        absent
    }

    /// Whether `round` of `member` cannot end now that `rank` is gone.
    fn is_doomed(
        &self,
        state: &State,
        member: usize,
        round: &Round,
        (rank, departure): (usize, Departure),
        now: Duration,
    ) -> bool {
        let settled = self.session.is_none() || now >= departure.at + GRACE;
        let mut posts = round
            .posts
            .iter()
            .filter(|(pair, _)| pair.from == rank || pair.to == rank);
        rank != self.first_rank + member
            && match departure.called {
                Some(called) => {
                    round.number.is_some_and(|number| number > called)
                        || (settled
                            && round.checked
                            && posts
                                .any(|&(pair, number)| !state.agreement.is_matched(pair, number)))
                }
                None => settled && (round.number.is_some() || posts.next().is_some()),
            }
    }

    /// Fails the communicator if some round needs a rank that is gone.
    pub fn mind_departures(self: &Arc<Self>) {
        let now = self.clock.now();
        let state = self.lock();
        let doomed = state.gone.iter().find_map(|(&rank, &departure)| {
            let mut rounds = state
                .members
                .iter()
                .enumerate()
                .flat_map(|(at, member)| member.unfinished().map(move |round| (at, round)));
            rounds
                .find(|&(at, round)| self.is_doomed(&state, at, round, (rank, departure), now))
                .map(|found| (rank, departure, found))
        });
        let Some((rank, departure, (member, round))) = doomed else {
            return;
        };
        let how = match departure.called {
            Some(called) => format!("has left the communicator after {called} collective calls"),
            None => "has died or lost its connection".into(),
        };
        let (waiting, round) = (self.first_rank + member, round.describe());
        let last_calls = report::last_calls(
            self.progress(&state)
                .iter()
                .map(|(&rank, progress)| (rank, progress)),
        );
        drop(state);
        self.fail(
            error!(
                PeerLost,
                "rank {rank} {how}, and rank {waiting} needs it for {round}{last_calls}"
            ),
            &[rank],
        );
    }

    /// How far each rank in this process has got.
    pub fn progress(&self, state: &State) -> BTreeMap<usize, Progress> {
        (self.first_rank..)
            .zip(state.members.iter().map(|member| member.progress()))
            .collect()
    }

    /// The unfinished round that has waited longest, with its member and the start of its wait.
    ///
    /// Time behind the member's earlier rounds does not count, since the host may be any distance
    /// ahead of a job that is going well.
    fn oldest<'a>(&self, state: &'a State) -> Option<(usize, &'a Round, Duration)> {
        let firsts = state.members.iter().enumerate().filter_map(|(at, member)| {
            let round = member.unfinished().next()?;
            Some((at, round, round.called_at.max(member.progressed_at)))
        });
        firsts.min_by_key(|&(.., since)| since)
    }

    pub fn next_deadline(&self, state: &State) -> Option<Duration> {
        self.oldest(state)
            .map(|(.., since)| since.saturating_add(self.options.timeout))
    }

    /// Makes sure that something will notice if a round takes too long or needs a rank that is gone.
    pub fn mind_deadlines(self: &Arc<Self>) {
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
            self.mind_departures();
        }
    }

    fn on_timer(self: &Arc<Self>) {
        self.prune();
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
            None => self.mind_deadlines(),
        }
    }

    /// Fails an overdue round, naming the ranks that it waits for. `progress` lacks the silent ones.
    pub fn time_out(self: &Arc<Self>, progress: &BTreeMap<usize, Progress>) {
        let now = self.clock.now();
        let state = self.lock();
        // A call that some rank never made says more than an earlier one that is merely slow.
        let members = state.members.iter().enumerate();
        let unmade = members
            .filter_map(|(at, member)| Some((at, member.rounds.front()?)))
            .find(|(at, round)| {
                round.called_at.saturating_add(self.options.timeout) <= now
                    && !self.absent(&state, *at, round).is_empty()
            });
        let Some((member, round)) =
            unmade.or_else(|| self.oldest(&state).map(|(at, round, _)| (at, round)))
        else {
            return;
        };
        let those = |test: &dyn Fn(&Progress, u64) -> bool| -> Vec<usize> {
            progress
                .iter()
                .filter(|(_, theirs)| round.number.is_some_and(|number| test(theirs, number)))
                .map(|(&rank, _)| rank)
                .collect()
        };
        let silent = (0..self.size)
            .filter(|rank| !progress.contains_key(rank))
            .collect();
        let mut behind = those(&|theirs, number| theirs.called < number);
        behind.extend(
            self.absent(&state, member, round)
                .into_iter()
                .filter(|rank| progress.contains_key(rank)),
        );
        behind.sort_unstable();
        behind.dedup();
        let held = those(&|theirs, number| theirs.held_at.is_some_and(|held| held <= number));

        let (rank, timeout) = (self.first_rank + member, self.options.timeout);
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
        if blamed.is_empty() {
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

    /// Gives up one of a member's seats. With the last one the rank leaves; its rounds still run.
    pub fn vacate(self: &Arc<Self>, member: usize) {
        let at = self.clock.now();
        let mut state = self.lock();
        state.members[member].seats -= 1;
        if state.members[member].seats > 0 {
            return;
        }
        if self.session.is_some() {
            Self::wake_sleepers(state);
            return self.leave_if_done();
        }
        // The rank's own thread may not have asked for it yet, or may ask anew for each call.
        if state.kept && !std::thread::panicking() {
            return;
        }
        let called = Some(state.members[member].called);
        state.gone.insert(member, Departure { at, called });
        let waiting = state
            .members
            .iter()
            .flat_map(|other| &other.rounds)
            .any(|round| !round.is_agreed(&state.agreement));
        drop(state);
        if waiting {
            self.mind_departures();
        }
        self.outlive_running();
    }
}
