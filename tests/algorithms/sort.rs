//! Sorts and top-k.

use std::fmt::Debug;

use gpulane::bytemuck::Pod;
use gpulane::ops::{self, Items, Sort};
use gpulane::{DeviceKind, Result, Stream, bf16, f16};
use libtest_mimic::Trial;

use crate::case::{Case, Cut, Guarded, Sample, any, has, long};
use gpu_testkit::harness::seeded;

/// The indices of `keys` once each piece is sorted.
fn order<K: Sample>(case: &Case, keys: &[K], descending: bool) -> Vec<usize> {
    let mut order = Vec::from_iter(0..case.len);
    for piece in case.pieces() {
        order[piece].sort_by(|&a, &b| {
            if descending {
                keys[b].order(&keys[a])
            } else {
                keys[a].order(&keys[b])
            }
        });
    }
    order
}

/// No keys, one, and a few tiles. A pass costs the simulator much.
fn cases(s: &Stream, cut: Cut, counted: bool) -> Result<Vec<Case>> {
    let long = match s.device().info().kind {
        DeviceKind::Simulated if long(s) < 10_000 => 1700,
        DeviceKind::Simulated => 6500,
        _ => long(s) / if cut == Cut::Whole && !counted { 1 } else { 5 },
    };
    let mut random = seeded(6);
    [0, 1, long]
        .into_iter()
        .map(|len| Case::new(s, &mut random, len, cut, counted))
        .collect()
}

fn sorted<K: Sample, V: Pod + Debug>(
    s: &Stream,
    descending: bool,
    (cut, counted): (Cut, bool),
    value: Option<fn(usize) -> V>,
) -> Result<()> {
    for case in cases(s, cut, counted)?.iter().filter(|_| has::<K>(s)) {
        let keys = any::<K>(&mut seeded(7), case.len);
        let (order, sort) = (
            order(case, &keys, descending),
            Sort::new().descending(descending),
        );
        let mut on_device = Guarded::new(s, &keys)?;
        if let Some(value) = value {
            let mut values = Guarded::new(s, &Vec::from_iter((0..case.len).map(value)))?;
            sort.by_key(s, case.of(on_device.get_mut()), values.get_mut())?;
            values.expect(
                s,
                &Vec::from_iter(order.iter().map(|&at| value(at))),
                (sort, case),
            )?;
        } else {
            sort.run(s, case.of(on_device.get_mut()))?;
        }
        on_device.expect(
            s,
            &Vec::from_iter(order.iter().map(|&at| keys[at])),
            (sort, case),
        )?;
    }
    Ok(())
}

const ALL: (Cut, bool) = (Cut::Whole, false);
const NONE: Option<fn(usize) -> u32> = None;
const INDEX: Option<fn(usize) -> u32> = Some(|at| at as u32);

fn keys_sort_in_total_order(s: &Stream) -> Result<()> {
    sorted::<u32, _>(s, false, ALL, NONE)?;
    sorted::<i32, _>(s, true, ALL, NONE)?;
    sorted::<f32, _>(s, false, (Cut::Whole, true), NONE)?;
    sorted::<f32, _>(s, true, (Cut::Whole, true), NONE)?;
    sorted::<f16, _>(s, true, ALL, NONE)?;
    sorted::<f64, _>(s, false, ALL, NONE)
}

fn values_follow_their_keys_and_equal_keys_keep_their_order(s: &Stream) -> Result<()> {
    sorted::<u32, _>(s, true, ALL, INDEX)?;
    sorted::<i64, _>(s, false, ALL, INDEX)?;
    sorted::<bf16, _>(s, false, ALL, Some(|at| [at as u16, 1, (at >> 16) as u16]))
}

fn segments_are_sorted_apart(s: &Stream) -> Result<()> {
    sorted::<i32, _>(s, false, (Cut::Offsets, true), INDEX)?;
    sorted::<u32, _>(s, true, (Cut::Rows, false), NONE)
}

fn top_k_gives_the_greatest_of_each_row(s: &Stream) -> Result<()> {
    let (rows, width, k) = (3, 301, 5);
    let numbers = any::<u32>(&mut seeded(8), rows * width);
    let (x, mut values, mut indices) =
        (s.upload(&numbers)?, s.empty(rows * k)?, s.empty(rows * k)?);
    ops::top_k(s, Items::new(&x).rows(width), &mut values, &mut indices)?;
    let expected = numbers.chunks(width).flat_map(|row| {
        let mut row = Vec::from_iter(row.iter().copied().zip(0u32..));
        row.sort_by_key(|it| std::cmp::Reverse(it.0));
        row.into_iter().take(k)
    });
    let found = (s.download(&values)?.wait()?, s.download(&indices)?.wait()?);
    assert_eq!(found, expected.unzip());
    Ok(())
}

pub fn tests() -> Vec<Trial> {
    crate::everywhere![
        keys_sort_in_total_order,
        values_follow_their_keys_and_equal_keys_keep_their_order,
        segments_are_sorted_apart,
        top_k_gives_the_greatest_of_each_row,
    ]
}
