//! Reductions.

use gpu_core::{AsSlice, AsSliceMut, Reduce, Result, SliceMut, Stream};

use super::element::Element;
use super::launch::{Launch, THREADS, groups, run_length};
use super::map::Map;
use super::operator::{Monoid, Operator};
use super::scan::run_in_order;
use super::sequence::{Sequence, Shape, declare_items};
use crate::layout::misfit;
use crate::{Input, Output};

/// Combines the items of each segment into one result. No items give the operator's identity.
///
/// Integers wrap. The least or greatest of floats is a NaN if one of them is.
#[track_caller]
pub fn reduce<'a, T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    mut results: impl Output<U>,
    operator: impl Into<Operator<'a, T::Wide>>,
) -> Result<()> {
    run(
        stream,
        &items,
        results.as_slice_mut(),
        Monoid::new(operator.into())?,
    )
}

/// The index in its segment of the first least item, or of the first NaN. No items give `u32::MAX`.
#[track_caller]
pub fn argmin(stream: &Stream, items: impl Sequence, mut indices: impl Output<u32>) -> Result<()> {
    run(
        stream,
        &items,
        indices.as_slice_mut(),
        Monoid::best('<', true),
    )
}

/// The index in its segment of the first greatest item, or of the first NaN. No items give `u32::MAX`.
#[track_caller]
pub fn argmax(stream: &Stream, items: impl Sequence, mut indices: impl Output<u32>) -> Result<()> {
    run(
        stream,
        &items,
        indices.as_slice_mut(),
        Monoid::best('>', true),
    )
}

/// The sum of the products of `x` and `y`.
#[track_caller]
pub fn dot<T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    x: impl Input<T>,
    y: impl Input<T>,
    result: impl Output<U>,
) -> Result<()> {
    let products = Map::<T::Wide>::new("x * y").each("x", x).each("y", y);
    reduce(stream, products, result, Reduce::Sum)
}

#[track_caller]
fn run<T: Element, U: Element>(
    stream: &Stream,
    items: &impl Sequence<Item = T>,
    results: SliceMut<'_, U>,
    monoid: Monoid<'_, T::Wide>,
) -> Result<()> {
    let shape = items.shape(None)?;
    let segments = shape.segment_count();
    if results.len() != segments {
        let why = format!(
            "it has {segments} to store, but was given room for {}",
            results.len()
        );
        return Err(misfit("reduce to one result for each segment", why));
    }
    if shape.segments.is_some() || !monoid.commutes() {
        let mut launch = Launch::new("reduce_in_order", shape);
        launch.include([wgsl!("reduce_in_order")]);
        launch.declare("const PARTS = 1u;");
        declare_items(items, &mut launch);
        launch.results(results);
        return run_in_order(stream, launch, shape, monoid, segments);
    }

    let run = run_length(stream.device(), 17, 0, 0);
    let start = |shape| {
        let mut launch = Launch::new("reduce", shape);
        launch.include([wgsl!("reduce")]);
        launch.declare(format_args!("const RUN = {run}u;"));
        monoid.declare(&mut launch, false);
        launch
    };
    // The totals of the workgroups make at most one tile, which a second launch reduces.
    let tiles = shape.len.div_ceil(THREADS * run);
    let groups = match tiles {
        // One workgroup is through with these before a second launch could start.
        ..=4 => 1,
        _ => groups(stream.device(), shape, tiles).min(THREADS * run),
    };
    let mut totals;
    let mut launch = start(shape);
    declare_items(items, &mut launch);
    launch.declare("fn load_value(i: u32) -> Value { return lift(item(i), i); }");
    if groups > 1 {
        totals = stream.empty::<u32>(4 * groups)?;
        launch.write("totals", "array<vec4u>", totals.as_slice_mut());
        launch.declare(
            "fn store_total(at: u32, total: Value) { totals[at] = vec4(pack(total), 0); }",
        );
        launch.run(stream, groups)?;

        launch = start(Shape::whole(groups)?);
        launch.read("totals", "array<vec4u>", totals.as_slice());
        launch.declare("fn load_value(i: u32) -> Value { return unpack(totals[i].xyz); }");
    }
    launch.results(results);
    launch.declare("fn store_total(at: u32, total: Value) { store(0, outcome(total, 0)); }");
    launch.run(stream, 1)
}
