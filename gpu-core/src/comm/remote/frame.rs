//! Length-prefixed frames, and the fields inside them. All integers are little-endian.

use std::io::{self, Read};

/// Builds one frame.
pub(crate) struct Writer(Vec<u8>);

impl Writer {
    pub fn new() -> Self {
        Self(vec![0; 4])
    }

    pub fn u8(&mut self, value: u8) -> &mut Self {
        self.0.push(value);
        self
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    pub fn usize(&mut self, value: usize) -> &mut Self {
        self.u64(value as u64)
    }

    /// Zero for none, and otherwise one more than the value.
    pub fn optional(&mut self, value: Option<u64>) -> &mut Self {
        self.u64(value.map_or(0, |value| value.saturating_add(1)))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.usize(bytes.len()).0.extend(bytes);
        self
    }

    /// At most `limit` bytes of `text`.
    pub fn text(&mut self, text: &str, limit: usize) -> &mut Self {
        let end = (0..=limit.min(text.len()))
            .rfind(|&end| text.is_char_boundary(end))
            .unwrap_or(0);
        self.bytes(&text.as_bytes()[..end])
    }

    pub fn list<T>(&mut self, items: &[T], mut write: impl FnMut(&mut Self, &T)) -> &mut Self {
        self.usize(items.len());
        items.iter().for_each(|item| write(self, item));
        self
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let len = u32::try_from(self.0.len() - 4).unwrap_or(u32::MAX);
        self.0[..4].copy_from_slice(&len.to_le_bytes());
        std::mem::take(&mut self.0)
    }
}

/// Takes a frame apart. Whatever is malformed or past a limit is `None`.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken;
        (taken, self.0) = self.0.split_at_checked(len)?;
        Some(taken)
    }

    pub fn u8(&mut self) -> Option<u8> {
        Some(self.take(1)?[0])
    }

    pub fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(self.take(8)?.try_into().ok()?))
    }

    pub fn usize(&mut self) -> Option<usize> {
        self.u64()?.try_into().ok()
    }

    pub fn optional(&mut self) -> Option<Option<u64>> {
        Some(self.u64()?.checked_sub(1))
    }

    pub fn bytes(&mut self, limit: usize) -> Option<&'a [u8]> {
        let len = self.usize().filter(|&len| len <= limit)?;
        self.take(len)
    }

    pub fn text(&mut self, limit: usize) -> Option<&'a str> {
        std::str::from_utf8(self.bytes(limit)?).ok()
    }

    pub fn list<T, C: FromIterator<T>>(
        &mut self,
        limit: usize,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        let len = self.usize().filter(|&len| len <= limit)?;
        (0..len).map(|_| read(self)).collect()
    }

    /// Gives `value` if nothing is left over.
    pub fn end<T>(&self, value: T) -> Option<T> {
        self.0.is_empty().then_some(value)
    }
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
