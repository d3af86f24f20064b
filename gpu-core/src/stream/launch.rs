//! Kernel launches.

use smallvec::SmallVec;

use crate::backend::{Arg, Launch, Op, Origin, ParameterKind};
use crate::error::error;
use crate::kernel::argument::{Data, Passed};
use crate::{Arguments, Grid, Kernel, Result, Stream};

impl Stream {
    /// Runs `kernel` over `grid`.
    ///
    /// `args` is a tuple with one entry for each parameter: a value, `&` a buffer or a slice that
    /// the kernel reads, or `&mut` one that it may write. The first launch on a device also
    /// compiles and loads the kernel, unless [`Kernel::load`] has.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the arguments do not match the kernel's signature.
    #[track_caller]
    #[inline]
    pub fn launch(&self, kernel: &Kernel, grid: Grid, args: impl Arguments) -> Result<()> {
        let origin = Origin::caller();
        if !kernel.is_checked() {
            return Err(error!(
                InvalidArgument,
                "{kernel} was declared with `declare_unchecked`; launch it with `unsafe` `launch_unchecked`"
            ));
        }
        // SAFETY: a checked kernel stays inside any arguments that pass its signature.
        args.with(|args| unsafe { self.launch_passed(kernel, grid, args, origin) })
    }

    /// Like [`launch`](Self::launch), for a native kernel whose bounds depend on its data.
    ///
    /// # Safety
    ///
    /// With these arguments, and the contents that they have when it runs, the kernel touches only
    /// its buffer arguments, and writes only those that it declares as written.
    #[track_caller]
    #[inline]
    pub unsafe fn launch_unchecked(
        &self,
        kernel: &Kernel,
        grid: Grid,
        args: impl Arguments,
    ) -> Result<()> {
        let origin = Origin::caller();
        // SAFETY: this is what the caller promises.
        args.with(|args| unsafe { self.launch_passed(kernel, grid, args, origin) })
    }

    /// # Safety
    ///
    /// If `passed` matches the kernel's signature, the kernel stays inside it.
    unsafe fn launch_passed(
        &self,
        kernel: &Kernel,
        grid: Grid,
        passed: &[Passed<'_>],
        origin: Origin,
    ) -> Result<()> {
        let device = self.device();
        kernel.check_arguments(passed)?;
        let mut args = SmallVec::<[Arg<'_>; 8]>::new();
        let mut uses = SmallVec::<[_; 8]>::new();
        for (passed, parameter) in passed.iter().zip(&kernel.code().parameters) {
            match (passed.data, parameter.kind) {
                (Data::Buffer(view, _), ParameterKind::Buffer(access)) => {
                    self.check_local(&view, kernel.label())?;
                    let limit = device.info().limits.binding_bytes;
                    if view.len as u64 > limit {
                        return Err(error!(
                            Unsupported,
                            "`{}` of {kernel} has {} bytes, but {device} binds at most {limit}; launch it over slices",
                            parameter.name,
                            view.len,
                        ));
                    }
                    args.push(Arg::Buffer(view.region(), access));
                    uses.push(view.using(access));
                }
                (Data::Value(bytes), _) => args.push(Arg::Value(bytes)),
                (Data::Buffer(..), ParameterKind::Value) => {
                    unreachable!("the signature was checked")
                }
            }
        }
        let loaded = kernel.loaded(device)?;
        let groups = grid.resolve(kernel, loaded.groups)?;
        if groups.contains(&0) {
            return self.skip();
        }
        kernel.check_requirement(groups, passed)?;
        let op = Op::Launch(Launch::new(&loaded.module, groups, &args));
        // SAFETY: the module and buffers are this device's, the grid is not empty, and each buffer
        // is a use with the access that the kernel declares. What it may write was borrowed mutably,
        // so it overlaps nothing else. The caller vouches for the kernel's bounds.
        unsafe { self.submit(&self.request(kernel.label(), origin, &uses), &[op]) }.map(drop)
    }
}
