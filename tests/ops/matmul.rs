//! Matrix products.

use gpulane::mock::Mock;
use gpulane::ops::{self, Factor, Float, Matmul, Matrix, MatrixMut};
use gpulane::{Capability, DeviceKind, ErrorKind, Result, Stream, Waits, bf16, f16};
use libtest_mimic::Trial;
use proptest::prelude::{Rng, RngExt};

use crate::harness::{assert_error, seeded, tests};
use crate::tensor::{Tensor, epsilon};
use crate::{everywhere, simulated};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        the_simulator_computes_random_products_on_the_host,
        only_the_elements_that_a_product_reads_must_have_been_written,
        shapes_that_do_not_fit_are_named_and_nothing_is_queued,
        a_race_is_reported_with_the_callers_lines,
    ];
    trials.extend(everywhere("matmul::random_shapes_agree_with_f64", |s| {
        let is_quick =
            s.device().backend() == "cuda" && gpulane::cuda::libraries::cublaslt().is_ok();
        random_products(s, if is_quick { 300 } else { 3 })
    }));
    trials.extend(everywhere(
        "matmul::empty_and_deep_shapes_agree_with_f64",
        edges,
    ));
    trials.extend(everywhere(
        "matmul::a_graph_replays_products_with_the_same_bits",
        graph,
    ));
    trials.extend(everywhere(
        "matmul::halves_on_cooperative_matrices_agree_with_f64",
        halves,
    ));
    trials
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch, rows, columns and depth.
    sizes: [usize; 4],
    /// For `a`, `b` and `c`.
    transposed: [bool; 3],
    padding: [usize; 3],
    /// Whether one `b` serves the batch.
    shared: bool,
    alpha: f64,
    beta: f64,
    bias: bool,
    gelu: bool,
}

impl Case {
    fn plain(sizes: [usize; 4]) -> Self {
        Self {
            sizes,
            transposed: [false; 3],
            padding: [0; 3],
            shared: false,
            alpha: 1.0,
            beta: 0.0,
            bias: false,
            gelu: false,
        }
    }

    fn random(random: &mut impl Rng) -> Self {
        let unit = [1, 1, 4, 8][random.random_range(0..4)];
        let mut size = || {
            let most: usize = [2, 9, 40, 70][random.random_range(0..4)];
            random.random_range(1..=most).next_multiple_of(unit)
        };
        let [rows, columns, depth] = [size(), size(), size()];
        Self {
            sizes: [random.random_range(1..3), rows, columns, depth],
            transposed: random.random(),
            padding: [(); 3].map(|()| [0, unit, 3][random.random_range(0..3)]),
            shared: random.random(),
            alpha: [1.0, -0.3][random.random_range(0..2)],
            beta: [0.0, 1.0, 0.7][random.random_range(0..3)],
            bias: random.random(),
            gelu: random.random_ratio(1, 3),
        }
    }

    fn check<T: Factor<U>, U: Float>(self, s: &Stream) -> Result<()> {
        let Self {
            sizes: [batch, rows, columns, depth],
            transposed,
            padding,
            alpha,
            beta,
            ..
        } = self;
        let (random, b_batch) = (&mut seeded(1), if self.shared { 1 } else { batch });
        let order = transposed.map(|transposed| if transposed { [0, 2, 1] } else { [0, 1, 2] });
        let sizes = [
            [batch, rows, depth],
            [b_batch, depth, columns],
            [batch, rows, columns],
        ];
        let a = Tensor::<T, 3>::new(s, random, sizes[0], order[0], padding[0])?;
        let b = Tensor::<T, 3>::new(s, random, sizes[1], order[1], padding[1])?;
        let mut c = Tensor::<U, 3>::new(s, random, sizes[2], order[2], padding[2])?;
        let bias = Tensor::<U, 1>::new(s, random, [columns], [0], padding[0])?;

        macro_rules! view {
            ($view:ident, $at:literal, $tensor:ident.$slice:ident) => {{
                let ([_, outer, inner], strides) = (order[$at], $tensor.strides);
                let view = $view::new($tensor.$slice(), sizes[$at][outer], sizes[$at][inner]);
                let view = view.pitch(strides[outer]).batch(sizes[$at][0], strides[0]);
                if transposed[$at] { view.t() } else { view }
            }};
        }
        let (mut matmul, bias_slice) = (
            Matmul::new().alpha(alpha).beta(beta).gelu(self.gelu),
            bias.slice().slice(..columns)?,
        );
        if self.bias {
            matmul = matmul.bias(&bias_slice);
        }
        matmul.run(
            s,
            view!(Matrix, 0, a.slice),
            view!(Matrix, 1, b.slice),
            view!(MatrixMut, 2, c.slice_mut),
        )?;

        let what = format!("{} into {}, {self:?}", T::TYPE, U::TYPE);
        c.assert_is(s, &what, |c, [matrix, row, column]| {
            let terms = (0..depth)
                .map(|k| alpha * a.at([matrix, row, k]) * b.at([matrix % b_batch, k, column]));
            let (product, size) = terms.fold((0.0, 3.0), |(sum, size), term| {
                (sum + term, size + term.abs())
            });
            let bias = if self.bias { bias.at([column]) } else { 0.0 };
            let parts = [product, beta * c.at([matrix, row, column]), bias];
            // cuBLASLt may round to `U` before it adds the bias. The constant is for subnormal halves.
            let rounding = 2.0 * epsilon::<U>() * (1e-4 + parts.map(f64::abs).iter().sum::<f64>());
            let (x, error) = (
                parts.iter().sum::<f64>(),
                rounding + 8.0 * epsilon::<U::Sum>() * size,
            );
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            match self.gelu {
                true => (0.5 * x * (1.0 + inner.tanh()), 1.5 * error),
                false => (x, error),
            }
        })
    }
}

