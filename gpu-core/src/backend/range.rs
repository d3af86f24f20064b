//! How a tool listens to ranges.

/// A tool that sees profiling ranges, such as NVTX, once it has [subscribed](super::subscribe_to_ranges).
///
/// On each thread, `push` and `pop` are balanced and properly nested, whatever the user's guards
/// do. Ranges that a sink opens inside one of these calls are ignored.
pub trait Range: Send + Sync + 'static {
    /// Opens a range inside the calling thread's innermost one.
    fn push(&self, range: &RangeInfo<'_>);

    /// Closes the calling thread's innermost range.
    fn pop(&self);

    /// Opens a range that belongs to no thread, and returns a token for it.
    fn start(&self, range: &RangeInfo<'_>) -> u64;

    /// Closes the range that `start` gave `token` for, from any thread.
    fn end(&self, token: u64);
}

/// A range that is being opened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RangeInfo<'a> {
    /// Any text.
    pub name: &'a str,
    /// The same text, if it is a constant of the program. Only such names are safe to cache for ever.
    pub constant: Option<&'static str>,
    /// The colour as `0xRRGGBB`, if the user chose one.
    pub color: Option<u32>,
    /// A number that the user attached.
    pub value: Option<i64>,
}
