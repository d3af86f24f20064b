//! Frames: a little-endian `u32` length, a value in `postcard`'s encoding, and then any raw bytes.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

/// The frame of `value`, followed by `tail`.
pub(crate) fn encode(value: &impl Serialize, tail: &[u8]) -> Vec<u8> {
    let mut frame = postcard::to_extend(value, vec![0; 4]).expect("a `Vec` takes any plain value");
    frame.extend(tail);
    let len = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame
}

/// The value that `frame` consists of, unless it is malformed or has a tail.
pub(crate) fn decode<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> Option<T> {
    let (value, tail) = postcard::take_from_bytes(frame).ok()?;
    tail.is_empty().then_some(value)
}

/// Reads the next frame, which may have at most `limit` bytes.
pub(crate) fn read(from: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > limit {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "what answered does not speak gpulane's protocol",
        ));
    }
    let mut frame = vec![0; len];
    from.read_exact(&mut frame)?;
    Ok(frame)
}
