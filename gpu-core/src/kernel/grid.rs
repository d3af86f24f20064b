use crate::error::error;
use crate::{Error, Kernel, Result};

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

    /// The workgroups for `kernel`, of which there may be at most `limit`. `None` if there are none.
    #[inline(always)]
    pub(crate) fn resolve(self, kernel: &Kernel, limit: [u32; 3]) -> Result<Option<[u32; 3]>> {
        let size = kernel.group_size();
        let [x, y, z] = match self.0 {
            Size::Groups([x, y, z]) => [x.into(), y.into(), z.into()],
            Size::Threads([x, y, z]) => [
                groups_for(x, size[0]),
                groups_for(y, size[1]),
                groups_for(z, size[2]),
            ],
        };
        if x == 0 || y == 0 || z == 0 {
            return Ok(None);
        }
        if x > limit[0].into() || y > limit[1].into() || z > limit[2].into() {
            return Err(too_large(kernel, [x, y, z], limit));
        }
        Ok(Some([x as u32, y as u32, z as u32]))
    }
}

/// Avoids a division where it can, since one costs as much as the tracking of a buffer.
#[inline(always)]
fn groups_for(threads: usize, size: u32) -> u64 {
    match threads as u64 {
        threads @ (0 | 1) => threads,
        threads if size.is_power_of_two() => ((threads - 1) >> size.trailing_zeros()) + 1,
        threads => threads.div_ceil(size.into()),
    }
}

#[cold]
fn too_large(kernel: &Kernel, groups: [u64; 3], limit: [u32; 3]) -> Error {
    let axis = (0..3)
        .find(|&axis| groups[axis] > limit[axis].into())
        .unwrap_or(0);
    let (name, groups, limit) = (['x', 'y', 'z'][axis], groups[axis], limit[axis]);
    let threads = (u64::from(limit) + 1) * u64::from(kernel.group_size()[axis]);
    let why = if kernel.code().wgsl.is_some() && threads >= 1 << 32 {
        ", as WGSL's limit is 2^32 threads"
    } else {
        ""
    };
    error!(
        Unsupported,
        "{kernel} would run {groups} workgroups along {name}, but the limit is {limit}{why}; use another axis too"
    )
}
