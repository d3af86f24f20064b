//! Kernels: their pipelines, and their launches.

mod grid;
mod indirect;
mod interface;
mod launch;
mod rewrite;
mod source;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use gpu_core::backend::Module;
use gpu_core::{Error, ErrorKind, Result};
use gpu_wgsl::{Program, on_compiler_stack};

pub use interface::{MOST_BUFFERS, RESERVED_VALUE_BYTES, value_limit};
pub use launch::Argument;

use crate::context::{Context, Id};
use crate::exit::Pass;
use crate::open::Open;
use indirect::Bounder;
use interface::{Interface, Variant};
use source::Source;

#[derive(Debug)]
pub struct Kernel {
    context: Arc<Context>,
    program: Program,
    source: Source,
    interface: Interface,
    /// For a kernel whose grid is in a buffer.
    bounder: Option<Bounder>,
    pipelines: [OnceLock<Pipeline>; Variant::COUNT],
    dropping: Option<Pass>,
}

#[derive(Debug)]
struct Pipeline {
    id: Id,
    raw: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

impl Kernel {
    /// A kernel whose grid the host gives.
    pub fn new(open: &Open, program: Program) -> Result<Self> {
        Self::load(open, program, false)
    }

    /// Compiles the plain variant. The others wait until a launch needs them.
    pub fn load(open: &Open, program: Program, is_indirect: bool) -> Result<Self> {
        let lanes = open.context.device.adapter_info().subgroup_min_size;
        let source = compiling(&program, |_| Source::of(&program, is_indirect, lanes))?;
        let interface = Interface::of(&program, &source.module);
        let limit = value_limit(&open.context.limits).saturating_sub(RESERVED_VALUE_BYTES);
        if interface.value_bytes > limit {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "the values of kernel `{}` take {} bytes together, but the limit is {limit}\n\
                     help: pass the large ones in a storage buffer",
                    program.entry(),
                    interface.value_bytes,
                ),
            ));
        }
        let kernel = Self {
            context: open.context.clone(),
            program,
            source,
            interface,
            bounder: is_indirect.then(|| Bounder::new(open)).transpose()?,
            pipelines: Default::default(),
            dropping: None,
        };
        kernel.pipeline(Variant::default())?;
        Ok(kernel)
    }

    #[inline]
    fn pipeline(&self, variant: Variant) -> Result<&Pipeline> {
        let slot = &self.pipelines[variant.index()];
        match slot.get() {
            Some(pipeline) => Ok(pipeline),
            None => self.compile(variant).map(|new| slot.get_or_init(|| new)),
        }
    }

    #[cold]
    fn compile(&self, variant: Variant) -> Result<Pipeline> {
        compiling(&self.program, |what| {
            let module = rewrite::specialise(
                &self.source,
                &self.interface,
                variant,
                self.context.is_robust,
            )?;
            (self.context).guard(ErrorKind::Compile, what, || self.build(module, variant))
        })
    }

    fn build(&self, module: wgpu::naga::Module, variant: Variant) -> Pipeline {
        let (device, label) = (&self.context.device, Some(self.program.entry()));
        let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: binding == 0,
                // Stating the sizes spares wgpu a check at every dispatch.
                min_binding_size: wgpu::BufferSize::new(match binding as usize {
                    0 => self.interface.uniform_bytes(variant).into(),
                    number => self.interface.buffers[number - 1].least_bytes,
                }),
            },
            count: None,
        };
        let has_uniform = self.interface.uniform_bytes(variant) > 0;
        let uniform = has_uniform.then(|| entry(0, wgpu::BufferBindingType::Uniform));
        let buffers = (1..).zip(&self.interface.buffers).map(|(number, buffer)| {
            let read_only = !(buffer.writable || variant.aliased);
            entry(number, wgpu::BufferBindingType::Storage { read_only })
        });
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &uniform.into_iter().chain(buffers).collect::<Vec<_>>(),
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let source = wgpu::ShaderSource::Naga(Cow::Owned(module));
        let checks = wgpu::ShaderRuntimeChecks {
            bounds_checks: !self.context.is_robust,
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop of the module ends, since `rewrite` has bounded those that might not. A robust
        // device keeps each access to storage inside its binding, and `rewrite` has then kept all others in range.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: label,
            compilation_options: Default::default(),
            cache: None,
        });
        Pipeline {
            id: Id::unique(),
            raw,
            layout,
        }
    }
}

/// Runs `work` where the stack is deep enough, and tells it what to say that it could not do.
fn compiling<T: Send>(program: &Program, work: impl FnOnce(&str) -> Result<T> + Send) -> Result<T> {
    let what = format!("compile kernel `{}`", program.entry());
    on_compiler_stack(|| work(&what))
        .map_err(|cause| Error::caused_by(ErrorKind::Compile, format!("cannot {what}"), cause))?
}

impl Module for Kernel {}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.dropping = Some(Pass::take());
        for pipeline in self.pipelines.iter().filter_map(OnceLock::get) {
            self.context.bind_groups.forget(pipeline.id);
        }
    }
}
