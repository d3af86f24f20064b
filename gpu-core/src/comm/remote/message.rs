//! What the ranks of a communicator tell each other, and its form on the wire.

use super::frame::{Reader, Writer};
use crate::agree::report::{NAMED_RANKS, Progress, Ranks};
use crate::agree::signature::{Element, GROUP_CALLS, Shape, Signature, TAG_BYTES};
use crate::agree::votes::{End, VOTE_GROUPS, VoteGroup, Votes};
use crate::backend::CollectiveKind as Kind;
use crate::comm::staged::Topic;
use crate::{ErrorKind, NumberType, Reduce};

/// The most bytes of data in one message.
pub(crate) const DATA_BYTES: usize = 1 << 20;

/// The most bytes in any frame. The largest are a full votes, and a piece of data.
pub(crate) const FRAME_BYTES: usize = DATA_BYTES + 1024;

/// The most ranks in a job.
pub(crate) const MAX_RANKS: usize = 1 << 16;

const PATH_BYTES: usize = 1024;
const REPORT_BYTES: usize = 64 << 10;

const REDUCTIONS: [Reduce; 5] = [
    Reduce::Sum,
    Reduce::Product,
    Reduce::Min,
    Reduce::Max,
    Reduce::Average,
];
const TOPICS: [Topic; 3] = [Topic::Joining, Topic::Collective, Topic::Send];
const ENDS: [End; 2] = [End::Sender, End::Receiver];
/// Any other failure of one rank is `PeerLost` to the rest.
const FAILURES: [ErrorKind; 3] = [ErrorKind::PeerLost, ErrorKind::Mismatch, ErrorKind::Timeout];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// To the parent: what the sender's whole subtree has called as this round.
    Votes(u64, Votes),
    /// To the children: all ranks agree on this round.
    Agreed(u64),
    /// To the peer of a send or a receive.
    Post(End, Signature),
    Data(Topic, Vec<u8>),
    /// The communicator has failed.
    Failed {
        kind: ErrorKind,
        text: String,
        blamed: Vec<usize>,
    },
    /// A rank is gone; in good order, if the rounds that it called are known.
    Gone {
        rank: usize,
        called: Option<u64>,
    },
    /// From a rank whose deadline has passed, which wants a `Progress` back.
    Inquiry,
    Progress(Progress),
}

fn code<T: PartialEq>(table: &[T], value: T) -> u8 {
    table.iter().position(|known| *known == value).unwrap_or(0) as u8
}

fn lookup<T: Copy>(table: &[T], reader: &mut Reader<'_>) -> Option<T> {
    table.get(usize::from(reader.u8()?)).copied()
}

impl Message {
    /// The frame that carries this message in `session`.
    pub(crate) fn encode(&self, session: u64) -> Vec<u8> {
        let mut out = Writer::new();
        out.u64(session);
        match self {
            Self::Votes(number, votes) => {
                out.u8(0)
                    .u64(*number)
                    .usize(votes.ranks)
                    .list(&votes.groups, |out, group| {
                        write_signature(out, &group.signature);
                        write_ranks(out.usize(group.ranks.count), &group.ranks.lowest);
                    })
            }
            Self::Agreed(number) => out.u8(1).u64(*number),
            Self::Post(end, signature) => {
                write_signature(out.u8(2).u8(code(&ENDS, *end)), signature)
            }
            Self::Data(topic, bytes) => out.u8(3).u8(code(&TOPICS, *topic)).bytes(bytes),
            Self::Failed { kind, text, blamed } => write_ranks(
                out.u8(4)
                    .u8(code(&FAILURES, *kind))
                    .text(text, REPORT_BYTES),
                blamed,
            ),
            Self::Gone { rank, called } => out.u8(5).usize(*rank).optional(*called),
            Self::Inquiry => out.u8(6),
            Self::Progress(progress) => out
                .u8(7)
                .u64(progress.called)
                .optional(progress.held_at)
                .text(&progress.last_calls, REPORT_BYTES),
        }
        .finish()
    }

