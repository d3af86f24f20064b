//! Strided copies, which the simulator keeps as one access however many rows they have.

use gpu_core::backend::{Op, Region, Rows};
use gpu_core::{ErrorKind, Result, Strided};
use gpu_mock::{Mock, Schedule};

use crate::assert_fails;
use crate::raw::{stream, submit};

#[test]
fn rows_race_with_exactly_the_accesses_that_touch_them() -> Result<()> {
    let shapes = [
        (0, 1, 2),
        (1, 1, 2),
        (0, 2, 5),
        (2, 3, 5),
        (4, 1, 3),
        (3, 2, 2),
        (7, 1, 9),
    ];
    let bytes = |(start, width, pitch)| {
        (0..3).flat_map(move |row| (0..width).map(move |at| start + row * pitch + at))
    };
    for (first, second) in shapes.into_iter().flat_map(|a| shapes.map(|b| (a, b))) {
        let device = Mock::builder()
            .schedule(Schedule::Latest)
            .backend()
            .devices()?
            .remove(0);
        let (from, to) = (device.allocate(32)?, device.allocate(32)?);
        let streams = ["a", "b"].map(|name| stream(&*device, name));
        let copy = |at: usize, (start, width, pitch): (usize, usize, usize)| {
            let mut rows = Rows::new(3, width);
            rows.destination_pitch = pitch;
            let (from, to) = (
                Region::new(&from, 0..3 * width),
                Region::new(&to, start..start + 2 * pitch + width),
            );
            submit(
                &*streams[at],
                Op::CopyRows {
                    from,
                    to,
                    rows: &rows,
                },
            )
        };
        copy(0, first)?;
        let overlap = bytes(first).any(|byte| bytes(second).any(|other| other == byte));
        assert_eq!(
            copy(1, second).is_err(),
            overlap,
            "{first:?} and {second:?}"
        );
    }
    Ok(())
}

#[test]
fn the_elements_between_rows_stay_unwritten() -> Result<()> {
    let stream = Mock::builder().build().device(0)?.stream("main")?;
    let mut y = stream.empty::<u32>(4)?;
    stream.copy_2d(
        &stream.upload(&[1u32, 2])?,
        &mut y,
        Strided::new(2, 1).destination_pitch(3),
    )?;
    assert_eq!(stream.download(y.slice(3..)?)?.wait()?, [2]);
    assert_fails(
        stream.download(&y)?.wait(),
        ErrorKind::Uninitialized,
        &["elements 1..3"],
    );
    Ok(())
}