/// So many cases for each pair of types. A device that lacks a type must say so.
fn random_products(s: &Stream, count: usize) -> Result<()> {
    use gpulane::WgslFeature::{F16, F64, Int16};
    type Check = fn(Case, &Stream) -> Result<()>;
    let checks: [(Check, _); 6] = [
        (Case::check::<f16, f16>, Some(F16)),
        (Case::check::<f16, f32>, Some(F16)),
        (Case::check::<bf16, bf16>, Some(Int16)),
        (Case::check::<bf16, f32>, Some(Int16)),
        (Case::check::<f32, f32>, None),
        (Case::check::<f64, f64>, Some(F64)),
    ];
    let mut random = seeded(2);
    for (check, needs) in checks {
        if needs.is_some_and(|feature| !s.device().supports(Capability::WgslFeature(feature))) {
            assert_error(
                check(Case::plain([1; 4]), s),
                ErrorKind::Unsupported,
                &["lacks"],
            );
            continue;
        }
        (0..count).try_for_each(|_| check(Case::random(&mut random), s))?;
    }
    Ok(())
}

fn the_simulator_computes_random_products_on_the_host() -> Result<()> {
    random_products(&simulated()?, 12)?;
    edges(&simulated()?)
}

fn edges(s: &Stream) -> Result<()> {
    let full = |sizes| Case {
        beta: 0.5,
        bias: true,
        ..Case::plain(sizes)
    };
    for sizes in [
        [0, 2, 3, 5],
        [1, 0, 3, 5],
        [1, 2, 0, 5],
        [2, 3, 5, 0],
        [1; 4],
        [2, 3, 5, 601],
    ] {
        full(sizes).check::<f32, f32>(s)?;
    }
    for depth in [5, 601] {
        let (gelu, alpha) = (true, 40.0);
        Case {
            gelu,
            alpha,
            ..full([2, 3, 5, depth])
        }
        .check::<f32, f32>(s)?;
    }
    Case {
        alpha: 0.0,
        ..full([1, 3, 5, 7])
    }
    .check::<f32, f32>(s)?;
    // These take the large tile, which needs much work: too much for an interpreter.
    if s.device().info().kind != DeviceKind::Simulated {
        Case {
            transposed: [true, false, false],
            ..full([32, 68, 72, 12])
        }
        .check::<bf16, f32>(s)?;
        Case {
            transposed: [false, true, false],
            ..full([32, 65, 67, 5])
        }
        .check::<f32, f32>(s)?;
        full([1, 8, 16, 20_000]).check::<bf16, bf16>(s)?;
    }
    Ok(())
}

/// Every layout, tiles that hang over an edge, and a depth that is cut into parts.
fn halves(s: &Stream) -> Result<()> {
    let case = |sizes, a, b| Case {
        transposed: [a, b, false],
        beta: 0.5,
        bias: true,
        ..Case::plain(sizes)
    };
    case([1, 132, 36, 40], false, false).check::<f16, f16>(s)?;
    case([2, 33, 131, 19], true, true).check::<f16, f32>(s)?;
    case([1, 32, 40, 300], false, true).check::<f16, f16>(s)?;
    case([1, 70, 35, 33], true, false).check::<f16, f16>(s)
}

fn graph(s: &Stream) -> Result<()> {
    let (rows, depth) = (8, 1024);
    let a = Tensor::<f32, 2>::new(s, &mut seeded(3), [rows, depth], [0, 1], 0)?;
    let (a, mut c) = (
        Matrix::new(a.slice(), rows, depth),
        s.empty::<f32>(3 * rows * rows)?,
    );
    let [direct, first, second] = c.disjoint_mut([0..64, 64..128, 128..192])?;
    let square = |s: &Stream, c| ops::matmul(s, a, a.t(), MatrixMut::new(c, rows, rows));
    square(s, direct)?;
    s.replay(&s.capture(|s| square(s, first).and_then(|()| square(s, second)))?)?;
    let c = s.download(&c)?.wait()?;
    assert!(
        c[0] > 100.0 && c[..64] == c[64..128] && c[..64] == c[128..],
        "{c:?}"
    );
    Ok(())
}

