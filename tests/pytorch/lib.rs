//! A C library through which `exchange.py` passes tensors between PyTorch and gpulane.
//!
//! Its kernel is slow, so that a missing wait or an early deleter gives a wrong value.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::{NonNull, null, without_provenance_mut};
use std::sync::{Arc, LazyLock};

use gpulane::dlpack::Tensor;
use gpulane::{Buffer, Error, Grid, Kernel, Result, Stream};

const SLOW_ADD: &str = "
    @group(0) @binding(0) var<uniform> rounds: u32;
    @group(0) @binding(1) var<uniform> amount: f32;
    @group(0) @binding(2) var<storage, read_write> x: array<f32>;

    @compute @workgroup_size(64)
    fn slow_add(@builtin(global_invocation_id) id: vec3<u32>) {
        var h = id.x | 1u;
        for (var round = 0u; round < rounds; round++) { h ^= h << 13u; h ^= h >> 17u; h ^= h << 5u; }
        if id.x < arrayLength(&x) && h != 0u { x[id.x] += amount; }
    }";

struct Library {
    stream: Stream,
    slow_add: Kernel,
}

impl Library {
    fn add(&self, x: &mut Buffer<f32>, amount: f32, rounds: u32) -> Result<()> {
        let grid = Grid::threads(x.len());
        self.stream
            .launch(&self.slow_add, grid, (rounds, amount, x))
    }

    /// # Safety
    ///
    /// `handle` is a stream of PyTorch's, which never destroys them, or the default stream.
    unsafe fn theirs(&self, handle: usize) -> Result<Stream> {
        let (device, handle) = (self.stream.device(), without_provenance_mut(handle));
        // SAFETY: this is what the caller promises.
        Ok(unsafe { device.adopt_stream("pytorch", handle, ()) }?)
    }

    fn address(&self, x: &Buffer<f32>) -> Result<usize> {
        // SAFETY: the closure queues nothing.
        unsafe {
            self.stream
                .external((x,), |raw| Ok(raw.pointer::<f32>(0)?.addr()))
        }
    }
}

/// Gives null, or the error's text, which lasts until this thread's next error.
fn call(body: impl FnOnce(&Library) -> Result<()>) -> *const c_char {
    static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
        let stream = gpulane::cuda::devices()?[0].stream("gpulane")?;
        let slow_add = Kernel::wgsl(SLOW_ADD, "slow_add")?;
        slow_add.load(stream.device())?;
        Ok(Library { stream, slow_add })
    });
    thread_local!(static ERROR: RefCell<CString> = RefCell::default());
    let Err(error) = LIBRARY.as_ref().map_err(Error::clone).and_then(body) else {
        return null();
    };
    ERROR.set(CString::new(format!("{error:?}")).unwrap_or_default());
    ERROR.with_borrow(|text| text.as_ptr())
}

/// The handle of the library's stream, for `__dlpack__`.
#[unsafe(no_mangle)]
pub extern "C" fn stream_handle(handle: &mut usize) -> *const c_char {
    call(|library| {
        // SAFETY: the closure queues nothing.
        *handle = unsafe { library.stream.external((), |raw| raw.stream()) }?.addr();
        Ok(())
    })
}

/// Waits for the library's stream if `wait`, and counts the buffers that are alive.
#[unsafe(no_mangle)]
pub extern "C" fn live_buffers(wait: bool, count: &mut usize) -> *const c_char {
    call(|library| {
        if wait {
            library.stream.sync()?;
        }
        *count = library.stream.device().live_buffers().len();
        Ok(())
    })
}

/// Adds to a tensor in place, and gives the address at which gpulane saw it. If `then` is a stream, its
/// later work sees the result.
///
/// # Safety
///
/// `managed` is the tensor of a capsule that was made for the library's stream, and is used up.
/// `then` is null or points to a stream of PyTorch's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn add_in_place(
    managed: NonNull<c_void>,
    versioned: bool,
    amount: f32,
    rounds: u32,
    then: Option<&usize>,
    address: &mut usize,
) -> *const c_char {
    // SAFETY: this is what the caller promises, and the closure of `external` queues nothing.
    call(|library| unsafe {
        let tensor = if versioned {
            Tensor::from_raw(managed)
        } else {
            Tensor::from_raw_legacy(managed)
        };
        let mut x = library.stream.import(tensor?)?;
        *address = library.address(&x)?;
        library.add(&mut x, amount, rounds)?;
        match then {
            Some(&handle) => library.theirs(handle)?.external((&mut x,), |_| Ok(())),
            None => Ok(()),
        }
    })
}

/// What `make` is asked for.
#[derive(Debug)]
#[repr(C)]
pub struct Order {
    shape: [usize; 2],
    consumer: usize,
    value: f32,
    rounds: u32,
    versioned: bool,
    read_only: bool,
}

/// Exports a matrix whose elements count up from `value`, and gives its address.
///
/// # Safety
///
/// The consumer is a stream of PyTorch's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn make(
    order: &Order,
    managed: &mut *mut c_void,
    address: &mut usize,
) -> *const c_char {
    call(|library| {
        let counting: Vec<_> = (0..order.shape.iter().product())
            .map(|at: usize| at as f32)
            .collect();
        let mut x = library.stream.upload(&counting)?;
        *address = library.address(&x)?;
        library.add(&mut x, order.value, order.rounds)?;
        // SAFETY: this is what the caller promises.
        let consumer = unsafe { library.theirs(order.consumer) }?;
        let tensor = if order.read_only {
            consumer.export_read_only(Arc::new(x), &order.shape)?
        } else {
            consumer.export(x, &order.shape)?
        };
        let raw = if order.versioned {
            tensor.into_raw()
        } else {
            tensor.into_raw_legacy()?
        };
        *managed = raw.as_ptr();
        Ok(())
    })
}
