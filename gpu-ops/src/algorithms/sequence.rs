//! What an algorithm runs over: the items, how many of them count, and their segments.

use std::fmt;

use gpu_core::{AsSlice, DeviceMemory, Error, ErrorKind, Result, Slice};

use super::element::{Element, Named};
use super::launch::Launch;
use crate::Input;
use crate::layout::{MOST_INDEXED, check_single, misfit};

/// The input of an algorithm: `&` a buffer, a slice, a [`Map`](super::Map), or [`Items`] of one of those.
pub trait Sequence {
    /// The type of the items.
    type Item: Element;

    /// `len` is the length for a sequence that has none of its own.
    #[doc(hidden)]
    fn shape(&self, len: Option<usize>) -> Result<Shape<'_>>;

    /// Declares `fn NAME(i: u32) -> Item`.
    #[doc(hidden)]
    fn declare<'a>(&'a self, name: &str, launch: &mut Launch<'a>);
}

impl<S: AsSlice<Element: Element, Memory = DeviceMemory>> Sequence for S {
    type Item = S::Element;

    fn shape(&self, _: Option<usize>) -> Result<Shape<'_>> {
        Shape::whole(self.as_slice().len())
    }

    fn declare<'a>(&'a self, name: &str, launch: &mut Launch<'a>) {
        launch.input(format_args!("{name}_array"), self.as_slice());
        let ty = S::Element::NAME;
        launch.declare(format_args!(
            "fn {name}(i: u32) -> {ty} {{ return {name}_array[i]; }}"
        ));
    }
}

/// Declares `item(i)`, which gives the wide type.
pub fn declare_items<'a, S: Sequence>(items: &'a S, launch: &mut Launch<'a>) {
    items.declare("stored", launch);
    let (wide, widen) = (<S::Item as Element>::Wide::NAME, S::Item::WIDEN);
    launch.declare(format_args!(
        "fn item(i: u32) -> {wide} {{ return {widen}(stored(i)); }}"
    ));
}

/// A sequence whose length is on the device, or that is cut into segments. Reductions, scans and
/// sorts treat each segment by itself.
///
/// ```
/// # use gpu_core::Reduce;
/// # use gpu_ops::{self as ops, Items};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let (x, count) = (stream.upload(&[1u32, 2, 3, 4, 5, 6])?, stream.upload(&[5u32])?);
/// let mut sums = stream.empty::<u32>(2)?;
/// ops::reduce(&stream, Items::new(&x).first(&count).rows(3), &mut sums, Reduce::Sum)?;
/// assert_eq!(stream.download(&sums)?.wait()?, [6, 9]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[must_use]
pub struct Items<'a, S> {
    pub(super) all: S,
    pub(super) extent: Extent<'a>,
}

type Words<'a> = Box<dyn AsSlice<Element = u32, Memory = DeviceMemory> + 'a>;

#[derive(Default)]
pub(super) struct Extent<'a> {
    count: Option<Words<'a>>,
    segments: Option<Segments<Words<'a>>>,
}

impl<'a, S> Items<'a, S> {
    /// All of `items`, as one segment.
    pub fn new(items: S) -> Self {
        Self {
            all: items,
            extent: Extent::default(),
        }
    }

    /// Only as many as the one number in `count` says when the work runs, or all if it says more. The
    /// work costs what those cost, and leaves the rest of its results as they were.
    pub fn first(mut self, count: impl Input<u32> + 'a) -> Self {
        self.extent.count = Some(Box::new(count));
        self
    }

    /// Segments of `width` items each.
    pub fn rows(mut self, width: usize) -> Self {
        self.extent.segments = Some(Segments::Rows(width));
        self
    }

    /// A segment from each of `offsets` to the next, as in a CSR matrix. They must not fall. The items
    /// before the first and those after the last are scanned and sorted apart, and are in no reduction.
    pub fn segments(mut self, offsets: impl Input<u32> + 'a) -> Self {
        self.extent.segments = Some(Segments::Offsets(Box::new(offsets)));
        self
    }
}

impl Extent<'_> {
    pub(super) fn apply<'a>(&'a self, mut shape: Shape<'a>) -> Result<Shape<'a>> {
        let len = shape.len;
        if let Some(count) = &self.count {
            let count = count.as_slice();
            check_single("take the first items", "count", count.len())?;
            shape.count = Some(count);
        }
        match &self.segments {
            Some(Segments::Rows(width)) if *width == 0 || !len.is_multiple_of(*width) => {
                let call = format!("cut {len} items into rows of {width}");
                return Err(misfit(call, "they make no whole number of rows"));
            }
            Some(Segments::Offsets(offsets)) if offsets.as_slice().is_empty() => {
                let why = "there are no offsets, and n segments need n + 1";
                return Err(misfit("cut the items into segments", why));
            }
            Some(Segments::Rows(width)) => shape.segments = Some(Segments::Rows(*width)),
            Some(Segments::Offsets(offsets)) => {
                Shape::whole(offsets.as_slice().len())?;
                shape.segments = Some(Segments::Offsets(offsets.as_slice()));
            }
            None => {}
        }
        Ok(shape)
    }
}

impl<S: Sequence> Sequence for Items<'_, S> {
    type Item = S::Item;

    fn shape(&self, len: Option<usize>) -> Result<Shape<'_>> {
        self.extent.apply(self.all.shape(len)?)
    }

    fn declare<'a>(&'a self, name: &str, launch: &mut Launch<'a>) {
        self.all.declare(name, launch);
    }
}

impl<S: fmt::Debug> fmt::Debug for Items<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Items")
            .field(&self.all)
            .finish_non_exhaustive()
    }
}

/// The checked extent of a sequence. It is public only so that the sealed traits can name it.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a> {
    pub len: usize,
    pub count: Option<Slice<'a, u32>>,
    pub segments: Option<Segments<Slice<'a, u32>>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Segments<Offsets> {
    Rows(usize),
    Offsets(Offsets),
}

impl<'a> Shape<'a> {
    pub fn whole(len: usize) -> Result<Self> {
        if len > MOST_INDEXED {
            let why = format!(
                "an algorithm takes at most {MOST_INDEXED} items, not {len}; run it on slices"
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        Ok(Self {
            len,
            count: None,
            segments: None,
        })
    }

    pub fn segment_count(&self) -> usize {
        match self.segments {
            Some(Segments::Rows(width)) => self.len / width,
            Some(Segments::Offsets(offsets)) => offsets.len() - 1,
            None => 1,
        }
    }

    /// Refuses segments, for a call that has no use for them.
    pub fn unsegmented(self, call: &str) -> Result<Self> {
        match self.segments {
            Some(_) => Err(misfit(call, "it does not work by rows or segments")),
            None => Ok(self),
        }
    }

    /// Checks that the argument `name` has an element for each item.
    pub fn matches(&self, call: &str, name: &str, len: usize) -> Result<()> {
        if len == self.len {
            return Ok(());
        }
        let why = format!("there are {} items, but {len} {name}", self.len);
        Err(misfit(call, why))
    }

    /// Declares `Segment` and its functions. A sequence with no segments is one row.
    pub fn declare_segments(&self, launch: &mut Launch<'a>) {
        match self.segments.unwrap_or(Segments::Rows(self.len.max(1))) {
            Segments::Rows(width) => {
                launch.include([wgsl!("rows")]);
                launch.value("width", "u32", width.min(MOST_INDEXED) as u32);
            }
            Segments::Offsets(offsets) => {
                launch.include([wgsl!("offsets")]);
                launch.read("offsets", "array<u32>", offsets);
            }
        }
    }
}