fn only_the_elements_that_a_product_reads_must_have_been_written() -> Result<()> {
    // Two rows of two, with a pitch of 8.
    let multiply = |written_rows: [usize; 2], beta: f64| {
        let s = simulated()?;
        let mut buffers = [
            s.empty::<f32>(10)?.named("factor"),
            s.empty(10)?.named("result"),
        ];
        for (buffer, rows) in buffers.iter_mut().zip(written_rows) {
            (0..rows).try_for_each(|row| s.fill(buffer.slice_mut(8 * row..8 * row + 2)?, 1.0))?;
        }
        let [a, c] = &mut buffers;
        let a = Matrix::new(&*a, 2, 2).pitch(8);
        Matmul::new()
            .beta(beta)
            .run(&s, a, a, MatrixMut::new(&mut *c, 2, 2).pitch(8))?;
        s.download(c.slice(8..)?)?.wait()
    };
    assert_eq!(
        (multiply([2, 0], 0.0)?, multiply([2, 2], 1.0)?),
        (vec![2.0; 2], vec![3.0; 2])
    );
    assert_error(multiply([1, 2], 0.0), ErrorKind::Uninitialized, &["factor"]);
    assert_error(multiply([2, 1], 1.0), ErrorKind::Uninitialized, &["result"]);
    Ok(())
}

fn shapes_that_do_not_fit_are_named_and_nothing_is_queued() -> Result<()> {
    let s = simulated()?;
    let (x, mut y) = (s.upload(&[1.0f32; 24])?, s.upload(&[7.0f32; 24])?);
    let matrix = |rows, columns| Matrix::new(&x, rows, columns);
    let (a, b, huge) = (matrix(2, 3), matrix(3, 4), usize::MAX / 2 + 1);
    // The rows, columns, pitch, count and stride of `c`.
    for (a, b, [rows, columns, pitch, count, stride], why) in [
        (
            a,
            b.t(),
            [2, 3, 3, 1, 0],
            "a (2 × 3) by b (4 × 3) into c (2 × 3): a has 3 columns, but b has 4 rows",
        ),
        (a, b, [4, 2, 2, 1, 0], "the product is 2 × 4"),
        (
            a.pitch(2),
            b,
            [2, 4, 4, 1, 0],
            "rows of 3 elements, but a pitch of 2",
        ),
        (
            a,
            b.pitch(11),
            [2, 4, 4, 1, 0],
            "b spans 26 elements, but was given 24",
        ),
        (a, b, [2, 4, 21, 1, 0], "c spans 25 elements"),
        (a.batch(3, 6), b, [2, 4, 4, 2, 8], "(3 of 2 × 3)"),
        (a, b, [2, 4, 4, 2, 7], "elements of c would overlap"),
        (a, b, [2, 4, 4, 2, 0], "elements of c would overlap"),
        (
            matrix(2, huge),
            matrix(huge, 4),
            [2, 4, 4, 1, 0],
            "overflows",
        ),
        (a, b, [2, 4, 4, 3, huge], "the size of c overflows"),
    ] {
        let c = MatrixMut::new(&mut y, rows, columns)
            .pitch(pitch)
            .batch(count, stride);
        assert_error(ops::matmul(&s, a, b, c), ErrorKind::InvalidArgument, &[why]);
    }
    let refused = Matmul::new()
        .bias(&x)
        .run(&s, a, b, MatrixMut::new(&mut y, 2, 4));
    assert_error(
        refused,
        ErrorKind::InvalidArgument,
        &["the bias has 24 elements"],
    );
    let elsewhere = simulated()?.upload(&[1.0f32; 4])?;
    let refused = Matmul::new()
        .bias(&elsewhere)
        .run(&s, a, b, MatrixMut::new(&mut y, 2, 4));
    assert_error(refused, ErrorKind::WrongDevice, &["`bias` is on"]);
    assert_eq!(s.download(&y)?.wait()?, [7.0; 24]);
    Ok(())
}

fn a_race_is_reported_with_the_callers_lines() -> Result<()> {
    for builder in [
        Mock::builder(),
        Mock::builder().without(Capability::NativeKernels),
    ] {
        let device = builder.waits(Waits::Explicit).build().device(0)?;
        let (one, other) = (device.stream("one")?, device.stream("other")?);
        let (x, mut y) = (one.upload(&[1.0f32])?, other.empty::<f32>(1)?);
        let (x, y) = (Matrix::new(&x, 1, 1), MatrixMut::new(&mut y, 1, 1));
        let (raced, line) = (ops::matmul(&other, x, x, y), line!());
        assert_error(
            raced,
            ErrorKind::Race,
            &["`matmul`", &format!("{}:{line}", file!())],
        );
    }
    Ok(())
}
