//! What must hold for any bytes that arrive on a socket. The fuzzer in `fuzz/` searches for bytes that
//! break it.

use super::frame;
use super::listener::{greeting, read_greeting};
use super::message::{FRAME_BYTES, Message};
use crate::agree::report;
use crate::agree::signature::Pair;
use crate::agree::votes::Agreement;
use crate::collective::rendezvous::{Invitation, read_answer};

const TOKEN: &str = "secret";

/// Reads `bytes` as a connection's frames, each in every role that a frame can have. Gives how many
/// were messages.
///
/// # Panics
///
/// If it finds a fault.
pub fn control_channel(mut bytes: &[u8]) -> usize {
    let (mut agreement, mut messages) = (Agreement::default(), 0);
    while let Ok(frame) = frame::read(&mut bytes, FRAME_BYTES) {
        check_joining(&frame);
        if let Some((session, message)) = Message::decode(&frame) {
            let again = message.encode(session);
            assert!(again.len() <= frame.len() + 4, "a message grew");
            assert!(Message::decode(&again[4..]) == Some((session, message.clone())));
            act_on(message, &mut agreement);
            messages += 1;
        }
    }
    messages
}

fn check_joining(frame: &[u8]) {
    if let Some((hello, admitted)) = read_greeting(frame, TOKEN) {
        assert_eq!(admitted, greeting(TOKEN, hello)[4..] == *frame);
    }
    if let Some(Ok(addresses)) = read_answer(frame, 2) {
        assert_eq!(addresses.len(), 2);
    }
    if let Ok(invitation) = String::from_utf8_lossy(frame).parse::<Invitation>() {
        assert_eq!(invitation.to_string().parse().ok(), Some(invitation));
    }
}

/// Takes a message as far as a rank does: into the comparison of calls, and into the words of a report.
fn act_on(message: Message, agreement: &mut Agreement) {
    match message {
        Message::Votes(number, votes) => {
            if let Some(votes) = agreement.count(number, votes, 4) {
                let groups = votes.groups.len();
                assert_eq!(votes.verdict(number).is_err(), groups > 1);
            }
        }
        Message::Post(end, signature) => {
            drop(agreement.post(Pair { from: 0, to: 1 }, end, signature))
        }
        Message::Progress(progress) => drop(report::last_calls([(1, &progress)])),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::listener::Hello;
    use super::super::message::tests::samples;
    use super::*;

    fn frames() -> Vec<Vec<u8>> {
        let messages = samples().into_iter().map(|message| message.encode(1));
        messages
            .chain([greeting(TOKEN, Hello { rank: 1, size: 2 })])
            .collect()
    }

    #[test]
    fn every_message_of_a_sound_connection_is_read() {
        assert_eq!(control_channel(&frames().concat()), samples().len());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 10_000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_frame_is_refused_or_is_a_message_that_can_be_reported(
            mut frame in prop::sample::select(frames()),
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
        ) {
            for (at, byte) in damage {
                *at.get_mut(&mut frame[4..]) = byte;
            }
            prop_assert!(control_channel(&frame) <= 1);
        }
    }
}