    /// The session and the message in `frame`, unless it is malformed.
    pub(crate) fn decode(frame: &[u8]) -> Option<(u64, Self)> {
        let input = &mut Reader(frame);
        let session = input.u64()?;
        let message = match input.u8()? {
            0 => {
                let (number, ranks) = (input.u64()?, input.usize()?);
                let groups = input.list(VOTE_GROUPS, |input| {
                    let (signature, count) = (read_signature(input)?, input.usize()?);
                    Some(VoteGroup {
                        signature,
                        ranks: Ranks {
                            count,
                            lowest: input.list(NAMED_RANKS, Reader::usize)?,
                        },
                    })
                })?;
                Self::Votes(number, Votes { groups, ranks })
            }
            1 => Self::Agreed(input.u64()?),
            2 => Self::Post(lookup(&ENDS, input)?, read_signature(input)?),
            3 => Self::Data(lookup(&TOPICS, input)?, input.bytes(DATA_BYTES)?.to_vec()),
            4 => Self::Failed {
                kind: lookup(&FAILURES, input)?,
                text: input.text(REPORT_BYTES)?.to_owned(),
                blamed: input.list(MAX_RANKS, Reader::usize)?,
            },
            5 => Self::Gone {
                rank: input.usize()?,
                called: input.optional()?,
            },
            6 => Self::Inquiry,
            7 => Self::Progress(Progress {
                called: input.u64()?,
                held_at: input.optional()?,
                last_calls: input.text(REPORT_BYTES)?.to_owned(),
            }),
            _ => return None,
        };
        input.end((session, message))
    }
}

fn write_ranks<'a>(out: &'a mut Writer, ranks: &[usize]) -> &'a mut Writer {
    out.list(ranks, |out, &rank| {
        out.usize(rank);
    })
}

fn write_signature<'a>(out: &'a mut Writer, signature: &Signature) -> &'a mut Writer {
    out.list(&signature.shapes, |out, shape| {
        let (kind, reduce, rank) = match shape.kind {
            Kind::AllReduce { reduce } => (0, reduce, 0),
            Kind::Reduce { reduce, root } => (1, reduce, root),
            Kind::Broadcast { root } => (2, Reduce::Sum, root),
            Kind::AllGather => (3, Reduce::Sum, 0),
            Kind::ReduceScatter { reduce } => (4, reduce, 0),
            Kind::Gather { root } => (5, Reduce::Sum, root),
            Kind::Scatter { root } => (6, Reduce::Sum, root),
            Kind::AllToAll => (7, Reduce::Sum, 0),
            Kind::Send { peer } => (8, Reduce::Sum, peer),
            Kind::Receive { peer } => (9, Reduce::Sum, peer),
        };
        let number = shape
            .element
            .and_then(|element| element.number)
            .map_or(u8::MAX, |number| code(NumberType::ALL, number));
        out.u8(kind)
            .u8(code(&REDUCTIONS, reduce))
            .usize(rank)
            .u8(number);
        out.usize(shape.element.map_or(0, |element| element.size))
            .usize(shape.count);
    });
    out.list(signature.tag.as_slice(), |out, tag| {
        out.text(tag, TAG_BYTES);
    });
    out.text(&signature.file, PATH_BYTES)
        .u64(signature.line.into())
}

