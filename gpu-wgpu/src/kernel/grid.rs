//! A grid past wgpu's cap, as few dispatches.
//!
//! wgpu puts a barrier between dispatches, at which the device runs dry. So a long axis is folded
//! into rows along an axis that the grid does not use, and the kernel's built-in values undo that.

use gpu_core::{Error, ErrorKind, Result};

/// Enough for all 2^32 workgroups along one axis. A grid that needs more has many times that.
const MOST_DISPATCHES: u64 = 1 << 17;

/// How many numbers of rows are tried for one that leaves no workgroups for a second dispatch.
const ROWS_TRIED: usize = 64;

/// One dispatch. Its workgroup `id` is the grid's `id + first + id.y * per_y + id.z * per_z`, in
/// arithmetic that wraps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tile {
    pub groups: [u32; 3],
    pub first: [u32; 3],
    pub per_y: [u32; 3],
    pub per_z: [u32; 3],
}

/// A stretch of one axis, laid out as `rows` of `width` workgroups.
#[derive(Clone, Copy)]
struct Stretch {
    first: u32,
    width: u32,
    rows: u32,
}

/// Dispatches of at most `cap` along each axis that run each of `groups` once.
pub fn tiles(kernel: &str, groups: [u32; 3], cap: u32) -> Result<impl Iterator<Item = Tile>> {
    let cap = cap.max(1);
    let long = (0..3).max_by_key(|&axis| groups[axis]).unwrap_or(0);
    let spare = [1, 2].into_iter().find(|&axis| groups[axis] == 1);
    let along = move |axis: usize| {
        let folds = axis == long && spare.is_some();
        stretches(groups[axis], cap, if folds { cap } else { 1 })
    };
    let counts = [0, 1, 2].map(|axis| along(axis).take(MOST_DISPATCHES as usize + 1).count());
    if counts.iter().map(|&count| count as u64).product::<u64>() > MOST_DISPATCHES {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format_args!(
                "a grid of {groups:?} workgroups of kernel `{kernel}` takes too many dispatches of \
                 at most {cap} along each axis: the limit is {MOST_DISPATCHES}\n\
                 help: let each thread do more of the work"
            ),
        ));
    }
    let tile = move |stretches: [Stretch; 3]| {
        let mut tile = Tile {
            groups: stretches.map(|stretch| stretch.width),
            first: stretches.map(|stretch| stretch.first),
            ..Tile::default()
        };
        let Stretch { width, rows, .. } = stretches[long];
        if let Some(spare) = spare.filter(|_| rows > 1) {
            tile.groups[spare] = rows;
            let per_row = match spare {
                1 => &mut tile.per_y,
                _ => &mut tile.per_z,
            };
            (per_row[long], per_row[spare]) = (width, 1u32.wrapping_neg());
        }
        tile
    };
    Ok(along(2)
        .flat_map(move |z| along(1).flat_map(move |y| along(0).map(move |x| tile([x, y, z])))))
}

fn stretches(count: u32, cap: u32, most_rows: u32) -> impl Iterator<Item = Stretch> {
    let mut first = 0;
    std::iter::from_fn(move || {
        let left = Some(count - first).filter(|&left| left > 0)?;
        let fewest = left.div_ceil(cap);
        let mut tried = (fewest..=most_rows).take(ROWS_TRIED);
        let rows = tried.find(|&rows| left.is_multiple_of(rows));
        let rows = rows.unwrap_or(fewest.min(most_rows));
        let width = cap.min(left / rows);
        let stretch = Stretch { first, width, rows };
        first += width * rows;
        Some(stretch)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dispatches(groups: [u32; 3]) -> usize {
        tiles("k", groups, 65_535).unwrap().count()
    }

    #[test]
    fn a_long_axis_beside_an_unused_one_takes_one_dispatch_or_two() {
        for groups in [
            [1 << 18, 1, 1],
            [1, 70_000, 1],
            [9, 1, 100_000],
            [1 << 20, 7, 1],
        ] {
            assert_eq!(dispatches(groups), 1, "{groups:?}");
        }
        assert_eq!(dispatches([262_147, 1, 1]), 2, "it is a prime");
        assert_eq!(dispatches([u32::MAX, 1, 1]), 2);
    }

    #[test]
    fn tiles_keep_to_the_cap_and_cover_each_workgroup_once() {
        let points =
            |[x, y, z]: [u32; 3]| (0..x * y * z).map(move |i| [i % x, i / x % y, i / x / y]);
        for cap in 1..=4 {
            for groups in points([19, 11, 6]).map(|groups| groups.map(|count| count + 1)) {
                let mut seen = Vec::new();
                for tile in tiles("k", groups, cap).unwrap() {
                    assert!(tile.groups.iter().all(|count| (1..=cap).contains(count)));
                    seen.extend(points(tile.groups).map(|id| {
                        [0, 1, 2].map(|axis| {
                            (id[axis] + tile.first[axis])
                                .wrapping_add(id[1].wrapping_mul(tile.per_y[axis]))
                                .wrapping_add(id[2].wrapping_mul(tile.per_z[axis]))
                        })
                    }));
                }
                seen.sort_by_key(|&[x, y, z]| [z, y, x]);
                assert!(seen.into_iter().eq(points(groups)), "{groups:?} by {cap}");
            }
        }
    }
}
