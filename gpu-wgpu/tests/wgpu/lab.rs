//! What each test starts with.

use std::time::{Duration, Instant};

use gpu_core::{Capability, Device, Error, ErrorKind, Kernel, Result, Stream};
use gpu_wgpu::v31::{self, wgpu};

use crate::witness;

pub struct Lab {
    pub adapter: wgpu::Adapter,
    /// Two devices of one family on that adapter.
    pub devices: Vec<Device>,
}

impl Lab {
    pub fn new() -> Result<Self> {
        let adapter = witness::adapter()?;
        let devices = v31::from_adapters([adapter.clone(), adapter.clone()]).open()?;
        Ok(Self { adapter, devices })
    }

    pub fn stream(&self) -> Result<Stream> {
        self.devices[0].stream("main")
    }

    pub fn needs(&self, capability: Capability) -> Result<()> {
        if self.devices[0].supports(capability) {
            return Ok(());
        }
        Err(skipped(&format!("the adapter lacks {capability:?}")))
    }

    /// A device as a program of its own would open it, with wgpu's default features.
    pub fn own_device(&self, required_limits: wgpu::Limits) -> (wgpu::Device, wgpu::Queue) {
        let descriptor = wgpu::DeviceDescriptor {
            required_limits,
            ..Default::default()
        };
        pollster::block_on(self.adapter.request_device(&descriptor)).unwrap()
    }
}

pub fn skipped(reason: &str) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

/// Takes a `u32`, and a buffer to whose every element it adds that.
pub fn add_kernel() -> Result<Kernel> {
    Kernel::wgsl(
        "@group(0) @binding(0) var<uniform> amount: u32;
         @group(0) @binding(1) var<storage, read_write> x: array<u32>;
         @compute @workgroup_size(64)
         fn add(@builtin(global_invocation_id) id: vec3u) {
             if id.x < arrayLength(&x) { x[id.x] += amount; }
         }",
        "add",
    )
}

/// Fails if `condition` does not come to hold by itself.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
