//! New buffers, and filling them.

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::backend::{Op, Origin};
use crate::memory::slice::View;
use crate::{AsSliceMut, Buffer, DeviceMemory, Result, Stream};

impl Stream {
    /// A buffer of `len` elements with no particular contents. Write it before you read it: the
    /// simulator reports a read of what was never written.
    #[track_caller]
    #[inline]
    pub fn empty<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len)
    }

    /// A buffer of `len` zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.empty(len)?;
        self.fill_bytes(buffer.view(), &[0], Origin::caller())?;
        Ok(buffer)
    }

    /// Sets every element of `to` to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(
        &self,
        mut to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        value: T,
    ) -> Result<()> {
        self.fill_bytes(
            to.as_slice_mut().view,
            bytemuck::bytes_of(&value),
            Origin::caller(),
        )
    }

    fn fill_bytes(&self, to: View<'_>, value: &[u8], origin: Origin) -> Result<()> {
        self.check_local(&to, "fill")?;
        if to.len == 0 {
            return self.skip();
        }
        let repeats = |period: &usize| {
            to.phase().is_multiple_of(*period)
                && value.len().is_multiple_of(*period)
                && value[*period..] == value[..value.len() - period]
        };
        let seed;
        let mut ops = SmallVec::<[Op<'_>; 1]>::new();
        if let Some(period) = [4, 2, 1].into_iter().find(repeats) {
            ops.push(Op::Fill {
                pattern: &value[..period],
                to: to.region(),
            });
        } else {
            // No backend repeats a longer pattern, so write some elements and keep doubling them.
            seed = value.repeat((4096 / value.len()).clamp(1, to.len / value.len()));
            ops.push(Op::Write {
                data: &seed,
                to: to.part(0, seed.len()).region(),
            });
            let mut filled = seed.len();
            while filled < to.len {
                let len = filled.min(to.len - filled);
                ops.push(Op::Copy {
                    from: to.part(0, len).region(),
                    to: to.part(filled, len).region(),
                });
                filled += len;
            }
        }
        // SAFETY: all regions are non-empty parts of `to`, which is on this device and is the one
        // use. A pattern divides the offset and the length, and each copy reads below what it writes.
        unsafe { self.submit(&self.submission("fill", &origin, &[to.overwrite()]), &ops) }.map(drop)
    }
}
