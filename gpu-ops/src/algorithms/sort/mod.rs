//! Stable sorts, and the first items of a sorted order.

mod radix;

use bytemuck::Pod;
use gpu_core::{AsSlice, AsSliceMut, DeviceMemory, Result, SliceMut, Stream};

use super::element::Element;
use super::launch::{Launch, THREADS};
use super::map::{self, Map};
use super::sequence::{Items, Segments, Sequence, Shape};
use crate::Output;
use crate::layout::{check_device, misfit};
use radix::{Array, Digits, Radix};

/// What a sort takes: `&mut` a buffer, a mutable slice, or [`Items`] of one of those.
pub trait Keys {
    /// The type of the keys.
    type Key: Element;

    #[doc(hidden)]
    fn parts(&mut self) -> Result<(SliceMut<'_, Self::Key>, Shape<'_>)>;
}

impl<S: AsSliceMut<Element: Element, Memory = DeviceMemory>> Keys for S {
    type Key = S::Element;

    fn parts(&mut self) -> Result<(SliceMut<'_, Self::Key>, Shape<'_>)> {
        let shape = Shape::whole(self.as_slice().len())?;
        Ok((self.as_slice_mut(), shape))
    }
}

impl<S: Keys> Keys for Items<'_, S> {
    type Key = S::Key;

    fn parts(&mut self) -> Result<(SliceMut<'_, Self::Key>, Shape<'_>)> {
        let (keys, shape) = self.all.parts()?;
        Ok((keys, self.extent.apply(shape)?))
    }
}

/// Sorts each segment of `keys` into rising order. See [`Sort`].
#[track_caller]
pub fn sort(stream: &Stream, keys: impl Keys) -> Result<()> {
    Sort::new().run(stream, keys)
}

/// Sorts each segment of `keys` into rising order, and moves `values` with them. See [`Sort`].
#[track_caller]
pub fn sort_by_key<V: Pod>(stream: &Stream, keys: impl Keys, values: impl Output<V>) -> Result<()> {
    Sort::new().by_key(stream, keys, values)
}

/// The greatest items of each row, the greatest first, with their indices in the row. See [`Sort::take`].
#[track_caller]
pub fn top_k<T: Element>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    values: impl Output<T>,
    indices: impl Output<u32>,
) -> Result<()> {
    Sort::new()
        .descending(true)
        .take(stream, items, values, indices)
}

/// A radix sort. Equal keys keep their order, in both directions. Floats are in IEEE 754's total
/// order, as `total_cmp` has them.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sort {
    descending: bool,
}

impl Sort {
    /// A sort into rising order.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the greatest first.
    pub fn descending(self, descending: bool) -> Self {
        Self { descending }
    }

    /// Sorts each segment of `keys`.
    #[track_caller]
    pub fn run(self, stream: &Stream, mut keys: impl Keys) -> Result<()> {
        let (keys, shape) = keys.parts()?;
        self.sort(stream, shape, keys, None::<SliceMut<'_, u32>>)
    }

    /// Sorts each segment of `keys`, and moves `values` with them. A value is any plain type whose size
    /// is even.
    #[track_caller]
    pub fn by_key<V: Pod>(
        self,
        stream: &Stream,
        mut keys: impl Keys,
        mut values: impl Output<V>,
    ) -> Result<()> {
        let ((keys, shape), values) = (keys.parts()?, values.as_slice_mut());
        shape.matches("sort by key", "values", values.len())?;
        check_device(stream.device(), "values", values.device())?;
        self.sort(stream, shape, keys, Some(values))
    }

    /// The first items that each row would have if it were sorted, and their indices in the row. They are
    /// as many as `values` has room for. It costs a sort of all the items.
    #[track_caller]
    pub fn take<T: Element>(
        self,
        stream: &Stream,
        items: impl Sequence<Item = T>,
        mut values: impl Output<T>,
        mut indices: impl Output<u32>,
    ) -> Result<()> {
        let (values, indices) = (values.as_slice_mut(), indices.as_slice_mut());
        let shape = items.shape(None)?;
        let (rows, room) = (shape.segment_count(), values.len());
        let refuse = |why: &str| {
            Err(misfit(
                format_args!("take {room} items from {}", shape.len),
                why,
            ))
        };
        let width = match shape.segments {
            Some(Segments::Offsets(_)) => return refuse("it works by rows, but not by segments"),
            Some(Segments::Rows(width)) => width,
            None => shape.len,
        };
        if indices.len() != room {
            return refuse(&format!("there is room for {} indices", indices.len()));
        }
        if room > shape.len || !room.is_multiple_of(rows) {
            return refuse(&format!(
                "each of {rows} rows must give as many, and at most {width}"
            ));
        }
        if room == 0 {
            return Ok(());
        }

        let (mut sorted, mut order) = (
            stream.empty::<T>(shape.len)?,
            stream.empty::<u32>(shape.len)?,
        );
        map::store(stream, shape, &items, sorted.as_slice_mut())?;
        map::store(stream, shape, &Map::new("i"), order.as_slice_mut())?;
        self.sort(
            stream,
            shape,
            sorted.as_slice_mut(),
            Some(order.as_slice_mut()),
        )?;

        let mut launch = Launch::new("take", shape);
        launch.include([wgsl!("take")]);
        launch.value("width", "u32", width as u32);
        launch.value("k", "u32", (room / rows) as u32);
        launch.read(
            "sorted",
            format_args!("array<{}>", T::NAME),
            sorted.as_slice(),
        );
        launch.read("order", "array<u32>", order.as_slice());
        launch.output("values", values);
        launch.output("indices", indices);
        launch.run(stream, room.div_ceil(THREADS))
    }

    /// Segments are sorted all together, and then by their numbers, which brings each back to its place.
    #[track_caller]
    fn sort<K: Element, V: Pod>(
        self,
        stream: &Stream,
        shape: Shape<'_>,
        keys: SliceMut<'_, K>,
        values: Option<SliceMut<'_, V>>,
    ) -> Result<()> {
        let mut numbers;
        let mut arrays = vec![Array::new(stream, keys)?];
        arrays.extend(
            values
                .map(|values| Array::new(stream, values))
                .transpose()?,
        );
        let radix = Radix::new(
            stream,
            shape,
            arrays.len() + usize::from(shape.segments.is_some()),
        );
        let by_key = Digits::of::<K>(self.descending);
        if shape.segments.is_none() {
            return radix.sort(&mut arrays, by_key);
        }

        numbers = stream.empty::<u32>(shape.len)?;
        map::store(
            stream,
            shape,
            &SegmentNumbers(shape),
            numbers.as_slice_mut(),
        )?;
        arrays.push(Array::new(stream, numbers.as_slice_mut())?);
        radix.sort(&mut arrays, by_key)?;
        arrays.rotate_right(1);
        radix.sort(&mut arrays, Digits::up_to(shape.segment_count() + 1))
    }
}

/// For each item, one more than the index of its segment.
struct SegmentNumbers<'a>(Shape<'a>);

impl Sequence for SegmentNumbers<'_> {
    type Item = u32;

    fn shape(&self, _: Option<usize>) -> Result<Shape<'_>> {
        Ok(self.0)
    }

    fn declare<'a>(&'a self, name: &str, launch: &mut Launch<'a>) {
        self.0.declare_segments(launch);
        launch.declare(format_args!(
            "fn {name}(i: u32) -> u32 {{ return segment_of(i).index + 1; }}"
        ));
    }
}
