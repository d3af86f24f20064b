//! Reductions, scans and `select`.

use gpulane::ops::{self, Items, Map, Operator, Philox, Predicate};
use gpulane::{Reduce, Result, Stream, bf16, f16};
use libtest_mimic::Trial;

use crate::case::{Case, Cut, Guarded, Sample, any, has, long, small};
use gpu_testkit::harness::seeded;

/// An identity and an operator.
type Monoid<W> = (W, fn(W, W) -> W);

fn reference<W: Sample>(reduce: Reduce) -> Monoid<W> {
    match reduce {
        Reduce::Sum => (W::of(0), W::plus),
        Reduce::Product => (W::of(1), W::times),
        Reduce::Min => (W::ENDS[1], |a, b| std::cmp::min_by(a, b, W::order)),
        _ => (W::ENDS[0], |a, b| std::cmp::max_by(a, b, W::order)),
    }
}

/// Checks a reduction and a scan.
fn check<T: Sample<Wide: Sample>>(
    s: &Stream,
    case: &Case,
    numbers: &[T],
    operator: Operator<'_, T::Wide>,
    (identity, combine): Monoid<T::Wide>,
    exclusive: bool,
) -> Result<()> {
    let (x, untouched) = (Guarded::new(s, numbers)?, T::Wide::of(77));
    let wide = Vec::from_iter(numbers.iter().map(|it| it.widen()));
    let totals = case
        .segments()
        .into_iter()
        .map(|it| wide[it].iter().copied().fold(identity, combine));
    let totals = Vec::from_iter(totals);
    let mut results = Guarded::new(s, &vec![untouched; totals.len()])?;
    ops::reduce(s, case.of(x.get()), results.get_mut(), operator)?;
    results.expect(s, &totals, ("reduce", operator, case))?;

    let mut expected = vec![untouched; case.len];
    let mut results = Guarded::new(s, &expected)?;
    for piece in case.pieces() {
        piece.fold(identity, |before, at| {
            let after = combine(before, wide[at]);
            expected[at] = if exclusive { before } else { after };
            after
        });
    }
    match exclusive {
        true => ops::exclusive_scan_with(s, case.of(x.get()), results.get_mut(), operator)?,
        false => ops::inclusive_scan_with(s, case.of(x.get()), results.get_mut(), operator)?,
    }
    results.expect(s, &expected, ("scan", exclusive, operator, case))
}

fn built_in<T: Sample<Wide: Sample>>(
    s: &Stream,
    reduce: Reduce,
    cut: Cut,
    counted: bool,
) -> Result<()> {
    let mut random = seeded(cut as u8 + 3 * u8::from(counted));
    for case in Case::each(s, &mut random, cut, counted)?
        .iter()
        .filter(|_| has::<T>(s))
    {
        let mut numbers = small::<T>(&mut random, case.len);
        if reduce == Reduce::Product {
            let factor = |(at, it): (usize, &T)| {
                T::of(if at < 9 {
                    3
                } else if it.order(&T::of(9)).is_lt() {
                    1
                } else {
                    -1
                })
            };
            numbers = numbers.iter().enumerate().map(factor).collect();
        }
        check(
            s,
            case,
            &numbers,
            reduce.into(),
            reference(reduce),
            !counted,
        )?;
    }
    Ok(())
}

fn reductions_and_scans_of_whole_inputs_equal_a_fold(s: &Stream) -> Result<()> {
    built_in::<u32>(s, Reduce::Sum, Cut::Whole, false)?;
    built_in::<f32>(s, Reduce::Min, Cut::Whole, true)?;
    built_in::<i64>(s, Reduce::Product, Cut::Whole, false)?;
    built_in::<bf16>(s, Reduce::Sum, Cut::Whole, false)
}

fn reductions_and_scans_start_again_in_each_segment(s: &Stream) -> Result<()> {
    built_in::<i32>(s, Reduce::Max, Cut::Rows, false)?;
    built_in::<u32>(s, Reduce::Sum, Cut::Offsets, true)?;
    built_in::<f64>(s, Reduce::Sum, Cut::Offsets, false)?;
    built_in::<u64>(s, Reduce::Min, Cut::Rows, true)?;
    built_in::<f16>(s, Reduce::Product, Cut::Rows, false)
}