fn read_signature(input: &mut Reader<'_>) -> Option<Signature> {
    let shapes = input.list(GROUP_CALLS, |input| {
        let (kind, reduce, rank) = (input.u8()?, lookup(&REDUCTIONS, input)?, input.usize()?);
        let kind = match kind {
            0 => Kind::AllReduce { reduce },
            1 => Kind::Reduce { reduce, root: rank },
            2 => Kind::Broadcast { root: rank },
            3 => Kind::AllGather,
            4 => Kind::ReduceScatter { reduce },
            5 => Kind::Gather { root: rank },
            6 => Kind::Scatter { root: rank },
            7 => Kind::AllToAll,
            8 => Kind::Send { peer: rank },
            9 => Kind::Receive { peer: rank },
            _ => return None,
        };
        let (number, size) = (
            NumberType::ALL.get(usize::from(input.u8()?)).copied(),
            input.usize()?,
        );
        Some(Shape {
            kind,
            element: (size > 0).then_some(Element { number, size }),
            count: input.usize()?,
        })
    })?;
    let mut tag: Vec<_> = input.list(1, |input| input.text(TAG_BYTES).map(Into::into))?;
    Some(Signature {
        shapes,
        tag: tag.pop(),
        file: input.text(PATH_BYTES)?.to_owned().into(),
        line: input.u64()?.try_into().ok()?,
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    fn signature(calls: usize) -> Signature {
        let kinds = [
            Kind::AllReduce {
                reduce: Reduce::Average,
            },
            Kind::Reduce {
                reduce: Reduce::Min,
                root: 3,
            },
            Kind::Broadcast { root: 1 },
            Kind::AllGather,
            Kind::ReduceScatter {
                reduce: Reduce::Product,
            },
            Kind::Gather { root: 2 },
            Kind::Scatter { root: 4 },
            Kind::AllToAll,
            Kind::Send { peer: 5 },
            Kind::Receive { peer: 6 },
        ];
        let shape = |at: usize| Shape {
            kind: kinds[at % kinds.len()],
            element: (at % 7 != 6).then_some(Element {
                number: NumberType::ALL.get(at % 15).copied(),
                size: 8,
            }),
            count: at << 20,
        };
        Signature {
            shapes: (0..calls).map(shape).collect(),
            tag: Some("größe".into()),
            file: "src/a.rs".into(),
            line: 7,
        }
    }

    fn votes(calls: usize) -> Message {
        let group = |at: usize| VoteGroup {
            signature: signature(calls),
            ranks: (at..at + 20).collect(),
        };
        Message::Votes(
            9,
            Votes {
                groups: (0..VOTE_GROUPS).map(group).collect(),
                ranks: 80,
            },
        )
    }

    pub(crate) fn samples() -> Vec<Message> {
        vec![
            votes(14),
            Message::Agreed(u64::MAX),
            Message::Post(
                End::Receiver,
                Signature {
                    tag: None,
                    ..signature(1)
                },
            ),
            Message::Data(Topic::Send, vec![1, 2, 3]),
            Message::Failed {
                kind: ErrorKind::Timeout,
                text: "rank 2\nis late".into(),
                blamed: vec![2, 5],
            },
            Message::Gone {
                rank: 3,
                called: Some(0),
            },
            Message::Gone {
                rank: 3,
                called: None,
            },
            Message::Inquiry,
            Message::Progress(Progress {
                called: 4,
                held_at: Some(2),
                last_calls: "barrier".into(),
            }),
        ]
    }

    #[test]
    fn every_message_survives_the_wire_and_fits_a_frame() {
        let blame_all = Message::Failed {
            kind: ErrorKind::Mismatch,
            text: "x".repeat(REPORT_BYTES),
            blamed: (0..MAX_RANKS).collect(),
        };
        for message in samples().into_iter().chain([
            votes(GROUP_CALLS),
            blame_all,
            Message::Data(Topic::Joining, vec![9; DATA_BYTES]),
        ]) {
            let frame =
                super::super::frame::read(&mut &message.encode(42)[..], FRAME_BYTES).unwrap();
            assert!(Message::decode(&frame) == Some((42, message)));
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_or_runs_on_is_refused() {
        for message in samples() {
            let frame = &message.encode(1)[4..];
            assert!((0..frame.len()).all(|len| Message::decode(&frame[..len]).is_none()));
            assert_eq!(Message::decode(&[frame, &[0]].concat()), None);
        }
    }
}
