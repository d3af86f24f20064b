//! Attention, forward and backward.

use std::collections::HashMap;

use gpulane::ops::{self, Attention, Float, Gradients, Heads, HeadsMut};
use gpulane::{
    AsSliceMut, Capability, DeviceKind, ErrorKind, NumberType, Result, Stream, WgslFeature, bf16,
    f16,
};
use libtest_mimic::Trial;
use proptest::prelude::RngExt;

use crate::harness::{assert_error, needing, seeded, test, tests};
use crate::tensor::{Tensor, epsilon, indices};
use crate::{everywhere, simulated};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![shapes_that_do_not_fit_are_named_and_nothing_is_queued];
    trials.extend(everywhere(
        "attention::odd_tiny_and_empty_shapes_agree_with_f64",
        edges,
    ));
    trials.extend(everywhere(
        "attention::random_shapes_in_f16_agree_with_f64",
        random_shapes::<f16>,
    ));
    trials.extend(everywhere(
        "attention::random_shapes_in_bf16_agree_with_f64",
        random_shapes::<bf16>,
    ));
    trials.extend(everywhere(
        "attention::random_shapes_in_f32_agree_with_f64",
        random_shapes::<f32>,
    ));
    trials.extend(everywhere(
        "attention::packed_heads_give_the_bits_of_separate_ones",
        packed,
    ));
    let has_nvrtc = gpulane::cuda::libraries::nvrtc().is_ok();
    trials.push(needing(
        test(
            "attention::the_cuda_compiles_for_ampere_and_hopper",
            compiles,
        ),
        "NVRTC",
        has_nvrtc,
    ));
    trials
}

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    queries: usize,
    keys: usize,
    key_heads: usize,
    group: usize,
    size: usize,
    causal: bool,
    scale: f32,
    /// Whether the heads nest outside the tokens.
    heads_first: bool,
    padding: usize,
}

const PLAIN: Case = Case {
    batch: 1,
    queries: 3,
    keys: 5,
    key_heads: 1,
    group: 1,
    size: 6,
    causal: true,
    scale: 0.4,
    heads_first: false,
    padding: 0,
};