/// The halves of a number are the factor and the term of `x -> factor * x + term`.
fn an_operator_of_the_user_s_need_not_commute(s: &Stream) -> Result<()> {
    // `join` and `TILE` are also names in the library's own WGSL.
    let functions = "const TILE = 16u;
        fn join(f: u32, g: u32) -> u32 {
            return (((g >> TILE) * (f >> TILE)) << TILE) | (((g >> TILE) * f + g) & 0xffff);
        }";
    let then = |f: u32, g: u32| {
        ((g >> 16) * (f >> 16)) << 16 | (g >> 16).wrapping_mul(f).wrapping_add(g) & 0xffff
    };
    let operator = Operator::wgsl("join(a, b) // first a, then b", 1 << 16).functions(functions);
    let mut random = seeded(1);
    for case in Case::each(s, &mut random, Cut::Whole, false)? {
        let numbers = Vec::from_iter(
            any::<u32>(&mut random, case.len)
                .iter()
                .map(|it| it | 1 << 16),
        );
        check(s, &case, &numbers, operator, (1 << 16, then), false)?;
    }
    Ok(())
}

fn best<T: Sample>(s: &Stream, greatest: bool, cut: Cut, counted: bool) -> Result<()> {
    let mut random = seeded(2);
    for case in Case::each(s, &mut random, cut, counted)?
        .iter()
        .filter(|_| has::<T>(s))
    {
        let numbers = small::<T>(&mut random, case.len);
        let first_best = |segment: std::ops::Range<usize>| {
            let order = |a: &T, b: &T| if greatest { b.order(a) } else { a.order(b) };
            let found = numbers[segment]
                .iter()
                .enumerate()
                .min_by(|a, b| order(a.1, b.1));
            found.map_or(u32::MAX, |it| it.0 as u32)
        };
        let expected = Vec::from_iter(case.segments().into_iter().map(first_best));
        let (x, mut indices) = (
            Guarded::new(s, &numbers)?,
            Guarded::new(s, &vec![7; expected.len()])?,
        );
        match greatest {
            true => ops::argmax(s, case.of(x.get()), indices.get_mut())?,
            false => ops::argmin(s, case.of(x.get()), indices.get_mut())?,
        }
        indices.expect(s, &expected, (greatest, case))?;
    }
    Ok(())
}

fn argmin_and_argmax_find_the_first_of_equals(s: &Stream) -> Result<()> {
    best::<f32>(s, true, Cut::Whole, false)?;
    best::<u32>(s, false, Cut::Offsets, true)?;
    best::<f64>(s, true, Cut::Rows, false)
}

fn a_nan_is_the_least_and_the_greatest(s: &Stream) -> Result<()> {
    let x = s.upload(&[f32::NEG_INFINITY, f32::INFINITY, -f32::NAN, 1.0, f32::NAN])?;
    let (mut least, mut at) = (s.empty::<f32>(1)?, s.empty(2)?);
    ops::reduce(s, &x, &mut least, Reduce::Min)?;
    ops::argmax(s, &x, at.slice_mut(..1)?)?;
    ops::argmax(s, x.slice(..1)?, at.slice_mut(1..)?)?;
    assert!(s.download(&least)?.wait()?[0].is_nan());
    assert_eq!(s.download(&at)?.wait()?, [2, 0]);
    Ok(())
}

fn sums_of_floats_are_the_same_in_every_run(s: &Stream) -> Result<()> {
    let len = long(s);
    let (mut x, mut sums, mut total) = (
        s.empty::<f32>(len)?,
        s.empty::<f32>(len)?,
        s.empty::<f32>(1)?,
    );
    Philox::new(3).uniform(s, &mut x)?;
    let mut run = || {
        ops::inclusive_scan(s, &x, &mut sums)?;
        ops::dot(s, &x, &sums, &mut total)?;
        Ok::<_, gpulane::Error>((s.download(&sums)?.wait()?, s.download(&total)?.wait()?))
    };
    let first = run()?;
    for _ in 0..3 {
        assert!(run()? == first);
    }
    // The sum of x[i] * (x[0] + ... + x[i]) is half of the square of the sum and the sum of the squares.
    let x = s.download(&x)?.wait()?;
    let sum = |power| x.iter().map(|&it| f64::from(it).powi(power)).sum::<f64>();
    let ratio = f64::from(first.1[0]) / ((sum(1).powi(2) + sum(2)) / 2.0);
    assert!((ratio - 1.0).abs() < 1e-5, "{ratio}");
    Ok(())
}

