//! A kernel as wgpu would read it, and what is known of its values.

use gpu_core::{Error, ErrorKind, Result};
use gpu_wgsl::analysis::{Analysis, Target};
use gpu_wgsl::{BindingKind, Layout, Program};
use wgpu::naga::back::pipeline_constants::process_overrides;
use wgpu::naga::compact::{KeepUnused, compact};
use wgpu::naga::diagnostic_filter::{
    DiagnosticFilter, DiagnosticFilterNode, FilterableTriggeringRule, Severity,
    StandardFilterableTriggeringRule,
};
use wgpu::naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use wgpu::naga::{AddressSpace, Module, Span, StorageAccess, front};

use super::rewrite::{tiles, unroll};

/// One entry point and what it uses, with the overrides applied.
#[derive(Debug)]
pub struct Source {
    pub module: Module,
    pub info: ModuleInfo,
    pub analysis: Analysis,
    /// What `subgroup_id` is to be kept below, if the analysis relies on that.
    pub subgroups: Option<u32>,
}

impl Source {
    /// Recurses over the syntax, so it belongs on the compiler's stack.
    /// No subgroup of the device has fewer than `lanes`.
    pub fn of(program: &Program, is_indirect: bool, lanes: u32) -> Result<Self> {
        Self::read(program, is_indirect, lanes).map_err(|cause| {
            let text = format!("wgpu cannot read kernel `{}`", program.entry());
            Error::caused_by(ErrorKind::Compile, text, cause)
        })
    }

    fn read(
        program: &Program,
        is_indirect: bool,
        lanes: u32,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let mut module = front::wgsl::parse_str(program.source())?;
        (module.entry_points).retain(|entry| entry.name == program.entry());
        compact(&mut module, KeepUnused::No);
        demote_unwritten(&mut module, program);
        trust_uniformity(&mut module);
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        let info = validator.validate(&module)?;

        // naga refuses a value for a constant that has gone with the other entry points.
        let remains = |key: &str| {
            module
                .overrides
                .iter()
                .any(|(_, constant)| match constant.id {
                    Some(id) => key.parse() == Ok(id),
                    None => constant.name.as_deref() == Some(key),
                })
        };
        let values = program.overrides().filter(|(key, _)| remains(key));
        let values = values.map(|(key, value)| (key.to_owned(), value)).collect();
        let (module, info) = process_overrides(&module, &info, None, &values)?;
        let (mut module, mut info) = (module.into_owned(), info.into_owned());
        if is_indirect {
            super::indirect::wrap_entry(&mut module);
            info = validator.validate(&module)?;
        }
        // Only with cooperative matrices are subgroups sure to be full.
        let has_matrices = !tiles::variables(&module).is_empty();
        let threads: u32 = program.workgroup_size().iter().product();
        let subgroups = has_matrices.then(|| threads.div_ceil(lanes.max(1)));
        let target = Target::Driver { subgroups };
        let mut analysis = Analysis::new(&module, &info, target);
        if has_matrices {
            unroll::unroll(&mut module, &analysis);
            compact(&mut module, KeepUnused::No);
            info = validator.validate(&module)?;
            analysis = Analysis::new(&module, &info, target);
        }
        Ok(Self {
            module,
            info,
            analysis,
            subgroups,
        })
    }
}

/// Makes the storage variables that the entry point only reads read-only, unless they hold an atomic.
fn demote_unwritten(module: &mut Module, program: &Program) {
    let is_plain_input = |name: &str| {
        let mut bindings = program.bindings().iter();
        bindings.any(|it| {
            it.name() == name && it.kind() == BindingKind::Read && !Layout::of(it).has_atomics()
        })
    };
    for (_, variable) in module.global_variables.iter_mut() {
        if variable.name.as_deref().is_some_and(is_plain_input) {
            variable.space = AddressSpace::Storage {
                access: StorageAccess::LOAD,
            };
        }
    }
}

/// Stops naga from checking again that cooperative matrices are used in uniform control flow. It
/// would no longer see that they are, once an id is a function's argument or an input is bound as writable.
fn trust_uniformity(module: &mut Module) {
    let rule = StandardFilterableTriggeringRule::DerivativeUniformity;
    let inner = DiagnosticFilter {
        new_severity: Severity::Off,
        triggering_rule: FilterableTriggeringRule::Standard(rule),
    };
    let filter = (module.diagnostic_filters).append(
        DiagnosticFilterNode {
            inner,
            parent: None,
        },
        Span::UNDEFINED,
    );
    let entries = module.entry_points.iter_mut().map(|it| &mut it.function);
    for function in entries.chain(module.functions.iter_mut().map(|(_, it)| it)) {
        function.diagnostic_filter_leaf = Some(filter);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_loops_that_store_matrices_are_written_out() {
        let source = "enable wgpu_cooperative_matrix;
            @group(0) @binding(0) var<storage, read_write> x: array<f32>;
            @compute @workgroup_size(32) fn main() {
                var sums: array<coop_mat8x8<f32, C>, 2>;
                for (var i = 0; i < 2; i++) {
                    for (var j = 1u; j < 4; j++) { if j < 2 { coopStore(sums[j], &x[64 * i], 8); } }
                }
                for (var k = 0u; k < 99; k++) { coopStore(sums[0], &x[64 * k], 8); }
            }";
        let program = gpu_wgsl::compile(source, "main", &[]).unwrap();
        let module = Source::of(&program, false, 32).unwrap().module;
        let (mut loops, mut stores) = (0, 0);
        gpu_wgsl::walk::each(&module.entry_points[0].function.body, &mut |it| match it {
            wgpu::naga::Statement::Loop { .. } => loops += 1,
            wgpu::naga::Statement::CooperativeStore { .. } => stores += 1,
            _ => {}
        });
        assert_eq!((loops, stores), (1, 7));
    }

    #[test]
    fn a_matrix_under_a_test_of_the_workgroup_can_have_an_indirect_grid() {
        let source = "enable wgpu_cooperative_matrix;
            @group(0) @binding(0) var<storage, read_write> x: array<f32>;
            @compute @workgroup_size(32) fn main(@builtin(workgroup_id) group: vec3u) {
                if group.x < 4 { coopStore(coopLoad<coop_mat8x8<f32, C>>(&x[0], 8), &x[64], 8); }
            }";
        let program = gpu_wgsl::compile(source, "main", &[]).unwrap();
        gpu_wgsl::on_compiler_stack(|| Source::of(&program, true, 32).map(drop))
            .unwrap()
            .unwrap();
    }
}
