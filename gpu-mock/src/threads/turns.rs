//! Who has the turn, and who gets it next.
//!
//! The ready member with the lowest ticket runs. A random schedule draws a member a new ticket now
//! and then. Where that is rare, one thread runs far ahead of another, as in probabilistic
//! concurrency testing; where it is frequent, they interleave finely.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::sync::{Arc, Condvar};

use gpu_core::Error;
use gpu_core::backend::Job;
use gpu_wgsl::interpreter::Dice;

use super::probe::Probe;
use crate::Schedule;
use crate::clock::Time;

/// Members are numbered as they are added.
pub(super) type Id = u64;

/// After this many checkpoints the member that has been ready longest gets a turn, so that a loop
/// which polls for its work ends.
const FAIR_SHARE: u64 = 256;

/// After this many with the clock standing still, it moves on to the next sleeper for the same reason.
const STANDSTILL: u64 = 16 * FAIR_SHARE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Ready,
    Running,
    /// Until its waker is woken.
    Blocked {
        deadline: Option<Time>,
    },
    Sleeping {
        until: Time,
    },
    /// Until another member ends.
    Joining,
    /// It blocked on something that is not gpulane's, and lost its turn. It may be running by now.
    Astray,
}

/// A blocked member's part in the report of a deadlock.
#[derive(Default)]
pub(super) enum Testimony {
    #[default]
    Unasked,
    Asked,
    /// What the member waits for, which holds for as long as the epoch is this one.
    Given(u64, String),
    /// The error that its wait ends with.
    Verdict(Error),
}

pub(super) struct Member {
    pub name: String,
    pub status: Status,
    /// Rung when it gets the turn.
    pub bell: Arc<Condvar>,
    /// Whether its thread waits for the turn, or has not begun.
    pub parked: bool,
    /// Whether its waker was woken since it last looked.
    pub woken: bool,
    pub joiners: Vec<Id>,
    pub testimony: Testimony,
    pub probe: Option<Probe>,
    ticket: u64,
    ready_since: u64,
}

pub(super) struct Turns {
    pub members: BTreeMap<Id, Member>,
    pub running: Option<Id>,
    ready: BTreeSet<(u64, Id)>,
    sleepers: BTreeSet<(Time, Id)>,
    deadlines: BTreeSet<(Time, Id)>,
    pub astray: BTreeSet<Id>,
    pub visitors: usize,
    /// The timeouts that members have set, by deadline and number.
    pub timers: BTreeMap<(Time, u64), Job>,
    /// Jobs that got no thread, to be dropped with no lock held.
    pub unstarted: Vec<Job>,
    /// The last one that was reported.
    pub deadlock: Option<Error>,
    /// Whether there has ever been a visitor, or a member astray.
    pub strayed: bool,
    pub watched: bool,
    /// Grows whenever a member shows that it is alive.
    pub calls: u64,
    /// Grows whenever a member gets to do something new.
    pub epoch: u64,
    checkpoints: u64,
    /// The time at the last checkpoint, and how many checkpoints have seen it.
    standstill: (Time, u64),
    numbers: u64,
    schedule: Schedule,
    dice: Dice,
    /// Under a random schedule, the chance in percent of a new ticket at a checkpoint.
    restlessness: usize,
}

