//! Stands in for `vulkan.rs` on platforms where wgpu has no Vulkan.

use std::ptr::NonNull;
use std::sync::Arc;

use gpu_core::{DeviceInfo, Result};

use crate::context::Context;
use crate::context::Source;

pub fn instance(descriptor: wgpu::InstanceDescriptor) -> wgpu::Instance {
    wgpu::Instance::new(descriptor)
}

pub fn identify(_: &Source, _: &mut DeviceInfo) {}

pub fn is_robust(_: &wgpu::Device) -> bool {
    false
}

pub fn free_memory(_: &Source) -> Option<u64> {
    None
}

#[derive(Debug)]
pub enum Mapped {}

impl Mapped {
    pub fn new(_: &Arc<Context>, _: u64) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn start(&self) -> NonNull<u8> {
        match *self {}
    }

    pub fn buffer_on(&self, _: &Context) -> Option<&wgpu::Buffer> {
        match *self {}
    }
}
