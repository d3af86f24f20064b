use crate::error::error;
use crate::{Kernel, Result};

/// How many threads a launch runs. A grid with none does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid(Size);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Size {
    Threads([usize; 3]),
    Groups([u32; 3]),
}

impl Grid {
    /// At least `x` threads, rounded up to whole workgroups. The kernel skips the extra ones.
    pub const fn threads(x: usize) -> Self {
        Self::threads_3d(x, 1, 1)
    }

    /// At least `x` by `y` threads, rounded up to whole workgroups.
    pub const fn threads_2d(x: usize, y: usize) -> Self {
        Self::threads_3d(x, y, 1)
    }

    /// At least `x` by `y` by `z` threads, rounded up to whole workgroups.
    pub const fn threads_3d(x: usize, y: usize, z: usize) -> Self {
        Self(Size::Threads([x, y, z]))
    }

    /// This many workgroups along x, y and z.
    pub const fn groups(groups: [u32; 3]) -> Self {
        Self(Size::Groups(groups))
    }

    /// The workgroups for `kernel`, on a device that takes at most `limit`.
    #[inline]
    pub(crate) fn resolve(self, kernel: &Kernel, limit: [u32; 3]) -> Result<[u32; 3]> {
        let size = kernel.group_size();
        let groups: [u64; 3] = match self.0 {
            Size::Groups(groups) => groups.map(u64::from),
            Size::Threads(threads) => std::array::from_fn(|axis| {
                let (threads, size) = (threads[axis] as u64, u64::from(size[axis]));
                // A division costs as much as the tracking of a buffer.
                if size.is_power_of_two() {
                    (threads >> size.ilog2()) + u64::from(threads & (size - 1) != 0)
                } else {
                    threads.div_ceil(size)
                }
            }),
        };
        if groups.contains(&0) {
            return Ok([0; 3]);
        }
        for axis in 0..3 {
            let (name, groups, limit) = (['x', 'y', 'z'][axis], groups[axis], limit[axis]);
            if groups > u64::from(limit) {
                return Err(error!(
                    Unsupported,
                    "{kernel} would run {groups} workgroups along {name}, but the limit is {limit}; use another axis too"
                ));
            }
            if kernel.code().wgsl.is_some() && groups * u64::from(size[axis]) > 1 << 32 {
                return Err(error!(
                    Unsupported,
                    "{kernel} would run more threads along {name} than WGSL's limit of 2^32; use another axis too"
                ));
            }
        }
        Ok(groups.map(|groups| groups as u32))
    }
}