impl Turns {
    pub fn new(schedule: Schedule) -> Self {
        let mut dice = schedule.dice(2);
        Self {
            members: BTreeMap::new(),
            running: None,
            ready: BTreeSet::new(),
            sleepers: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            astray: BTreeSet::new(),
            visitors: 0,
            timers: BTreeMap::new(),
            unstarted: Vec::new(),
            deadlock: None,
            strayed: false,
            watched: false,
            calls: 0,
            epoch: 0,
            checkpoints: 0,
            standstill: (0, 0),
            numbers: 0,
            schedule,
            restlessness: dice.pick(&[3, 15, 50, 100]),
            dice,
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// Whether a thread that the simulator does not control could still wake a member.
    pub fn is_open(&self) -> bool {
        self.visitors > 0 || !self.astray.is_empty()
    }

    pub fn add(&mut self, name: String) -> Id {
        let (id, ticket) = (self.next_number(), self.draw_ticket());
        let member = Member {
            name,
            status: Status::Joining,
            bell: Arc::default(),
            parked: true,
            woken: false,
            joiners: Vec::new(),
            testimony: Testimony::default(),
            probe: None,
            ticket,
            ready_since: 0,
        };
        self.members.insert(id, member);
        self.set_status(id, Status::Ready);
        id
    }

    pub fn remove(&mut self, id: Id) {
        self.set_status(id, Status::Joining);
        self.epoch += 1;
        for joiner in self
            .members
            .remove(&id)
            .into_iter()
            .flat_map(|member| member.joiners)
        {
            self.set_status(joiner, Status::Ready);
        }
    }

    fn draw_ticket(&mut self) -> u64 {
        match self.schedule {
            Schedule::Random(_) => self.dice.roll(),
            _ => self.next_number(),
        }
    }

    pub fn set_status(&mut self, id: Id, status: Status) {
        let (ticket, old) = (
            self[id].ticket,
            std::mem::replace(&mut self[id].status, status),
        );
        for (status, holds) in [(old, false), (status, true)] {
            match status {
                Status::Ready => file(&mut self.ready, (ticket, id), holds),
                Status::Running => self.running = holds.then_some(id),
                Status::Blocked {
                    deadline: Some(time),
                } => file(&mut self.deadlines, (time, id), holds),
                Status::Sleeping { until } => file(&mut self.sleepers, (until, id), holds),
                Status::Astray => file(&mut self.astray, id, holds),
                Status::Blocked { deadline: None } | Status::Joining => {}
            }
        }
        self[id].ready_since = self.checkpoints;
    }

    /// Gives the turn, which nobody has, to the first ready member if there is one.
    pub fn hand_on(&mut self) -> bool {
        let Some(&(_, id)) = self.ready.first() else {
            return false;
        };
        self.give(id);
        true
    }

    /// Gives the turn of the running member `id` to another that is ready, if there is one.
    pub fn give_way(&mut self, id: Id) -> bool {
        let Some(&(_, other)) = self.ready.first() else {
            return false;
        };
        self.set_status(id, Status::Ready);
        self.give(other);
        true
    }

    fn give(&mut self, id: Id) {
        self.set_status(id, Status::Running);
        if self[id].parked {
            self[id].bell.notify_one();
        }
    }

    /// Decides at a checkpoint of the running member `id` who goes on. Returns a time that the clock
    /// must move to, if it has stood still for too long.
    pub fn checkpoint(&mut self, id: Id, now: Time) -> Option<Time> {
        self.epoch += 1;
        if self.members.len() == 1 {
            return None;
        }
        self.checkpoints += 1;
        self.standstill = (
            now,
            if self.standstill.0 == now {
                self.standstill.1 + 1
            } else {
                0
            },
        );
        let redraw = match self.schedule {
            Schedule::Latest => false,
            Schedule::Earliest => true,
            Schedule::Random(_) => self.dice.percent(self.restlessness),
        };
        if redraw {
            self[id].ticket = self.draw_ticket();
            self.redraw_for_the_last();
        }
        self.wake_due(now);
        if self.checkpoints.is_multiple_of(FAIR_SHARE)
            && let Some(&(_, starved)) = self
                .ready
                .iter()
                .min_by_key(|(_, other)| self[*other].ready_since)
        {
            // Swapping tickets lets it keep the turn for a while.
            self.set_status(starved, Status::Joining);
            let (one, other) = (self[id].ticket, self[starved].ticket);
            (self[starved].ticket, self[id].ticket) = (one.min(other), one.max(other));
            self.set_status(id, Status::Ready);
            self.give(starved);
        } else if self
            .ready
            .first()
            .is_some_and(|&first| first < (self[id].ticket, id))
        {
            self.set_status(id, Status::Ready);
            self.hand_on();
        }
        self.next_alarm()
            .filter(|_| self.standstill.1 >= STANDSTILL)
    }

    /// Only a member that runs draws again, so one bad ticket would keep a member back for good.
    fn redraw_for_the_last(&mut self) {
        if let (Schedule::Random(_), Some((_, last))) = (self.schedule, self.ready.last().copied())
        {
            self.ready.pop_last();
            let ticket = self.draw_ticket();
            self[last].ticket = ticket;
            self.ready.insert((ticket, last));
        }
    }

    pub fn wake_due(&mut self, now: Time) {
        while let Some(&(time, id)) = self
            .sleepers
            .first()
            .into_iter()
            .chain(self.deadlines.first())
            .min()
            && time <= now
        {
            self.epoch += 1;
            self.set_status(id, Status::Ready);
        }
    }

    pub fn take_due_timer(&mut self, now: Time) -> Option<Job> {
        self.timers
            .first_entry()
            .filter(|timer| timer.key().0 < now)
            .map(|timer| timer.remove())
    }

    /// The next time at which something happens, if the clock may jump there. A timeout is never the
    /// reason for a jump, but one that lies on the way stops it.
    pub fn next_alarm(&self) -> Option<Time> {
        let deadline = self.deadlines.first().filter(|_| !self.is_open());
        let &(alarm, _) = self.sleepers.first().into_iter().chain(deadline).min()?;
        Some(
            self.timers
                .keys()
                .next()
                .map_or(alarm, |&(timeout, _)| alarm.min(timeout.saturating_add(1))),
        )
    }
}

fn file<T: Ord>(set: &mut BTreeSet<T>, entry: T, holds: bool) {
    if holds {
        set.insert(entry);
    } else {
        set.remove(&entry);
    }
}

impl Index<Id> for Turns {
    type Output = Member;

    fn index(&self, id: Id) -> &Member {
        &self.members[&id]
    }
}

impl IndexMut<Id> for Turns {
    fn index_mut(&mut self, id: Id) -> &mut Member {
        self.members
            .get_mut(&id)
            .expect("a member is removed only by its own thread, as its last act")
    }
}
