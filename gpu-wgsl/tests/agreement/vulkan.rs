//! Runs a program on plain wgpu, as the reference that shares no back end with this crate.

use gpu_wgsl::{BindingKind, Program};
use pollster::block_on;
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{BufferUsages, Features};

pub struct Vulkan {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pub subgroup_size: u32,
}

impl Vulkan {
    /// Opens lavapipe, so that results do not depend on the machine's GPU.
    pub fn open() -> Result<Self, String> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        let adapters =
            block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::VULKAN));
        let adapter = adapters
            .into_iter()
            .find(|adapter| adapter.get_info().name.starts_with("llvmpipe"));
        let adapter = adapter.ok_or("no lavapipe: install mesa-vulkan-drivers")?;
        let wanted = Features::SHADER_F16
            | Features::SHADER_F64
            | Features::SHADER_I16
            | Features::SHADER_INT64
            | Features::SHADER_INT64_ATOMIC_ALL_OPS
            | Features::SHADER_FLOAT32_ATOMIC
            | Features::SUBGROUP
            | Features::SUBGROUP_BARRIER;
        let request = wgpu::DeviceDescriptor {
            required_features: wanted & adapter.features(),
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let (device, queue) =
            block_on(adapter.request_device(&request)).map_err(|error| error.to_string())?;
        Ok(Self {
            device,
            queue,
            subgroup_size: adapter.get_info().subgroup_max_size,
        })
    }

    /// Gives the bytes of every argument after the run.
    pub fn run(
        &self,
        program: &Program,
        [x, y, z]: [u32; 3],
        arguments: &[Vec<u8>],
    ) -> Result<Vec<Vec<u8>>, String> {
        let device = &self.device;
        let errors = device.push_error_scope(wgpu::ErrorFilter::Validation);
        let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(program.source().into()),
        });
        let constants: Vec<_> = program.overrides().collect();
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: Some(program.entry()),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &constants,
                ..Default::default()
            },
            cache: None,
        });
        if let Some(error) = block_on(errors.pop()) {
            return Err(format!("wgpu refuses it: {error}"));
        }

        let bindings = || program.bindings().iter().zip(arguments);
        let buffers: Vec<_> = bindings()
            .map(|(binding, contents)| {
                let usage = if binding.kind() == BindingKind::Uniform {
                    BufferUsages::UNIFORM
                } else {
                    BufferUsages::STORAGE
                };
                device.create_buffer_init(&BufferInitDescriptor {
                    label: None,
                    contents,
                    usage: usage | BufferUsages::COPY_SRC,
                })
            })
            .collect();
        let used = program
            .bindings()
            .iter()
            .zip(&buffers)
            .filter(|(binding, _)| binding.is_used());
        let entries: Vec<_> = used
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding: binding.number(),
                resource: buffer.as_entire_binding(),
            })
            .collect();
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });

        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(x, y, z);
        drop(pass);
        let copies: Vec<_> = (buffers.iter())
            .map(|buffer| {
                let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
                let copy = device.create_buffer(&wgpu::BufferDescriptor {
                    label: None,
                    size: buffer.size(),
                    usage,
                    mapped_at_creation: false,
                });
                encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, None);
                copy
            })
            .collect();
        self.queue.submit([encoder.finish()]);
        let (mapped, done) = std::sync::mpsc::channel();
        for copy in &copies {
            let mapped = mapped.clone();
            copy.map_async(wgpu::MapMode::Read, .., move |outcome| {
                drop(mapped.send(outcome))
            });
        }
        device
            .poll(wgpu::PollType::wait_indefinitely())
            .map_err(|error| error.to_string())?;
        // Another test's poll may be the one that runs the callbacks.
        done.iter()
            .take(copies.len())
            .collect::<Result<(), _>>()
            .map_err(|error| error.to_string())?;
        Ok(copies
            .iter()
            .zip(arguments)
            .map(|(copy, before)| copy.get_mapped_range(..).unwrap()[..before.len()].to_vec())
            .collect())
    }
}
