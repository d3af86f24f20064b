//! Launches any program on bytes through the public API, with a margin around every buffer.

use bytemuck::{Pod, Zeroable};
use gpu_wgsl::{Binding, BindingKind, Layout};
use gpulane::{Argument, Buffer, Error, Grid, Kernel, Result, Scalar, SliceMut, Stream};

const MARGIN: usize = 256;
const UNTOUCHED: u8 = 0x5C;

/// Where in its buffer each binding starts.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    Aligned,
    /// One scalar further on.
    Shifted,
}

/// Stands for the struct that a user would declare.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Bytes<const N: usize>([u8; N]);

impl<const N: usize> Scalar for Bytes<N> {}

/// Evaluates `$body` with `$t` a type of `$size` bytes.
macro_rules! sized {
    ($size:expr, $t:ident => $body:expr) => {
        sized!($size, $t => $body; 2 4 8 12 16 24 32 40 48 60 64 128 160 192 224 512 2048 6144 12288 3072)
    };
    ($size:expr, $t:ident => $body:expr; $($n:literal)*) => {
        match $size {
            $($n => {
                type $t = Bytes<$n>;
                Box::new($body) as Box<dyn Argument>
            })*
            other => return Err(Error::other(format!("add {other} to the sizes in `sized!`"))),
        }
    };
}

fn storage<'a>(binding: &Binding, slice: SliceMut<'a, u8>) -> Result<Box<dyn Argument + 'a>> {
    let layout = Layout::of(binding);
    let unit = match layout.runtime_array() {
        Some(array) if layout.size() == 0 => array.stride(),
        Some(_) => layout.scalar_alignment(),
        None => layout.size(),
    };
    Ok(sized!(unit, T => slice.cast::<T>()?))
}

/// Gives the bytes of every argument after the run, or an error if a margin was written.
pub fn launch(
    stream: &Stream,
    kernel: &Kernel,
    groups: [u32; 3],
    data: &[Vec<u8>],
    placement: Placement,
) -> Result<Vec<Vec<u8>>> {
    let bindings = kernel
        .code()
        .wgsl
        .as_ref()
        .expect("it is a WGSL kernel")
        .bindings();
    let mut buffers: Vec<(Buffer<u8>, _)> = Vec::new();
    for (binding, bytes) in bindings.iter().zip(data) {
        let start = MARGIN + placement as usize * Layout::of(binding).scalar_alignment() as usize;
        let padded = [&vec![UNTOUCHED; start], &bytes[..], &[UNTOUCHED; MARGIN]].concat();
        buffers.push((stream.upload(&padded)?, start..start + bytes.len()));
    }
    let mut arguments = Vec::new();
    for ((binding, bytes), (buffer, range)) in bindings.iter().zip(data).zip(&mut buffers) {
        arguments.push(match binding.kind() {
            BindingKind::Uniform => {
                sized!(bytes.len(), T => bytemuck::pod_read_unaligned::<T>(bytes))
            }
            _ => storage(binding, buffer.slice_mut(range.clone())?)?,
        });
    }
    stream.launch(kernel, Grid::groups(groups), arguments)?;

    let mut results = Vec::new();
    for (binding, (buffer, range)) in bindings.iter().zip(buffers) {
        let mut margins = stream.download(&buffer)?.wait()?;
        results.push(margins.drain(range).collect());
        if margins.iter().any(|&byte| byte != UNTOUCHED) {
            return Err(Error::other(format!(
                "the kernel wrote outside `{}`",
                binding.name()
            )));
        }
    }
    Ok(results)
}
