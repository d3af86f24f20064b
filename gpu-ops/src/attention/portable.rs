//! Attention in WGSL: the launches of `attention.wgsl`.

use gpu_core::{Grid, Kernel, Result, SliceMut, Stream};

use super::problem::{Backward, Inputs, Problem};
use crate::Float;
use crate::kernels::Kernels;
use crate::wgsl::{self, Tensor};

/// Each writes one tensor, so that the three gradients may share a buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    Forward,
    Queries,
    Keys,
    Values,
}

impl Pass {
    fn kernel<T: Float>(self, inputs: &Inputs<'_, T>) -> Result<Kernel> {
        static KERNELS: Kernels<(Pass, [Tensor; 8], [u32; 2])> = Kernels::new();
        let in_fours = inputs.runs_in(4);
        let [q, k, v, out, d_out] =
            ["q", "k", "v", "out", "d_out"].map(|name| Tensor::read::<T>(name, in_fours));
        let tensors = [
            q,
            k,
            v,
            out,
            d_out,
            Tensor::read::<f32>("log_sums", false),
            Tensor::written::<f32>("rows", false),
            Tensor::written::<T>("result", in_fours),
        ];
        let Problem { size, causal, .. } = inputs.problem;
        KERNELS.get((self, tensors, [size, causal]), |_| {
            let entry =
                ["attention", "attention_dq", "attention_dk", "attention_dv"][self as usize];
            let source = wgsl::source(include_str!("attention.wgsl"), 1, &tensors);
            Kernel::wgsl_with(
                &source,
                entry,
                &[("SIZE", size.into()), ("CAUSAL", causal.into())],
            )
        })
    }

    /// A workgroup for each 32 tokens and each 64 elements of each head that the pass owns.
    fn grid(self, p: &Problem) -> Grid {
        let (heads, tokens) = match self {
            Self::Forward | Self::Queries => (p.heads, p.queries),
            Self::Keys | Self::Values => (p.key_heads(), p.keys),
        };
        Grid::groups([
            tokens.div_ceil(32),
            p.batch * heads,
            p.size.div_ceil(64).max(1),
        ])
    }
}

#[track_caller]
pub(super) fn forward<T: Float>(
    stream: &Stream,
    inputs: Inputs<'_, T>,
    out: SliceMut<'_, T>,
    log_sums: SliceMut<'_, f32>,
) -> Result<()> {
    let Inputs {
        problem,
        qkv: [q, k, v],
        ..
    } = inputs;
    let (kernel, grid) = (Pass::Forward.kernel(&inputs)?, Pass::Forward.grid(&problem));
    let unused = q.slice(..0)?;
    stream.launch(
        &kernel,
        grid,
        (
            problem,
            q,
            k,
            v,
            unused,
            unused,
            &stream.empty::<f32>(0)?,
            log_sums,
            out,
        ),
    )
}

#[track_caller]
pub(super) fn backward<T: Float>(stream: &Stream, mut call: Backward<'_, T>) -> Result<()> {
    let Backward {
        inputs,
        out,
        d_out,
        log_sums,
        ..
    } = call;
    let Inputs {
        problem: p,
        qkv: [q, k, v],
        ..
    } = inputs;
    let mut means = stream.empty::<f32>(log_sums.len())?;
    // Of the eight products that the passes do, three only repeat others.
    let passes = [
        (Pass::Queries, 3, [4, 2]),
        (Pass::Keys, 1, [2, 3]),
        (Pass::Values, 1, [2, 2]),
    ];
    for (which, (pass, products, tensors)) in passes.into_iter().enumerate() {
        let _declared = p.workload::<T>(products, tensors).enter();
        let arguments = (
            p,
            q,
            k,
            v,
            out,
            d_out,
            log_sums,
            &mut means,
            call.gradient(which)?,
        );
        stream.launch(&pass.kernel(&inputs)?, pass.grid(&p), arguments)?;
    }
    Ok(())
}
