//! The fixture of the raw tier.
//!
//! The rig keeps the core's promises on bounds and lifetime. Order is what the cases are about, so
//! each of them orders its own conflicting accesses.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::backend::{
    Access, Arg, Device, Event, Launch, Memory, Module, Op, Origin, Region, Stream,
    StreamDescriptor,
};
use gpu_core::{Capability, DeviceInfo, DeviceKind, Error, Kernel, Result};

use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, Stop};
use crate::host::{Host, lock};
use crate::kernels::{Kernels, runs_kernels, slow_rounds};
use crate::lab::require;
use crate::subject::Opened;

pub(super) struct Rig {
    pub info: DeviceInfo,
    pub host: Host,
    // Before `kept`: memory must last until the backend has gone.
    pub opened: Opened,
    kept: Mutex<Vec<Block>>,
    /// For each device, `slow_fill` once it is loaded.
    slow: Mutex<Vec<Option<Arc<dyn Module>>>>,
}

impl Fixture for Rig {
    fn open(subject: &Subject) -> Check<Self> {
        let opened = subject.instance()?;
        Ok(Self {
            info: opened.devices[0].info(),
            host: Host {
                scheduler: opened.backend.scheduler(),
                patience: subject.patience(),
            },
            slow: Mutex::new(vec![None; opened.devices.len()]),
            opened,
            kept: Mutex::default(),
        })
    }
}

/// Device or pinned memory, with its length.
#[derive(Clone)]
pub(super) struct Block {
    pub memory: Arc<dyn Memory>,
    pub len: usize,
    device: usize,
}

impl Block {
    pub fn all(&self) -> Region<'_> {
        self.at(0..self.len)
    }

    pub fn at(&self, range: Range<usize>) -> Region<'_> {
        assert!(range.start <= range.end && range.end <= self.len);
        Region::new(&self.memory, range)
    }

    fn host_pointer(&self, access: Access) -> Result<*mut u8> {
        self.memory.host_access(0..self.len, access)?;
        let pointer = self.memory.host_pointer();
        Ok(pointer
            .ok_or_else(|| Error::other("pinned memory has no address"))?
            .as_ptr())
    }

    /// The bytes of pinned memory, right now.
    pub fn peek(&self) -> Result<Vec<u8>> {
        // SAFETY: the backend vouches for `len` initialised bytes, and the case has seen the work
        // that writes them complete.
        Ok(
            unsafe { std::slice::from_raw_parts(self.host_pointer(Access::Read)?, self.len) }
                .to_vec(),
        )
    }

    /// Sets the bytes of pinned memory, right now.
    pub fn poke(&self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: as in `peek`, and the case has seen the work that reads them complete too.
        unsafe {
            self.host_pointer(Access::Write)?
                .copy_from(bytes.as_ptr(), self.len)
        };
        Ok(())
    }
}

