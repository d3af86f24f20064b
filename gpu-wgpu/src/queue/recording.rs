//! One submission in the making.

use std::sync::{Arc, OnceLock};

use gpu_core::{ErrorKind, Result};
use wgpu::BufferUsages;

use super::Queue;
use super::command::{Command, INLINE_BYTES, Place};
use super::passes::Passes;
use super::readback::{Readback, Target};
use crate::context::Context;
use crate::memory::{HostSpan, Storage, WORD};
use crate::ranges::Group;

/// The size of the buffer that takes the host bytes of one submission: values and small writes.
///
/// `write_buffer` runs between the earlier submissions and the next one, so one buffer serves them
/// all, and the bind groups that refer to it stay valid.
pub const ARENA_BYTES: usize = 1 << 20;

/// The timestamps of one submission.
const QUERIES: u32 = 256;

/// What one submission leaves for the next.
#[derive(Default)]
pub struct Leftovers {
    /// What the arena starts with. A loop that repeats its values writes nothing.
    arena: Vec<u8>,
    queries: Option<Queries>,
}

struct Queries {
    set: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    /// A kernel that does nothing. Metal gives a pass with no dispatch the time zero.
    idle: Option<wgpu::ComputePipeline>,
}

/// What a submission needs until it has ended, and what must happen then.
#[derive(Default)]
pub struct Aftermath {
    pub readbacks: Vec<Readback>,
    pinned: Vec<HostSpan>,
    scratch: Vec<Arc<Storage>>,
}

pub struct Recording<'a> {
    queue: &'a Queue,
    passes: Passes,
    arena: Vec<u8>,
    /// Where the last dispatch's values are in the arena.
    values: usize,
    timestamps: Vec<Arc<OnceLock<u64>>>,
    /// Mapped pinned memory that the device writes.
    written: Vec<wgpu::Buffer>,
    aftermath: Aftermath,
    is_empty: bool,
}

impl<'a> Recording<'a> {
    pub fn new(queue: &'a Queue) -> Self {
        Self {
            queue,
            passes: Passes::new(&queue.context.device),
            arena: Vec::new(),
            values: 0,
            timestamps: Vec::new(),
            written: Vec::new(),
            aftermath: Aftermath::default(),
            is_empty: true,
        }
    }

    /// Whether `command` can follow what is recorded. Any command can be the first.
    pub fn takes(&self, command: &Command) -> bool {
        let bytes = match command {
            // It goes through `write_buffer`, which would jump ahead of what is recorded.
            Command::Upload { from, .. } if from.len > INLINE_BYTES as u64 => return self.is_empty,
            Command::Upload { from, .. } => from.len.next_multiple_of(WORD) as usize,
            Command::Timestamp(_) => return self.timestamps.len() < QUERIES as usize,
            _ => command.carried(),
        };
        self.arena.len().next_multiple_of(self.value_alignment()) + bytes <= ARENA_BYTES
    }

    /// # Safety
    ///
    /// Nothing writes the pinned memory of an upload meanwhile.
    pub unsafe fn add(
        &mut self,
        command: Command,
        group: Option<Arc<Group>>,
        leftovers: &mut Leftovers,
    ) -> Result<()> {
        self.is_empty = false;
        self.passes.group = group;
        match command {
            Command::Dispatch {
                pipeline,
                bind_group,
                values,
                groups,
            } => {
                let offset = self.place(&values);
                self.passes.dispatch(pipeline, bind_group, offset, groups);
            }
            Command::Copy {
                from,
                to,
                len,
                pinned,
            } => {
                self.copy(&from.buffer, from.offset, &to, len);
                if let Some((span, written)) = pinned {
                    self.aftermath.pinned.push(span);
                    self.written.extend(written.then_some(to.buffer));
                }
            }
            Command::Clear { to, len } => {
                self.passes
                    .encoder()
                    .clear_buffer(&to.buffer, to.offset, Some(len));
            }
            Command::Write { data, to } => self.write(&data, &to),
            // SAFETY: this is what the caller promises.
            Command::Upload { from, to } => self.upload(unsafe { from.bytes() }, &to),
            Command::Download { from, to } => self.download(&from, to)?,
            Command::Timestamp(slot) => self.timestamp(slot, leftovers)?,
            Command::Keep(scratch) => self.aftermath.scratch.push(scratch),
            Command::Follow => {}
        }
        Ok(())
    }

    /// Submits it. `aftermath` is filled in first, so that it survives a failure.
    pub fn submit(mut self, leftovers: &mut Leftovers, aftermath: &mut Aftermath) -> Result<()> {
        self.passes.group = None;
        self.resolve_timestamps(leftovers)?;
        if !self.written.is_empty() {
            // The end of a submission does not by itself make its writes visible to the host.
            let for_the_host = self.written.iter().map(|buffer| wgpu::BufferTransition {
                buffer,
                state: wgpu::BufferUses::MAP_READ,
            });
            self.passes
                .encoder()
                .transition_resources(for_the_host, std::iter::empty());
        }
        *aftermath = self.aftermath;
        let queue = &self.queue.context.queue;
        if !leftovers.arena.starts_with(&self.arena) {
            queue.write_buffer(&self.queue.arena, 0, &self.arena);
            leftovers.arena = self.arena;
        }
        queue.submit([self.passes.finish()]);
        Ok(())
    }

