//! Where the elements of a strided tensor lie in a slice.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use gpu_core::{Device, Error, ErrorKind, Result, Slice};

/// The most elements that a kernel which indexes with `u32`s takes. It may count a little past the end.
pub const MOST_INDEXED: usize = (u32::MAX - (1 << 20)) as usize;

#[derive(Clone, Copy, Debug)]
pub struct Layout<const N: usize> {
    pub sizes: [usize; N],
    pub strides: [usize; N],
    pub start: usize,
}

impl<const N: usize> Layout<N> {
    /// The elements one after the other, with the last axis running fastest.
    pub fn dense(sizes: [usize; N]) -> Self {
        // A stride that saturates makes `end` overflow, if it matters at all.
        let after = |axis: usize| sizes[axis + 1..].iter().copied();
        let stride = |axis| after(axis).fold(1, usize::saturating_mul);
        Self {
            sizes,
            strides: std::array::from_fn(stride),
            start: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// How many elements it has. Strides of zero can make that more than a `usize` holds.
    pub fn count(&self) -> f64 {
        self.sizes.iter().map(|&size| size as f64).product()
    }

    /// The size and stride of each axis whose stride matters.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let axes = self.sizes.into_iter().zip(self.strides);
        axes.filter(|&(size, _)| size > 1)
    }

    /// One past its last element.
    fn end(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        self.axes()
            .try_fold(self.start.checked_add(1)?, |end, (size, stride)| {
                end.checked_add((size - 1).checked_mul(stride)?)
            })
    }

    /// How many of a slice's `len` elements it spans, or why it does not fit in them.
    pub fn span(&self, name: &str, len: usize) -> Result<usize, String> {
        match self.end() {
            Some(end) if end <= len => Ok(end),
            Some(end) => Err(format!("{name} spans {end} elements, but was given {len}")),
            None => Err(format!("the size of {name} overflows")),
        }
    }

    /// Like [`span`](Self::span), for a result: no two of its elements may share a place. That is
    /// sure if each axis steps over all that the finer ones span.
    pub fn span_to_write(&self, name: &str, len: usize) -> Result<usize, String> {
        let span = self.span(name, len)?;
        let steps_over_finer = |(at, (_, stride)): (usize, (usize, usize))| {
            let finer = (self.axes().enumerate()).filter(|&(i, (_, s))| i != at && s <= stride);
            stride > finer.map(|(_, (size, s))| (size - 1) * s).sum()
        };
        if self.is_empty() || self.axes().enumerate().all(steps_over_finer) {
            return Ok(span);
        }
        Err(format!(
            "with strides of {:?}, elements of {name} would overlap",
            self.strides
        ))
    }

    /// Whether each run along the `contiguous` axis starts and ends on a multiple of `unit` elements.
    pub fn runs_in(&self, contiguous: usize, unit: usize) -> bool {
        let whole = |axis: usize| match (self.sizes[axis], self.strides[axis]) {
            (size, _) if axis == contiguous => size.is_multiple_of(unit),
            (size, stride) => size <= 1 || stride.is_multiple_of(unit),
        };
        self.start.is_multiple_of(unit) && (0..N).all(whole)
    }
}

/// Whether `slice` starts on a multiple of 16 bytes.
pub fn is_aligned<T: Pod>(slice: Slice<'_, T>) -> bool {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(16))]
    struct Chunk([u8; 16]);
    slice.slice(..0).and_then(Slice::cast::<Chunk>).is_ok()
}

/// Prints as `2 × 3 × 4`.
pub struct Sizes<'a>(pub &'a [usize]);

impl fmt::Display for Sizes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.0.iter().map(usize::to_string).collect();
        f.write_str(&sizes.join(" × "))
    }
}

/// A call may be several launches, and the last must not be refused once the first is queued.
pub fn check_device(stream_device: &Device, name: &str, device: &Device) -> Result<()> {
    if device == stream_device {
        return Ok(());
    }
    let why = format!("`{name}` is on {device}, but the stream is on {stream_device}");
    Err(Error::new(ErrorKind::WrongDevice, why))
}

/// The error for a call, such as `multiply a (2 × 3) by b (4 × 5)`, whose shapes do not fit.
pub fn misfit(call: impl fmt::Display, why: impl fmt::Display) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format_args!("cannot {call}: {why}"),
    )
}

/// Checks that the argument `name`, of `len` numbers, is just one.
pub fn check_single(call: &str, name: &str, len: usize) -> Result<()> {
    match len {
        1 => Ok(()),
        _ => Err(misfit(
            call,
            format!("the {name} is {len} numbers; slice one out"),
        )),
    }
}
