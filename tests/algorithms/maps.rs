//! `map` and `histogram`.

use gpulane::ops::{self, Map};
use gpulane::{Result, Stream, bf16};
use libtest_mimic::Trial;

use crate::case::{Case, Cut, Guarded, any, has, long, small};
use gpu_testkit::harness::seeded;

fn a_map_sees_its_inputs_and_the_old_result(s: &Stream) -> Result<()> {
    let (mut random, table) = (seeded(9), s.upload(&[100i32, 200, 300])?);
    for case in Case::each(s, &mut random, Cut::Whole, true)? {
        let (x, mut y) = (
            small::<f32>(&mut random, case.len),
            small::<i32>(&mut random, case.len),
        );
        let (on_device, mut results) = (Guarded::new(s, &x)?, Guarded::new(s, &y)?);
        // `len`, `results` and `start` are also names in the library's own WGSL.
        let map = Map::new("old + len * i32(x) + start(i)")
            .each("x", on_device.get())
            .value("len", 3);
        let map = map
            .array("results", &table)
            .functions("\u{feff}fn start(i: u32) -> i32 {\r\n return results[i % 3]; }");
        ops::map(s, case.of(map), results.get_mut())?;
        (0..case.counted).for_each(|at| y[at] += 3 * x[at] as i32 + [100, 200, 300][at % 3]);
        results.expect(s, &y, &case)?;
    }
    if has::<bf16>(s) {
        let (x, mut y) = (
            s.upload(&[bf16::ONE, bf16::from_f32(256.0)])?,
            s.empty::<bf16>(2)?,
        );
        ops::map(s, Map::new("x + 1.5").each("x", &x), &mut y)?;
        assert_eq!(s.download(&y)?.wait()?, [2.5, 258.0].map(bf16::from_f32));
    }
    Ok(())
}

fn a_histogram_counts_what_is_in_its_range(s: &Stream) -> Result<()> {
    let mut random = seeded(10);
    // In workgroup memory, and too many for that.
    for bins in [7, 5000] {
        for case in Case::each(s, &mut random, Cut::Whole, bins == 7)? {
            let numbers = small::<i32>(&mut random, case.len);
            let (range, mut expected) = (-10..3 * bins - 10, vec![0; bins as usize]);
            for x in numbers[..case.counted]
                .iter()
                .filter(|&x| range.contains(x))
            {
                expected[(x + 10) as usize / 3] += 1;
            }
            let (x, mut counts) = (
                Guarded::new(s, &numbers)?,
                Guarded::new(s, &vec![77; expected.len()])?,
            );
            ops::histogram(s, case.of(x.get()), range, counts.get_mut())?;
            counts.expect(s, &expected, &case)?;
        }
    }

    let (x, mut counts) = (
        s.upload(&[-1.0f32, -0.5, 0.0, 1.0, 1.5, f32::NAN, f32::INFINITY])?,
        s.empty(2)?,
    );
    ops::histogram(s, &x, -1.0..1.0, &mut counts)?;
    assert_eq!(s.download(&counts)?.wait()?, [2, 1]);
    ops::histogram(s, &x, -1.0..=1.0, &mut counts)?;
    assert_eq!(s.download(&counts)?.wait()?, [2, 2]);

    let numbers = any::<i32>(&mut random, long(s));
    let (x, negative) = (
        s.upload(&numbers)?,
        numbers.iter().filter(|&&it| it < 0).count(),
    );
    ops::histogram(s, &x, .., &mut counts)?;
    assert_eq!(
        s.download(&counts)?.wait()?,
        [negative as u32, (x.len() - negative) as u32]
    );
    ops::histogram(s, &x, .., counts.slice_mut(..1)?)?;
    assert_eq!(s.download(&counts)?.wait()?[0], x.len() as u32);
    Ok(())
}

pub fn tests() -> Vec<Trial> {
    crate::everywhere![
        a_map_sees_its_inputs_and_the_old_result,
        a_histogram_counts_what_is_in_its_range
    ]
}
