//! Compares what the ranks have called. Nothing here blocks, sends or knows where a rank is.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;

use super::call::{Pair, Signature};
use super::report::Ranks;
use crate::Result;
use crate::error::error;

/// How many different calls a tally tells apart. The ranks with yet others are only counted.
pub(super) const CAMPS: usize = 4;

/// Ranks that have made the same call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Camp {
    pub signature: Signature,
    pub ranks: Ranks,
}

/// What some ranks have called as one collective round. Its size does not grow with their number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub camps: SmallVec<[Camp; 1]>,
    pub ranks: usize,
}

impl Tally {
    pub fn of(rank: usize, signature: Signature) -> Self {
        Self {
            camps: [Camp {
                signature,
                ranks: Ranks::from_iter([rank]),
            }]
            .into(),
            ranks: 1,
        }
    }

    fn merge(&mut self, other: Self) {
        self.ranks = self.ranks.saturating_add(other.ranks);
        for new in other.camps {
            if let Some(camp) = self
                .camps
                .iter_mut()
                .find(|camp| camp.signature.matches(&new.signature))
            {
                // The lowest rank's source line stands for the camp, whoever came first.
                if new.ranks.lowest < camp.ranks.lowest {
                    camp.signature = new.signature;
                }
                camp.ranks.merge(&new.ranks);
            } else if self.camps.len() < CAMPS {
                self.camps.push(new);
            }
        }
    }

    /// Whether all ranks made the same call as the round `number`.
    pub fn verdict(mut self, number: u64) -> Result<()> {
        if self.camps.len() <= 1 {
            return Ok(());
        }
        self.camps.sort_by(|a, b| {
            (a.ranks.count, &a.ranks.lowest).cmp(&(b.ranks.count, &b.ranks.lowest))
        });
        let shape = |camp: &Camp, index: usize| camp.signature.shapes.get(index).copied();
        let differs = |index: &usize| {
            self.camps
                .iter()
                .any(|camp| shape(camp, *index) != shape(&self.camps[0], *index))
        };
        let index = (0..=self.camps[0].signature.shapes.len())
            .find(differs)
            .unwrap_or(0);

        let mut text = format!("the ranks disagree on collective call {number}");
        for Camp { signature, ranks } in &self.camps {
            text += &format!("\n  {ranks}: {}", signature.describe(index));
        }
        let listed = self
            .camps
            .iter()
            .fold(0, |sum: usize, camp| sum.saturating_add(camp.ranks.count));
        if listed < self.ranks {
            text += &format!(
                "\n  {} more ranks made these or other calls",
                self.ranks - listed
            );
        }
        Err(error!(
            Mismatch,
            "{text}\nhelp: every rank must make the same calls in the same order"
        ))
    }
}

/// One end of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Sender,
    Receiver,
}

/// The sends of one direction between two ranks.
#[derive(Default)]
struct Channel {
    /// Each end's calls that the other has not yet matched. One of the two is empty.
    waiting: [VecDeque<Signature>; 2],
    matched: u64,
}

#[derive(Default)]
pub(super) struct Agreement {
    tallies: BTreeMap<u64, Tally>,
    /// All collective rounds up to this number are agreed.
    pub agreed: u64,
    /// Whether some round was not agreed. It is set at once, while failing the communicator takes time.
    pub refused: bool,
    channels: BTreeMap<Pair, Channel>,
}

impl Agreement {
    /// Adds to the tally of the round `number`, and takes it out once it covers `needed` ranks.
    pub fn count(&mut self, number: u64, tally: Tally, needed: usize) -> Option<Tally> {
        let sum = self.tallies.entry(number).or_default();
        sum.merge(tally);
        (sum.ranks >= needed).then(|| self.tallies.remove(&number))?
    }

    /// Adds one end's next call, and returns its number in the channel.
    pub fn post(&mut self, pair: Pair, end: End, signature: Signature) -> Result<u64> {
        let channel = self.channels.entry(pair).or_default();
        channel.waiting[end as usize].push_back(signature);
        let number = channel.matched + channel.waiting[end as usize].len() as u64;
        let [sends, receives] = &mut channel.waiting;
        if let Some((send, receive)) = sends.front().zip(receives.front()) {
            let payload = |signature: &Signature| {
                signature
                    .shapes
                    .first()
                    .map(|shape| (shape.element, shape.count))
            };
            if payload(send) != payload(receive) || send.tag != receive.tag {
                return Err(error!(
                    Mismatch,
                    "send {number} from rank {from} to rank {to} does not match its receive\n  rank {from}: {}\n  rank {to}: {}\n\
                     help: between two ranks, sends and receives match in the order called",
                    send.describe(0),
                    receive.describe(0),
                    from = pair.from,
                    to = pair.to,
                ));
            }
            sends.pop_front();
            receives.pop_front();
            channel.matched += 1;
        }
        Ok(number)
    }

    pub fn is_matched(&self, pair: Pair, number: u64) -> bool {
        self.channels
            .get(&pair)
            .is_some_and(|channel| channel.matched >= number)
    }
}
