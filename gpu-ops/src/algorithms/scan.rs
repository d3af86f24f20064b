//! Scans, and `select`, which is a scan of its flags.

use gpu_core::{AsSliceMut, Device, Reduce, Result, Stream};

use super::element::{Element, Named, Wide};
use super::launch::{Launch, THREADS, groups, is_resident, is_roomy, run_length};
use super::operator::{Monoid, Operator};
use super::sequence::{Sequence, Shape, declare_items};
use crate::Output;
use crate::layout::{check_single, misfit};

/// For each item, the sum of its segment up to and with it.
#[track_caller]
pub fn inclusive_scan<T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    sums: impl Output<U>,
) -> Result<()> {
    scan(stream, items, sums, Reduce::Sum.into(), false)
}

/// For each item, the sum of those before it in its segment.
#[track_caller]
pub fn exclusive_scan<T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    sums: impl Output<U>,
) -> Result<()> {
    scan(stream, items, sums, Reduce::Sum.into(), true)
}

/// Like [`inclusive_scan`], with another operator than the sum.
#[track_caller]
pub fn inclusive_scan_with<'a, T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    results: impl Output<U>,
    operator: impl Into<Operator<'a, T::Wide>>,
) -> Result<()> {
    scan(stream, items, results, operator.into(), false)
}

/// Like [`exclusive_scan`], with another operator than the sum. A segment starts with its identity.
#[track_caller]
pub fn exclusive_scan_with<'a, T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    results: impl Output<U>,
    operator: impl Into<Operator<'a, T::Wide>>,
) -> Result<()> {
    scan(stream, items, results, operator.into(), true)
}

#[track_caller]
fn scan<T: Element, U: Element<Wide = T::Wide>>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    mut results: impl Output<U>,
    operator: Operator<'_, T::Wide>,
    exclusive: bool,
) -> Result<()> {
    let (results, monoid) = (results.as_slice_mut(), Monoid::new(operator)?);
    let shape = items.shape(Some(results.len()))?;
    shape.matches("scan", "results", results.len())?;
    let mut launch = Launch::new("scan", shape);
    launch.include([wgsl!("scan")]);
    launch.declare(format_args!("const EXCLUSIVE = {exclusive};"));
    declare_items(&items, &mut launch);
    launch.results(results);
    declare_parts(stream.device(), &mut launch);
    run_in_order(stream, launch, shape, monoid, 0)
}

/// Copies the items whose flag is not 0 to the start of `kept`, in order, and stores how many they are.
/// `kept` must have room for all the items, and the rest of it stays as it was.
///
/// ```
/// # use gpu_ops::{self as ops, Predicate};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let x = stream.upload(&[0.5f32, 3.0, -1.0, 2.0])?;
/// let (mut kept, mut count) = (stream.zeros(4)?, stream.empty(1)?);
/// ops::select(&stream, &x, Predicate::new("x > 1").each("x", &x), &mut kept, &mut count)?;
/// assert_eq!(stream.download(&count)?.wait()?, [2]);
/// assert_eq!(stream.download(&kept)?.wait()?, [3.0, 2.0, 0.0, 0.0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[track_caller]
pub fn select<T: Element, F: Element>(
    stream: &Stream,
    items: impl Sequence<Item = T>,
    flags: impl Sequence<Item = F>,
    mut kept: impl Output<T>,
    mut count: impl Output<u32>,
) -> Result<()> {
    let (kept, count) = (kept.as_slice_mut(), count.as_slice_mut());
    let flags_len = flags.shape(None).ok().map(|shape| shape.len);
    let mut shape = items.shape(flags_len)?.unsegmented("select")?;
    let flagged = flags.shape(Some(shape.len))?.unsegmented("select")?;
    shape.matches("select", "flags", flagged.len)?;
    shape.count = match (shape.count, flagged.count) {
        (Some(_), Some(_)) => {
            return Err(misfit(
                "select",
                "only the items or the flags take `first`, not both",
            ));
        }
        (one, other) => one.or(other),
    };
    if kept.len() < shape.len {
        let why = format!(
            "it may keep all {} items, but has room for {}",
            shape.len,
            kept.len()
        );
        return Err(misfit("select", why));
    }
    check_single("select", "count", count.len())?;

    let mut launch = Launch::new("select_flagged", shape);
    launch.include([wgsl!("select")]);
    flags.declare("flag", &mut launch);
    let (candidate, widen, wide) = (T::NAME, F::WIDEN, F::Wide::NAME);
    launch.declare(format_args!(
        "alias Candidate = {candidate};\n\
         fn item(i: u32) -> u32 {{ return u32({widen}(flag(i)) != {wide}()); }}"
    ));
    // How many are kept is not known here, so only the flags count as moved.
    let bytes = launch.bytes;
    items.declare("candidate", &mut launch);
    launch.output("kept", kept);
    launch.bytes = bytes;
    launch.write("kept_count", "u32", count);
    declare_parts(stream.device(), &mut launch);
    run_in_order(stream, launch, shape, Monoid::<u32>::sum(), 0)
}