    fn value_alignment(&self) -> usize {
        let limits = &self.queue.context.limits;
        limits.min_uniform_buffer_offset_alignment as usize
    }

    /// Puts a dispatch's values in the arena, unless they are the last one's, and gives their offset.
    fn place(&mut self, values: &[u8]) -> Option<u32> {
        if !self.arena[self.values..].starts_with(values) {
            self.values = self.arena.len().next_multiple_of(self.value_alignment());
            self.arena.resize(self.values, 0);
            self.arena.extend_from_slice(values);
        }
        (!values.is_empty()).then_some(self.values as u32)
    }

    fn copy(&mut self, from: &wgpu::Buffer, offset: u64, to: &Place, len: u64) {
        self.passes
            .encoder()
            .copy_buffer_to_buffer(from, offset, &to.buffer, to.offset, len);
    }

    fn write(&mut self, data: &[u8], to: &Place) {
        let (offset, len) = (self.arena.len(), data.len().next_multiple_of(WORD as usize));
        self.arena.extend_from_slice(data);
        self.arena.resize(offset + len, 0);
        self.copy(&self.queue.arena, offset as u64, to, len as u64);
    }

    fn upload(&mut self, data: &[u8], to: &Place) {
        if data.len() <= INLINE_BYTES {
            return self.write(data, to);
        }
        let (words, rest) = data.as_chunks::<{ WORD as usize }>();
        let words = words.as_flattened();
        let queue = &self.queue.context.queue;
        queue.write_buffer(&to.buffer, to.offset, words);
        if !rest.is_empty() {
            self.write(
                rest,
                &Place::new(&to.buffer, to.offset + words.len() as u64),
            );
        }
    }

    fn download(&mut self, from: &Place, to: HostSpan) -> Result<()> {
        let skip = from.offset % WORD;
        let len = (skip + to.len).next_multiple_of(WORD);
        let target = Target::Pinned {
            to,
            skip: skip as usize,
        };
        self.read_back(&from.buffer, from.offset - skip, len, target)
    }

    fn read_back(&mut self, from: &wgpu::Buffer, at: u64, len: u64, target: Target) -> Result<()> {
        let staging = self.queue.staging.take(&self.queue.context, len)?;
        self.copy(from, at, &Place::new(&staging, 0), len);
        let readback = Readback::new(self.passes.encoder(), staging, len, target);
        self.aftermath.readbacks.push(readback);
        Ok(())
    }

    fn timestamp(&mut self, slot: Arc<OnceLock<u64>>, leftovers: &mut Leftovers) -> Result<()> {
        // Only the boundaries of a pass can be timed on every API.
        let queries = leftovers.queries(&self.queue.context)?;
        let writes = wgpu::ComputePassTimestampWrites {
            query_set: &queries.set,
            beginning_of_pass_write_index: Some(self.timestamps.len() as u32),
            end_of_pass_write_index: None,
        };
        let mut pass =
            self.passes
                .plain_encoder()
                .begin_compute_pass(&wgpu::ComputePassDescriptor {
                    label: None,
                    timestamp_writes: Some(writes),
                });
        if let Some(idle) = &queries.idle {
            pass.set_pipeline(idle);
            pass.dispatch_workgroups(1, 1, 1);
        }
        self.timestamps.push(slot);
        Ok(())
    }

    fn resolve_timestamps(&mut self, leftovers: &mut Leftovers) -> Result<()> {
        if self.timestamps.is_empty() {
            return Ok(());
        }
        let Queries { set, resolved, .. } = leftovers.queries(&self.queue.context)?;
        let slots = std::mem::take(&mut self.timestamps);
        let count = slots.len() as u32;
        self.passes
            .encoder()
            .resolve_query_set(set, 0..count, resolved, 0);
        let len = u64::from(count * wgpu::QUERY_SIZE);
        self.read_back(resolved, 0, len, Target::Timestamps(slots))
    }
}

impl Leftovers {
    fn queries(&mut self, context: &Context) -> Result<&Queries> {
        const LABEL: &str = "gpulane timestamps";
        let queries = match self.queries.take() {
            Some(queries) => queries,
            None => {
                let set = context.guard(ErrorKind::Other, "make a query set", || {
                    context.device.create_query_set(&wgpu::QuerySetDescriptor {
                        label: Some(LABEL),
                        ty: wgpu::QueryType::Timestamp,
                        count: QUERIES,
                    })
                })?;
                let bytes = u64::from(QUERIES * wgpu::QUERY_SIZE);
                let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
                let is_metal = context.device.adapter_info().backend == wgpu::Backend::Metal;
                let idle = || {
                    context.guard(ErrorKind::Compile, "time a pass", || {
                        idle_kernel(&context.device)
                    })
                };
                Queries {
                    set,
                    resolved: context.buffer(LABEL, bytes, usage)?,
                    idle: is_metal.then(idle).transpose()?,
                }
            }
        };
        Ok(self.queries.insert(queries))
    }
}

fn idle_kernel(device: &wgpu::Device) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl("@compute @workgroup_size(1) fn idle() {}".into());
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source,
        }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}
