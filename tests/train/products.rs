//! The matrix product with the tiles and cuts that only large models get.

use gpulane::mock::Mock;
use gpulane::{Device, Result};
use libtest_mimic::Trial;

use crate::example::matmul::{Plan, Tile, View, matmul_deep};
use crate::example::random::Random;
use crate::harness::tests;
use crate::{assert_close, on_drivers};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![both_tiles_have_no_race_and_stay_in_range];
    trials.extend(on_drivers("both_tiles_give_exact_products", |device| {
        both_tiles(device, [68, 72, 76])
    }));
    trials.extend(on_drivers("a_deep_product_is_the_sum_of_its_parts", deep));
    trials
}

/// Small integers, so that every sum is exact.
struct Matrix {
    values: Vec<f32>,
    view: View,
    /// From one row to the next, and from one column to the next.
    steps: [usize; 2],
}

impl Matrix {
    fn new(rows: usize, columns: usize, transposed: bool) -> Self {
        let mut random = Random::new((rows * 1000 + columns) as u64);
        let values = Vec::from_iter((0..rows * columns).map(|_| (random.bits() % 9) as f32 - 4.0));
        let (view, steps) = match transposed {
            true => (View::matrix(columns, rows).t(), [1, rows]),
            false => (View::matrix(rows, columns), [columns, 1]),
        };
        Self {
            values,
            view,
            steps,
        }
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.steps[0] + column * self.steps[1]]
    }

    fn times(&self, other: &Self, [rows, columns, depth]: [usize; 3]) -> Vec<f32> {
        let sum = |at| {
            (0..depth)
                .map(|k| self.at(at / columns, k) * other.at(k, at % columns))
                .sum()
        };
        (0..rows * columns).map(sum).collect()
    }
}

fn both_tiles(device: &Device, sizes @ [rows, columns, depth]: [usize; 3]) -> Result<()> {
    let s = device.stream("main")?;
    for (a_transposed, b_transposed) in [(false, true), (false, false), (true, false)] {
        let (a, b) = (
            Matrix::new(rows, depth, a_transposed),
            Matrix::new(depth, columns, b_transposed),
        );
        let (a_buffer, b_buffer) = (s.upload(&a.values)?, s.upload(&b.values)?);
        let expected = Vec::from_iter(a.times(&b, sizes).iter().map(|sum| sum + 0.5));
        for tile in [Tile::Small, Tile::Large] {
            let mut out = s.upload(&vec![0.5; rows * columns])?;
            let plan = Plan {
                tile,
                parts: 1,
                add: true,
            };
            plan.launch(
                &s,
                (&a_buffer, a.view),
                (&b_buffer, b.view),
                (&mut out, View::matrix(rows, columns)),
            )?;
            let what = format!("{tile:?} tiles of {:?} and {:?}", a.view, b.view);
            assert_close(&what, &s.download(&out)?.wait()?, &expected, 0.0);
        }
    }
    Ok(())
}

fn both_tiles_have_no_race_and_stay_in_range() -> Result<()> {
    both_tiles(&Mock::builder().build().device(0)?, [36, 40, 36])
}

fn deep(device: &Device) -> Result<()> {
    let s = device.stream("main")?;
    let sizes @ [rows, columns, depth] = [8, 36, 2316];
    let (a, b) = (
        Matrix::new(rows, depth, true),
        Matrix::new(depth, columns, false),
    );
    let mut out = s.empty(rows * columns)?;
    matmul_deep(
        &s,
        (&s.upload(&a.values)?, a.view),
        (&s.upload(&b.values)?, b.view),
        &mut out,
    )?;
    assert_close(
        "the product",
        &s.download(&out)?.wait()?,
        &a.times(&b, sizes),
        0.0,
    );
    Ok(())
}