impl Rig {
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.opened.devices[0]
    }

    pub fn require(&self, capability: Capability) -> Check {
        require(&self.info, capability)
    }

    pub fn require_two_devices(&self) -> Check {
        if self.opened.devices.len() < 2 {
            return Err(Stop::Unsupported("the backend has one device".into()));
        }
        Ok(())
    }

    pub fn queue(&self) -> Result<Queue> {
        self.queue_on(0, &StreamDescriptor::new("raw"))
    }

    pub fn queue_on(&self, device: usize, descriptor: &StreamDescriptor<'_>) -> Result<Queue> {
        Ok(Queue {
            raw: self.opened.devices[device].stream(descriptor)?,
            device,
        })
    }

    pub fn second_device_queue(&self) -> Check<Queue> {
        self.require_two_devices()?;
        Ok(self.queue_on(1, &StreamDescriptor::new("peer"))?)
    }

    fn keep(&self, memory: Arc<dyn Memory>, len: usize, device: usize) -> Block {
        let block = Block {
            memory,
            len,
            device,
        };
        lock(&self.kept).push(block.clone());
        block
    }

    pub fn pinned(&self, bytes: &[u8]) -> Result<Block> {
        let block = self.keep(self.device().allocate_pinned(bytes.len())?, bytes.len(), 0);
        block.poke(bytes)?;
        Ok(block)
    }

    /// Device memory that has never been written.
    pub fn blank_on(&self, device: usize, len: usize) -> Result<Block> {
        Ok(self.keep(self.opened.devices[device].allocate(len)?, len, device))
    }

    /// Device memory that holds `bytes` when this returns.
    pub fn memory(&self, bytes: &[u8]) -> Result<Block> {
        self.memory_on(0, bytes)
    }

    pub fn memory_on(&self, device: usize, bytes: &[u8]) -> Result<Block> {
        let block = self.blank_on(device, bytes.len())?;
        let queue = self.queue_on(device, &StreamDescriptor::new("set up"))?;
        queue.copy(self.pinned(bytes)?.all(), block.all())?;
        queue.sync()?;
        Ok(block)
    }

    pub fn words(&self, words: &[u32]) -> Result<Block> {
        self.memory(bytemuck::cast_slice(words))
    }

    /// What device memory holds at the end of `queue`.
    pub fn contents(&self, queue: &Queue, block: &Block) -> Result<Vec<u8>> {
        assert_eq!(queue.device, block.device);
        let out = self.pinned(&vec![0xee; block.len])?;
        queue.copy(block.all(), out.all())?;
        queue.sync()?;
        out.peek()
    }

    pub fn words_of(&self, queue: &Queue, block: &Block) -> Result<Vec<u32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.contents(queue, block)?))
    }

    pub fn kernels(&self) -> Check<Kernels> {
        Kernels::new(&self.info)
    }

    pub fn load(&self, kernel: &Kernel) -> Result<Arc<dyn Module>> {
        // SAFETY: the code is a kernel's own.
        unsafe { self.device().load(kernel.code()) }
    }

    /// The tier's gate: work that keeps `queue` busy for far longer than a call takes, so that
    /// whatever is not ordered after it gets ahead.
    ///
    /// It cannot wait for the host, as a backend may run each operation on the spot, and it cannot
    /// spin, as that can hang a GPU. A case allocates first, since allocating may wait for the device.
    pub fn stall(&self, queue: &Queue) -> Check {
        let device = &self.opened.devices[queue.device];
        if !runs_kernels(&self.info) {
            let (len, fills) = if self.info.kind == DeviceKind::Gpu {
                (64 << 20, 100)
            } else {
                (4096, 4)
            };
            let ballast = self.blank_on(queue.device, len)?;
            return Ok((0..fills).try_for_each(|round| queue.fill(&[round], ballast.all()))?);
        }
        let loaded = lock(&self.slow)[queue.device].clone();
        let module = match loaded {
            Some(module) => module,
            None => {
                let kernels = self.kernels()?;
                // SAFETY: the code is a kernel's own.
                unsafe { device.load(kernels.slow_fill.code()) }?
            }
        };
        lock(&self.slow)[queue.device] = Some(module.clone());
        let (rounds, out) = (
            slow_rounds(&self.info).to_ne_bytes(),
            self.blank_on(queue.device, 4)?,
        );
        let args = [
            Arg::Value(&rounds),
            Arg::Value(&[0; 4]),
            Arg::Buffer(out.all(), Access::Write),
        ];
        Ok(queue.launch(&module, [1; 3], &args)?)
    }
}

pub(super) struct Queue {
    pub raw: Box<dyn Stream>,
    device: usize,
}

impl Queue {
    #[track_caller]
    fn submit(&self, op: Op<'_>) -> Result<()> {
        // SAFETY: regions come from `Block::at`, which checks them, of memory that the rig keeps.
        // The cases are written to keep the other promises of the core.
        unsafe { self.raw.submit(&op, &Origin::caller()) }
    }

    #[track_caller]
    pub fn copy(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        assert!(from.len == to.len && to.len > 0);
        self.submit(Op::Copy { from, to })
    }

    #[track_caller]
    pub fn write(&self, data: &[u8], to: Region<'_>) -> Result<()> {
        assert!(data.len() == to.len && to.len > 0);
        self.submit(Op::Write { data, to })
    }

    #[track_caller]
    pub fn fill(&self, pattern: &[u8], to: Region<'_>) -> Result<()> {
        assert!(to.len > 0 && (to.offset | to.len).is_multiple_of(pattern.len()));
        self.submit(Op::Fill { pattern, to })
    }

    #[track_caller]
    pub fn launch(
        &self,
        module: &Arc<dyn Module>,
        groups: [u32; 3],
        args: &[Arg<'_>],
    ) -> Result<()> {
        self.submit(Op::Launch(Launch::new(module, groups, args)))
    }

    pub fn record(&self) -> Result<Box<dyn Event>> {
        self.raw.record()
    }

    #[track_caller]
    pub fn wait(&self, event: &dyn Event) -> Result<()> {
        self.raw.wait(event, &Origin::caller())
    }

    /// Waits for all that `other` has queued, and drops the event at once.
    #[track_caller]
    pub fn follow(&self, other: &Queue) -> Result<()> {
        self.wait(&*other.record()?)
    }

    pub fn sync(&self) -> Result<()> {
        self.record()?.wait()
    }
}
