//! Attention on NVIDIA's tensor cores: the declarations and launches of `kernels.cu`.

use std::sync::LazyLock;

use gpu_core::backend::choice;
use gpu_core::{
    AsSlice, AsSliceMut, Capability, Device, DeviceKind, Grid, Kernel, NativeKernel, NumberType,
    Result, Slice, SliceMut, Stream,
};

use super::problem::{Backward, Inputs, Problem};
use crate::Float;
use crate::kernels::Kernels;
use crate::layout::is_aligned;

pub(super) fn takes<T: Float>(device: &Device, inputs: &Inputs<'_, T>) -> bool {
    size_of::<T>() == 2
        && (1..=128).contains(&inputs.problem.size)
        && device.info().kind == DeviceKind::Gpu
        && device.info().compute_capability >= Some((8, 0))
        && device.supports(Capability::NativeKernels)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    Forward,
    Queries,
    Keys,
}

/// All that a kernel is compiled for. `tiles.cuh` explains the fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Variant {
    pass: Pass,
    element: NumberType,
    panels: u32,
    aligned: bool,
    hopper: bool,
}

impl Variant {
    fn kernel<T: Float>(self) -> Result<Kernel> {
        static KERNELS: Kernels<Variant> = Kernels::new();
        KERNELS.get(self, |_| {
            let (entry, tiles, more_bytes) = match self.pass {
                Pass::Forward => ("attention", 5, 0),
                Pass::Queries => ("attention_dq", 6, 0),
                Pass::Keys => ("attention_dkv", 6, 1024),
            };
            let mut kernel = NativeKernel::cuda(include_str!("kernels.cu"), entry)
                .header("tiles.cuh", include_str!("tiles.cuh"))
                .option(format!(
                    "-DBFLOAT={}",
                    u8::from(self.element == NumberType::Bf16)
                ))
                .option(format!("-DPANELS={}", self.panels))
                .option(format!("-DALIGNED={}", u8::from(self.aligned)))
                .group_size([128, 1, 1])
                .shared_memory(tiles * self.panels * 8192 + more_bytes)
                .value::<Problem>("problem")
                .reads::<T>("q")
                .reads::<T>("k")
                .reads::<T>("v");
            if self.hopper {
                kernel = kernel.architecture("sm_90a");
            }
            kernel = match self.pass {
                Pass::Forward => kernel
                    .writes::<T>("out")
                    .writes::<f32>("log_sums")
                    .with_length(),
                Pass::Queries => (kernel
                    .reads::<T>("out")
                    .reads::<T>("d_out")
                    .reads::<f32>("log_sums"))
                .writes::<[f32; 2]>("rows")
                .writes::<T>("dq"),
                Pass::Keys => (kernel.reads::<T>("d_out").reads::<[f32; 2]>("rows"))
                    .writes::<T>("dk")
                    .writes::<T>("dv")
                    .with_length(),
            };
            // SAFETY: these are the parameters, threads and shared memory that `kernels.cu` states.
            unsafe { kernel.declare_unchecked() }
        })
    }

    /// A block for each 64 tokens of each head that the pass owns.
    fn grid(self, p: &Problem) -> Grid {
        let (heads, tokens) = match self.pass {
            Pass::Forward | Pass::Queries => (p.heads, p.queries),
            Pass::Keys => (p.key_heads(), p.keys),
        };
        Grid::groups([p.batch * heads * tokens.div_ceil(64), 1, 1])
    }
}

/// The variant for a call whose other tensors are `others`.
fn variant<'a, T: Float>(
    pass: Pass,
    device: &Device,
    inputs: &Inputs<'a, T>,
    others: impl IntoIterator<Item = Slice<'a, T>>,
) -> Result<Variant> {
    // With this, a machine with Hopper can test the code of the other architectures.
    static WGMMA: LazyLock<Result<Option<bool>>> =
        LazyLock::new(|| choice("GPULANE_WGMMA", &[("on", true), ("off", false)]));
    Ok(Variant {
        pass,
        element: T::TYPE,
        panels: inputs.problem.size.div_ceil(64),
        aligned: inputs.runs_in(8) && inputs.qkv.into_iter().chain(others).all(is_aligned),
        hopper: device.info().compute_capability == Some((9, 0)) && WGMMA.clone()? != Some(false),
    })
}

#[track_caller]
pub(super) fn forward<T: Float>(
    stream: &Stream,
    inputs: Inputs<'_, T>,
    out: SliceMut<'_, T>,
    log_sums: SliceMut<'_, f32>,
) -> Result<()> {
    let variant = variant(Pass::Forward, stream.device(), &inputs, [out.as_slice()])?;
    let Inputs {
        problem,
        qkv: [q, k, v],
        ..
    } = inputs;
    let (kernel, grid) = (variant.kernel::<T>()?, variant.grid(&problem));
    // SAFETY: with this grid the kernel touches only the elements that `problem` describes, which lie
    // inside the slices and are aligned if the variant says so. `log_sums` is whole or empty.
    unsafe { stream.launch_unchecked(&kernel, grid, (problem, q, k, v, out, log_sums)) }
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
    let others = call
        .gradients
        .iter()
        .map(AsSlice::as_slice)
        .chain([out, d_out]);
    let queries = variant(Pass::Queries, stream.device(), &inputs, others)?;
    let keys = Variant {
        pass: Pass::Keys,
        ..queries
    };
    let (for_queries, for_keys) = (queries.kernel::<T>()?, keys.kernel::<T>()?);
    for_keys.load(stream.device())?;

    let Inputs {
        problem: p,
        qkv: [q, k, v],
        ..
    } = inputs;
    let padded = p.queries.next_multiple_of(64) as usize;
    let mut rows = stream.empty::<[f32; 2]>((p.batch * p.heads) as usize * padded)?;
    let mut no_dv = stream.empty::<T>(0)?;
    // Of the seven products that the two kernels do, two only repeat others.
    let declared = p.workload::<T>(3, [4, 2]).enter();
    let arguments = (
        p,
        q,
        k,
        v,
        out,
        d_out,
        log_sums,
        &mut rows,
        call.gradient(0)?,
    );
    // SAFETY: as in `forward`, and `rows` has an entry for each query of whole tiles.
    unsafe { stream.launch_unchecked(&for_queries, queries.grid(&p), arguments) }?;
    drop(declared);

    let (dk, dv) = match &mut call.gradients[..] {
        [_, dk, dv] => (dk.as_slice_mut(), dv.as_slice_mut()),
        packed => (packed[0].as_slice_mut(), no_dv.as_slice_mut()),
    };
    let _declared = p.workload::<T>(2, [2, 4]).enter();
    // SAFETY: as above. With no `dv`, the strides of that lie inside `dk`.
    unsafe { stream.launch_unchecked(&for_keys, keys.grid(&p), (p, q, k, v, d_out, &rows, dk, dv)) }
}