fn selected<T: Sample, F: Sample>(s: &Stream, counted: bool) -> Result<()> {
    let mut random = seeded(4);
    for case in Case::each(s, &mut random, Cut::Whole, counted)?
        .iter()
        .filter(|_| has::<T>(s) && has::<F>(s))
    {
        let numbers = any::<T>(&mut random, case.len);
        // None at first, then all, then some.
        let flag = |(at, it): (usize, &i32)| F::of([0, 5, it % 2][3 * at / case.len]);
        let flags = Vec::from_iter(small(&mut random, case.len).iter().enumerate().map(flag));
        let mut expected = Vec::from_iter(
            (0..case.counted)
                .filter(|&at| flags[at] != F::of(0))
                .map(|at| numbers[at]),
        );
        let kept_count = expected.len() as u32;
        expected.resize(case.len, T::of(77));

        let (x, flags) = (Guarded::new(s, &numbers)?, Guarded::new(s, &flags)?);
        let (mut kept, mut count) = (
            Guarded::new(s, &vec![T::of(77); case.len])?,
            Guarded::new(s, &[77])?,
        );
        ops::select(
            s,
            case.of(x.get()),
            flags.get(),
            kept.get_mut(),
            count.get_mut(),
        )?;
        count.expect(s, &[kept_count], case)?;
        kept.expect(s, &expected, case)?;
    }
    Ok(())
}

fn select_keeps_the_flagged_items_in_order(s: &Stream) -> Result<()> {
    selected::<f32, u32>(s, false)?;
    selected::<u32, f32>(s, true)?;
    selected::<bf16, i64>(s, false)
}

fn select_sort_and_scan_are_one_graph_whose_lengths_change(s: &Stream) -> Result<()> {
    let len = long(s).min(1 << 20);
    let (mut x, mut limit) = (s.empty::<u32>(len)?, s.empty::<u32>(1)?);
    Philox::new(5).uniform(s, &mut x)?;
    let (mut kept, mut sums, mut count) = (s.empty::<u32>(len)?, s.empty::<u32>(len)?, s.empty(1)?);
    let graph = s.capture(|s| {
        let below = Predicate::new("x < limit[0]")
            .each("x", &x)
            .array("limit", &limit);
        ops::select(
            s,
            Map::new("x % 1000").each("x", &x),
            below,
            &mut kept,
            &mut count,
        )?;
        ops::sort(s, Items::new(&mut kept).first(&count))?;
        ops::inclusive_scan(s, Items::new(&kept).first(&count), &mut sums)
    })?;
    let x = s.download(&x)?.wait()?;
    for most in [u32::MAX / 2, 0, u32::MAX / 50] {
        s.write(&[most], &mut limit)?;
        s.replay(&graph)?;
        let mut expected = Vec::from_iter(x.iter().filter(|&&it| it < most).map(|it| it % 1000));
        expected.sort();
        (1..expected.len()).for_each(|at| expected[at] += expected[at - 1]);
        assert_eq!(s.download(&count)?.wait()?, [expected.len() as u32]);
        assert!(s.download(sums.slice(..expected.len())?)?.wait()? == expected);
    }
    Ok(())
}

pub fn tests() -> Vec<Trial> {
    crate::everywhere![
        reductions_and_scans_of_whole_inputs_equal_a_fold,
        reductions_and_scans_start_again_in_each_segment,
        an_operator_of_the_user_s_need_not_commute,
        argmin_and_argmax_find_the_first_of_equals,
        a_nan_is_the_least_and_the_greatest,
        sums_of_floats_are_the_same_in_every_run,
        select_keeps_the_flagged_items_in_order,
        select_sort_and_scan_are_one_graph_whose_lengths_change,
    ]
}