/// Results by their tensor's name and their index. Those that are missing are zero.
type Expected = HashMap<(&'static str, [usize; 3]), Vec<f64>>;

impl Case {
    fn reference<T: Float>(self, [q, k, v, d_out]: &[Tensor<T, 4>; 4]) -> Expected {
        let (mut expected, scale) = (Expected::new(), f64::from(self.scale));
        let mut add = |name, at, factor: f64, vector: &[f64]| {
            let sums = expected
                .entry((name, at))
                .or_insert(vec![0.0; vector.len()]);
            sums.iter_mut()
                .zip(vector)
                .for_each(|(sum, x)| *sum += factor * x);
        };
        let vector = |tensor: &Tensor<T, 4>, [a, b, c]: [usize; 3]| {
            Vec::from_iter((0..self.size).map(|d| tensor.at([a, b, c, d])))
        };
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for at @ [sequence, query, head] in
            indices([self.batch, self.queries, self.key_heads * self.group])
        {
            let later = if self.causal {
                self.queries - 1 - query
            } else {
                0
            };
            let seen =
                (0..self.keys.saturating_sub(later)).map(|key| [sequence, key, head / self.group]);
            let seen = Vec::from_iter(seen.map(|key| (key, vector(k, key), vector(v, key))));
            let (q, d_out) = (vector(q, at), vector(d_out, at));
            let powers = Vec::from_iter(seen.iter().map(|(_, k, _)| (scale * dot(&q, k)).exp()));
            let total: f64 = powers.iter().sum();
            let mean: f64 = seen
                .iter()
                .zip(&powers)
                .map(|((_, _, v), power)| power / total * dot(&d_out, v))
                .sum();
            add("log_sums", at, 1.0, &[total.ln()]);
            for ((key, k, v), power) in seen.iter().zip(powers) {
                let (weight, d_score) = (
                    power / total,
                    scale * power / total * (dot(&d_out, v) - mean),
                );
                add("out", at, weight, v);
                add("dv", *key, weight, &d_out);
                add("dq", at, d_score, k);
                add("dk", *key, d_score, &q);
            }
        }
        expected
    }

    fn check<T: Float<Sum = f32>>(self, s: &Stream) -> Result<()> {
        let Self {
            batch,
            queries,
            size,
            ..
        } = self;
        let heads = self.key_heads * self.group;
        let [like_q, like_k] = [
            [batch, queries, heads, size],
            [batch, self.keys, self.key_heads, size],
        ];
        let (random, order) = (
            &mut seeded(1),
            if self.heads_first {
                [0, 2, 1, 3]
            } else {
                [0, 1, 2, 3]
            },
        );
        let shapes = [like_q, like_k, like_k, like_q];
        let mut four = || {
            shapes.map(|shape| Tensor::<T, 4>::new(s, random, shape, order, self.padding).unwrap())
        };
        let (inputs, mut results) = (four(), four());
        let strides = |tensor: &Tensor<T, 4>| [0, 1, 2].map(|axis| tensor.strides[axis]);
        let [q, k, v, d_out] = [0, 1, 2, 3]
            .map(|at| Heads::new(inputs[at].slice(), shapes[at]).strides(strides(&inputs[at])));
        let [dq, dk, dv, out] = &mut results;
        let [q_strides, k_strides] = [strides(dq), strides(dk)];

        let attention = Attention::new().causal(self.causal).scale(self.scale);
        let mut log_sums = s.empty::<f32>(batch * heads * queries)?;
        attention.forward(
            s,
            [q, k, v],
            HeadsMut::new(out.slice_mut(), like_q).strides(q_strides),
            &mut log_sums,
        )?;
        let gradients = [
            (dq, like_q, q_strides),
            (dk, like_k, k_strides),
            (dv, like_k, k_strides),
        ]
        .map(|(tensor, shape, strides)| HeadsMut::new(tensor.slice_mut(), shape).strides(strides));
        let out = Heads::new(out.slice(), like_q).strides(q_strides);
        attention.backward(
            s,
            [q, k, v],
            out,
            &log_sums,
            d_out,
            Gradients::Separate(gradients),
        )?;

        let expected = self.reference(&inputs);
        for (name, tensor) in ["dq", "dk", "dv", "out"]
            .into_iter()
            .zip(&mut results)
            .rev()
        {
            let values = expected
                .iter()
                .filter(|(key, _)| key.0 == name)
                .flat_map(|(_, vector)| vector);
            let tolerance = (3.0 * epsilon::<T>()).max(1e-5)
                * f64::from(self.scale.max(1.0))
                * values.fold(1.0, |most, x| x.abs().max(most));
            tensor.assert_is(
                s,
                &format!("{name} in {}, {self:?}", T::TYPE),
                |_, [a, b, c, d]| {
                    (
                        expected
                            .get(&(name, [a, b, c]))
                            .map_or(0.0, |vector| vector[d]),
                        tolerance,
                    )
                },
            )?;
        }
        for ([sequence, head, query], found) in
            indices([batch, heads, queries]).zip(s.download(&log_sums)?.wait()?)
        {
            let (found, expected) = (
                f64::from(found),
                expected[&("log_sums", [sequence, query, head])][0],
            );
            assert!(
                (found - expected).abs() < 1e-4 || found.max(expected) < -1e38,
                "{found} is not {expected}: {self:?}"
            );
        }
        Ok(())
    }
}

fn edges(s: &Stream) -> Result<()> {
    for case in [
        Case { batch: 0, ..PLAIN },
        Case {
            queries: 0,
            ..PLAIN
        },
        Case { keys: 0, ..PLAIN },
        Case {
            key_heads: 0,
            ..PLAIN
        },
        Case { size: 0, ..PLAIN },
        Case {
            queries: 1,
            keys: 1,
            size: 1,
            causal: false,
            ..PLAIN
        },
        Case {
            queries: 7,
            keys: 2,
            padding: 1,
            ..PLAIN
        },
        Case {
            size: 131,
            scale: 0.1,
            ..PLAIN
        },
        Case {
            scale: 30.0,
            ..PLAIN
        },
    ] {
        case.check::<bf16>(s)?;
    }
    Ok(())
}

fn random_shapes<T: Float<Sum = f32>>(s: &Stream) -> Result<()> {
    // On a GPU the lengths cross several tiles of every kernel.
    let (count, longest, sizes): (_, _, &[usize]) = match s.device().info().kind {
        DeviceKind::Gpu if size_of::<T>() == 2 => (16, 220, &[8, 33, 64, 64, 72, 128]),
        // In WGSL each size of head is compiled anew.
        DeviceKind::Gpu => (4, 220, &[33, 72]),
        DeviceKind::Software => (1, 70, &[40, 68]),
        _ => (1, 40, &[12]),
    };
    let mut random = seeded(T::TYPE as u8);
    let mut case = || {
        let (queries, size) = (
            random.random_range(longest / 2..longest),
            sizes[random.random_range(0..sizes.len())],
        );
        Case {
            batch: random.random_range(1..3),
            queries,
            keys: if random.random() {
                queries
            } else {
                random.random_range(1..longest)
            },
            key_heads: random.random_range(1..3),
            group: random.random_range(1..3),
            size,
            causal: random.random_ratio(2, 3),
            scale: 2.0 / (size as f32).sqrt(),
            heads_first: random.random(),
            padding: [0, 0, 8, 3][random.random_range(0..4)],
        }
    };
    if T::TYPE == NumberType::F16
        && !s
            .device()
            .supports(Capability::WgslFeature(WgslFeature::F16))
    {
        assert_error(case().check::<T>(s), ErrorKind::Unsupported, &["f16"]);
        return Ok(());
    }
    (0..count).try_for_each(|_| case().check::<T>(s))
}

fn packed(s: &Stream) -> Result<()> {
    let shape @ [batch, tokens, heads, size] = [2, 5, 2, 8];
    let (width, len) = (heads * size, batch * tokens * heads * size);
    let qkv = Tensor::<bf16, 1>::new(s, &mut seeded(3), [3 * len], [0], 0)?;
    let (packed, attention) = (Heads::packed(qkv.slice(), shape), Attention::new());
    let strides = [3 * tokens * width, 3 * width, size];
    let by_hand = [0, 1, 2]
        .map(|at| Heads::new(qkv.slice().slice(at * width..).unwrap(), shape).strides(strides));

    let (mut out, mut again, mut log_sums) = (s.empty(len)?, s.empty(len)?, s.empty(len / size)?);
    attention.forward(s, packed, HeadsMut::new(&mut out, shape), &mut log_sums)?;
    ops::attention(s, by_hand, HeadsMut::new(&mut again, shape))?;
    assert_eq!(s.download(&out)?.wait()?, s.download(&again)?.wait()?);

    let (out, mut together, mut apart) = (
        Heads::new(&out, shape),
        s.empty(3 * len)?,
        s.empty(3 * len)?,
    );
    let thirds = apart.disjoint_mut([0..len, len..2 * len, 2 * len..3 * len])?;
    for gradients in [
        Gradients::Packed(together.as_slice_mut()),
        Gradients::Separate(thirds.map(|it| HeadsMut::new(it, shape))),
    ] {
        attention.backward(s, packed, out, &log_sums, out, gradients)?;
    }
    let (together, apart) = (s.download(&together)?.wait()?, s.download(&apart)?.wait()?);
    let unpacked = (0..3).flat_map(|third| together.chunks(width).skip(third).step_by(3).flatten());
    assert!(unpacked.eq(&apart) && apart.iter().any(|&x| x != bf16::ZERO));
    Ok(())
}

fn shapes_that_do_not_fit_are_named_and_nothing_is_queued() -> Result<()> {
    let (s, shape) = (simulated()?, [1, 3, 2, 4]);
    let (x, mut y) = (s.upload(&[1.0f32; 48])?, s.upload(&[7.0f32; 48])?);
    let (heads, plain) = (|shape| Heads::new(&x, shape), Attention::new());
    let (q, dense) = (heads(shape), [24, 8, 4]);
    for (attention, [k, v], strides, why) in [
        (
            plain,
            [heads([1, 3, 2, 5]); 2],
            dense,
            "q (1 × 3 × 2 × 4) and k (1 × 3 × 2 × 5)",
        ),
        (plain, [heads([2, 3, 2, 4]); 2], dense, "the same batch"),
        (
            plain,
            [heads([1, 3, 3, 4]); 2],
            dense,
            "a multiple of those of k",
        ),
        (
            plain,
            [q, heads([1, 2, 2, 4])],
            dense,
            "v is 1 × 2 × 2 × 4, but must be shaped like k",
        ),
        (
            plain,
            [heads([1, 7, 2, 4]); 2],
            dense,
            "k spans 56 elements, but was given 48",
        ),
        (
            plain,
            [heads([1, usize::MAX, 2, 4]); 2],
            dense,
            "the size of k overflows",
        ),
        (plain, [q; 2], [24, 8, 3], "elements of out would overlap"),
        (plain.scale(f32::NAN), [q; 2], dense, "the scale is NaN"),
    ] {
        let refused = attention.run(&s, [q, k, v], HeadsMut::new(&mut y, shape).strides(strides));
        assert_error(refused, ErrorKind::InvalidArgument, &[why]);
    }
    let endless = heads([1, 1 << 31, 2, 4]).strides([0; 3]);
    let refused = plain.run(&s, [q, endless, endless], HeadsMut::new(&mut y, shape));
    assert_error(refused, ErrorKind::Unsupported, &["split the batch"]);
    for (log_sums, why) in [
        (5, "log_sums has 5 elements, not 6"),
        (6, "dq spans 56 elements"),
    ] {
        let refused = plain.backward(
            &s,
            [q; 3],
            q,
            x.slice(..log_sums)?,
            q,
            Gradients::Packed(y.as_slice_mut()),
        );
        assert_error(refused, ErrorKind::InvalidArgument, &[why]);
    }
    assert_eq!(s.download(&y)?.wait()?, [7.0; 48]);
    Ok(())
}

fn compiles() -> Result<()> {
    let source = include_str!("../../gpu-ops/src/attention/kernels.cu").replace(
        "#include \"tiles.cuh\"",
        include_str!("../../gpu-ops/src/attention/tiles.cuh"),
    );
    for (architecture, aligned) in [("sm_80", "-DALIGNED=0"), ("sm_90a", "-DALIGNED=1")] {
        let options = ["-DBFLOAT=1", "-DPANELS=1", aligned];
        let compiled = gpulane::cuda::compile(&source, "attention_dkv", &options, architecture)?;
        assert!(compiled.image.starts_with(b"\x7fELF"));
    }
    Ok(())
}