fn declare_parts(device: &Device, launch: &mut Launch<'_>) {
    let parts = if is_roomy(device) { 1 } else { 4 };
    launch.declare(format_args!("const PARTS = {parts}u;"));
}

/// Runs a kernel that calls `scan_tile`, with enough threads to visit `segments` segments too.
#[track_caller]
pub(super) fn run_in_order<'a, W: Element + Wide>(
    stream: &Stream,
    launch: Launch<'a>,
    shape: Shape<'a>,
    monoid: Monoid<'_, W>,
    segments: usize,
) -> Result<()> {
    let (mut states, mut launch) = (stream.empty::<u32>(0)?, launch);
    let tile = declare_tiles(stream.device(), &mut launch, shape, monoid);
    // A lone tile has nobody to tell its total.
    if shape.len > tile || shape.count.is_some() {
        states = stream.zeros(1 + 2 * monoid.words() * shape.len.div_ceil(tile))?;
    }
    launch.write("states", "array<atomic<u32>>", states.as_slice_mut());
    launch.run(
        stream,
        groups(
            stream.device(),
            shape,
            shape.len.max(segments).div_ceil(tile),
        ),
    )
}

/// Declares all of `scan_tile` but its `states`, and gives the items in a tile.
fn declare_tiles<'a, W: Element + Wide>(
    device: &Device,
    launch: &mut Launch<'a>,
    shape: Shape<'a>,
    monoid: Monoid<'_, W>,
) -> usize {
    // The window and the cells of `scan_group`. A struct pads a 64-bit number and an index to 16 bytes.
    let other_bytes = 4 * (448 * monoid.words().next_power_of_two() + 288);
    let run_bytes = if is_roomy(device) { 124 } else { 116 };
    let run = run_length(
        device,
        run_bytes / size_of::<W>(),
        size_of::<W>(),
        other_bytes,
    );
    let by_ticket = is_resident(device, shape);
    launch.include([wgsl!("tile"), wgsl!("look_back")]);
    launch.declare(format_args!(
        "const RUN = {run}u; const BY_TICKET = {by_ticket};"
    ));
    monoid.declare(launch, shape.segments.is_some());
    shape.declare_segments(launch);
    THREADS * run
}

#[cfg(test)]
mod tests {
    use gpu_mock::Mock;

    use super::*;
    use crate::{Items, Map};

    /// The tickets start at the last tile, so its workgroup finds that no other has run.
    #[test]
    fn a_workgroup_that_is_left_alone_gets_the_same_sums() -> Result<()> {
        const TILES: usize = 132;
        let mock = Mock::builder()
            .limits(|limits| limits.shared_bytes = 4096)
            .allow_kernel_races()
            .build();
        let (s, len) = (&mock.device(0)?.stream("main")?, TILES * THREADS);
        let count = s.upload(&[len as u32])?;
        let items = || Items::new(Map::<f32>::new("1 / f32(i % 1000 + 1)").len(len)).first(&count);
        let (mut usual, mut alone) = (s.zeros::<f32>(len)?, s.zeros::<f32>(len)?);
        inclusive_scan(s, items(), &mut usual)?;

        let mut states = s.zeros(1 + 2 * TILES)?;
        s.write(&[TILES as u32 - 1], states.slice_mut(..1)?)?;
        let items = items();
        let shape = items.shape(None)?;
        let mut launch = Launch::new("scan", shape);
        launch.include([wgsl!("scan")]);
        launch.declare("const EXCLUSIVE = false; const PARTS = 2u;");
        declare_items(&items, &mut launch);
        launch.results(alone.as_slice_mut());
        assert_eq!(
            declare_tiles(s.device(), &mut launch, shape, Monoid::<f32>::sum()),
            THREADS
        );
        launch.write("states", "array<atomic<u32>>", states.as_slice_mut());
        launch.run(s, 1)?;

        let [usual, alone] =
            [usual, alone].map(|sums| s.download(sums.slice(len - THREADS..)?)?.wait());
        assert_eq!(usual?, alone?);
        Ok(())
    }
}
