//! What must hold for any bytes that a stranger sends while the ranks meet. The fuzzer in `fuzz/`
//! searches for bytes that break it.

use crate::listener::read_greeting;
use crate::rendezvous::read_answer;
use crate::{Invitation, MESSAGE_BYTES, frame};

const TOKEN: &str = "secret";

/// Reads `bytes` as a connection's frames, each in every role that a frame can have. Gives how many
/// were greetings with the right token.
///
/// # Panics
///
/// If it finds a fault.
pub fn rendezvous(mut bytes: &[u8]) -> usize {
    let mut admitted = 0;
    while let Ok(frame) = frame::read(&mut bytes, MESSAGE_BYTES) {
        if let Some((_, true)) = read_greeting(&frame, TOKEN) {
            assert!(
                frame
                    .windows(TOKEN.len())
                    .any(|part| part == TOKEN.as_bytes())
            );
            admitted += 1;
        }
        if let Some(Ok(addresses)) = read_answer(&frame, 2) {
            assert_eq!(addresses.len(), 2);
        }
        if let Ok(invitation) = String::from_utf8_lossy(&frame).parse::<Invitation>() {
            assert_eq!(invitation.to_string().parse().ok(), Some(invitation));
        }
    }
    admitted
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::listener::{Hello, greeting};
    use crate::rendezvous::Answer;

    const HELLO: Hello = Hello { rank: 1, size: 2 };

    #[test]
    fn only_the_whole_token_lets_a_caller_in() {
        let admitted = [TOKEN, "secre", "secret!", "Secret", ""]
            .map(|token| rendezvous(&greeting(token, HELLO)));
        assert_eq!(admitted, [1, 0, 0, 0, 0]);
    }

    fn frames() -> Vec<Vec<u8>> {
        let answer: Answer = Ok(["127.0.0.1:1", "[::1]:2"]
            .map(|address| address.parse().unwrap())
            .into());
        vec![greeting(TOKEN, HELLO), frame::encode(&answer, &[])]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_frame_is_refused_or_makes_sense(
            mut frame in prop::sample::select(frames()),
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        ) {
            for (at, byte) in damage {
                *at.get_mut(&mut frame[4..]) = byte;
            }
            prop_assert!(rendezvous(&frame) <= 1);
        }
    }
}
