//! The kernels that the tests launch.

use gpu_core::{Kernel, NativeKernel, Result, Simulation};

pub fn declare(declaration: NativeKernel) -> Kernel {
    // SAFETY: these kernels reach only the simulator, which never runs native code.
    unsafe { declaration.declare() }.unwrap()
}

/// A kernel that reads `x` and writes `y`, in whatever way `closure` says.
pub fn x_to_y(
    name: &str,
    closure: impl Fn(&Simulation<'_>) -> Result<()> + Send + Sync + 'static,
) -> Kernel {
    declare(
        NativeKernel::cuda("", name)
            .reads::<u32>("x")
            .writes::<u32>("y")
            .simulate(closure),
    )
}

/// Sets `y` to twice `x`.
pub fn double() -> Kernel {
    x_to_y("double", |launch| {
        let pairs = launch
            .write::<u32>("y")?
            .iter_mut()
            .zip(launch.read::<u32>("x")?);
        pairs.for_each(|(y, x)| *y = 2 * x);
        Ok(())
    })
}

/// A kernel with no buffers, which calls `effect` when it runs.
pub fn effect(name: &str, effect: impl Fn() + Send + Sync + 'static) -> Kernel {
    declare(NativeKernel::cuda("", name).simulate(move |_| {
        effect();
        Ok(())
    }))
}

/// A WGSL kernel that reads `x` and writes `y`, with `i` as the invocation's index.
pub fn wgsl(body: &str) -> Kernel {
    let source = format!(
        "@group(0) @binding(0) var<storage, read> x: array<u32>;
         @group(0) @binding(1) var<storage, read_write> y: array<u32>;
         @compute @workgroup_size(4)
         fn main(@builtin(global_invocation_id) id: vec3<u32>) {{ let i = id.x; {body} }}"
    );
    Kernel::wgsl(&source, "main").unwrap()
}
