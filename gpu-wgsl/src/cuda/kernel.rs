//! The translation unit: declarations, the `Invocation` struct and the `__global__` function.
//!
//! WGSL's functions see the module's variables. Here they are methods of one struct whose members
//! refer to those variables. Everything is inlined, so the struct leaves no trace in the binary.

use std::collections::{BTreeSet, HashMap, HashSet};

use naga::{
    AddressSpace, BuiltIn, Constant, Expression, GlobalVariable, Handle, Statement, Type, TypeInner,
};

use super::function::FunctionWriter;
use super::names::Names;
use super::size::Plan;
use super::text::{Lines, Text, list};
use super::types::Types;
use super::{Mode, Source, Turns, Variant, indirect, prelude, subgroup};
use crate::analysis::{Analysis, Target};
use crate::front::Checked;
use crate::front::library::Intrinsic;
use crate::{BindingKind, Error, ErrorKind, walk};

/// What the functions of a kernel share.
pub(super) struct Unit<'a> {
    pub program: &'a Checked,
    pub mode: Mode,
    pub analysis: Analysis,
    /// Whether an index out of range goes into the log.
    pub reports_bounds: bool,
    pub plan: Plan,
    /// The functions to write: those that are called, and that the prelude does not have.
    written: Vec<Handle<naga::Function>>,
    pub types: Types<'a>,
    pub names: Names<'a>,
    pub globals: Vec<String>,
    pub constants: HashMap<Handle<Constant>, String>,
    pub functions: Vec<String>,
    /// Whether each function has subgroup operations, and so needs the mask of active threads.
    pub cooperative: Vec<bool>,
}

/// The pieces of the `__global__` function and of `Invocation`, gathered variable by variable.
#[derive(Default)]
struct Interface {
    parameters: Vec<String>,
    /// Declaration and initial value.
    members: Vec<(String, String)>,
    setup: Vec<String>,
}

const STATIC_SHARED_BYTES: u32 = 48 << 10;
const PARAMETER_BYTES: u64 = 32_764;

pub(super) fn write(program: &Checked, mode: Mode, turns: Option<Turns>) -> Result<Source, Error> {
    let variant = mode.variant;
    check_parameters(program)?;
    let module = &program.module;
    let mut names = Names::default();
    let symbol = names.take(Some(&program.entry().name));
    let types = Types::new(program, &mut names);
    let globals = module
        .global_variables
        .iter()
        .map(|(_, global)| names.take(global.name.as_deref()))
        .collect();
    let functions = module
        .functions
        .iter()
        .map(|(handle, function)| match Intrinsic::of(program, handle) {
            Some(intrinsic) => intrinsic.name().to_owned(),
            None => names.take(function.name.as_deref()),
        })
        .collect();
    let mut cooperative = Vec::new();
    for (_, function) in module.functions.iter() {
        cooperative.push(subgroup::is_cooperative(function, &cooperative));
    }
    let target = Target::Cuda {
        is_concurrent: mode.concurrent,
        is_intrinsic: &|function| Intrinsic::of(program, function).is_some(),
    };
    let analysis = Analysis::new(&program.module, &program.info, target);
    let mut unit = Unit {
        program,
        mode,
        plan: Plan::new(program, &analysis),
        analysis,
        reports_bounds: program.messages.reports_bounds,
        written: written_functions(program),
        types,
        names,
        globals,
        constants: HashMap::new(),
        functions,
        cooperative,
    };

    let mut out = Lines::default();
    let mut operators = HashSet::new();
    let threads = program.entry().workgroup_size.iter().product();
    let ticket_bytes = turns.map_or(0, |_| indirect::SHARED_BYTES);
    let dynamic = program.workgroup_memory + ticket_bytes > STATIC_SHARED_BYTES;
    unit.types.define_structs(&mut out, variant)?;
    unit.define_constants(&mut out);
    let mut interface = unit.interface();
    unit.define_workgroup(&mut out, &mut interface, threads, dynamic);

    out.open("struct Invocation");
    interface
        .members
        .iter()
        .for_each(|(declaration, _)| out.line(format_args!("{declaration};")));
    for &handle in &unit.written {
        FunctionWriter::new(&unit, Some(handle), &mut out, &mut operators)
            .write(&unit.functions[handle.index()])?;
    }
    FunctionWriter::new(&unit, None, &mut out, &mut operators).write(&symbol)?;
    out.close(";\n");
    unit.define_kernel(&mut out, &symbol, interface, threads, turns);

    let prelude = prelude::needed_by(&out.text, &operators);
    let text = format!(
        "// The WGSL entry point `{}`, as CUDA C++. The kernel is at the end.\n\
         namespace wgsl {{\n\n\
         // Whether each binding is aligned as WGSL aligns it, and has at least one element.\n\
         constexpr bool FAST = {};\n\
         // What declares the functions whose code is long.\n\
         #define LONG __device__ {}\n\n{prelude}\n\n{}\n}}\n\n\
         using wgsl::{symbol};\n",
        program.entry().name.escape_default(),
        variant == Variant::Fast,
        if unit.plan.shares_long_calls {
            "__noinline__"
        } else {
            "__forceinline__"
        },
        out.text,
    );
    Ok(Source {
        text,
        symbol,
        threads,
        dynamic_shared_bytes: if dynamic { program.workgroup_memory } else { 0 },
        turns,
    })
}

fn written_functions(program: &Checked) -> Vec<Handle<naga::Function>> {
    let (mut called, mut next) = (BTreeSet::new(), vec![&program.entry().function]);
    while let Some(caller) = next.pop() {
        walk::each(&caller.body, &mut |statement| {
            if let Statement::Call { function, .. } = *statement
                && Intrinsic::of(program, function).is_none()
                && called.insert(function)
            {
                next.push(&program.module.functions[function]);
            }
        });
    }
    called.into_iter().collect()
}

fn check_parameters(program: &Checked) -> Result<(), Error> {
    let used = program.bindings.iter().filter(|binding| binding.used);
    let sizes = used.map(|binding| {
        if binding.kind == BindingKind::Uniform {
            binding.layout.size().into()
        } else {
            12
        }
    });
    let bytes = sizes
        .map(|size: u64| size.next_multiple_of(16))
        .sum::<u64>()
        + indirect::PARAMETER_BYTES;
    if bytes <= PARAMETER_BYTES {
        return Ok(());
    }
    let message = format!(
        "the kernel's uniforms and bindings take {bytes} bytes of parameters; CUDA's limit is {PARAMETER_BYTES}"
    );
    Err(Error::new(ErrorKind::Limit, message).help("pass the large ones as `var<storage, read>`"))
}

impl Unit<'_> {
    fn all_functions(&self) -> impl Iterator<Item = &naga::Function> {
        let callees = self.written.iter();
        let callees = callees.map(|&handle| &self.program.module.functions[handle]);
        callees.chain([&self.program.entry().function])
    }

    fn define_constants(&mut self, out: &mut Lines) {
        let expressions = self
            .all_functions()
            .flat_map(|function| function.expressions.iter());
        let used: BTreeSet<_> = expressions
            .filter_map(|(_, expression)| {
                if let Expression::Constant(constant) = *expression {
                    Some(constant)
                } else {
                    None
                }
            })
            .collect();
        for &handle in &used {
            let constant = &self.program.module.constants[handle];
            let name = self.names.take(constant.name.as_deref());
            // Device code may read a host constant only if it has one of C++'s own scalar types.
            let plain = matches!(*self.types.inner(constant.ty), TypeInner::Scalar(scalar) if scalar != naga::Scalar::F16);
            let storage = if plain {
                "constexpr"
            } else {
                "__device__ const"
            };
            out.line(format_args!(
                "{storage} {} {name} = {};",
                self.types.name(constant.ty),
                self.types.constant(constant.init)
            ));
            self.constants.insert(handle, name);
        }
        if !used.is_empty() {
            out.line("");
        }
    }

    fn define_workgroup(
        &self,
        out: &mut Lines,
        interface: &mut Interface,
        threads: u32,
        dynamic: bool,
    ) {
        if self.program.workgroup_memory == 0 {
            return;
        }
        out.open("struct Workgroup");
        for (handle, global) in self.program.module.global_variables.iter() {
            if global.space == AddressSpace::WorkGroup {
                out.line(format_args!(
                    "alignas(16) {} {};",
                    self.types.name(global.ty),
                    self.globals[handle.index()]
                ));
            }
        }
        out.close(";");
        out.line(format_args!(
            "static_assert(sizeof(Workgroup) <= {});\n",
            self.program.workgroup_memory
        ));
        interface
            .members
            .push(("Workgroup& workgroup".into(), "workgroup".into()));
        if dynamic {
            interface
                .setup
                .push("extern __shared__ uint4 dynamic[];".into());
            interface
                .setup
                .push("Workgroup& workgroup = *reinterpret_cast<Workgroup*>(dynamic);".into());
        } else {
            interface
                .setup
                .push("__shared__ Workgroup workgroup;".into());
        }
        interface
            .setup
            .push(format!("clear<{threads}>(workgroup);"));
    }

    fn interface(&self) -> Interface {
        let mut globals: Vec<_> = self.program.module.global_variables.iter().collect();
        globals.sort_by_key(|(_, global)| self.program.argument(global));
        // `__restrict__` lets the compiler keep a value across a barrier or an atomic, where
        // another thread may change it.
        let mut synchronises = false;
        for function in self.all_functions() {
            walk::each(&function.body, &mut |statement| {
                synchronises |= matches!(
                    statement,
                    Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. }
                );
            });
        }
        synchronises |= self
            .program
            .module
            .types
            .iter()
            .any(|(_, ty)| matches!(ty.inner, TypeInner::Atomic(_)));

        let mut interface = Interface::default();
        for (handle, global) in globals {
            let name = &self.globals[handle.index()];
            match global.space {
                AddressSpace::Private => {
                    let ty = self.types.name(global.ty);
                    let value = global
                        .init
                        .map_or(Text::postfix("{}"), |init| self.types.constant(init));
                    interface.setup.push(format!("{ty} {name} = {value};"));
                    interface
                        .members
                        .push((format!("{ty}& {name}"), name.clone()));
                }
                AddressSpace::Uniform => {
                    let ty = self.types.name(global.ty);
                    interface
                        .parameters
                        .push(format!("const __grid_constant__ {ty} {name}"));
                    interface
                        .members
                        .push((format!("const {ty}& {name}"), name.clone()));
                }
                AddressSpace::Storage { access } if access.contains(naga::StorageAccess::STORE) => {
                    self.storage(&mut interface, global, name, "", !synchronises);
                }
                AddressSpace::Storage { .. } => {
                    let restrict = !self.is_read_between_barriers(handle);
                    self.storage(&mut interface, global, name, "const ", restrict)
                }
                _ => {}
            }
        }
        interface
    }

    /// Whether a loop has both a barrier and a load of `global`, as one that fetches its next tile
    /// early does. Under `__restrict__` the compiler moves such a load down to its first use.
    fn is_read_between_barriers(&self, global: Handle<GlobalVariable>) -> bool {
        let mut found = false;
        for function in self.all_functions() {
            let loads = |value| match function.expressions[value] {
                Expression::Load { pointer } => {
                    function.originating_global(pointer) == Some(global)
                }
                _ => false,
            };
            walk::each(&function.body, &mut |statement| {
                let Statement::Loop { body, .. } = statement else {
                    return;
                };
                let (mut waits, mut reads) = (false, false);
                walk::each(body, &mut |inner| match *inner {
                    Statement::ControlBarrier(_) => waits = true,
                    Statement::Call { function, .. } => {
                        reads |= !self.program.info[function][global].is_empty()
                    }
                    _ => reads |= walk::results(inner).any(loads),
                });
                found |= waits && reads;
            });
        }
        found
    }

    /// A struct's runtime-sized array becomes a variable of its own, `<name>tail`.
    fn storage(
        &self,
        interface: &mut Interface,
        global: &GlobalVariable,
        name: &str,
        constness: &str,
        restrict: bool,
    ) {
        let buffer =
            |array: Handle<Type>, member: &str, address: String| match *self.types.inner(array) {
                TypeInner::Array { base, .. } if self.types.is_runtime_sized(array) => {
                    let element = format!("{constness}{}", self.types.name(base));
                    Some((
                        format!("buffer<{element}> {member}"),
                        format!("{{(Slot<{element}>::type*){address}, {name}length}}"),
                    ))
                }
                _ => None,
            };
        let restrict = if restrict && !self.mode.concurrent {
            " __restrict__"
        } else {
            ""
        };
        interface.parameters.push(format!(
            "{constness}char*{restrict} {name}, u32 {name}length"
        ));
        if let Some(member) = buffer(global.ty, name, name.into()) {
            return interface.members.push(member);
        }
        let ty = format!("{constness}{}", self.types.name(global.ty));
        interface
            .members
            .push((format!("{ty}& {name}"), format!("*({ty}*){name}")));
        if let TypeInner::Struct { members, .. } = self.types.inner(global.ty)
            && let Some(last) = members.last()
        {
            interface.members.extend(buffer(
                last.ty,
                &format!("{name}tail"),
                format!("({name} + {})", last.offset),
            ));
        }
    }

    fn define_kernel(
        &self,
        out: &mut Lines,
        symbol: &str,
        interface: Interface,
        threads: u32,
        turns: Option<Turns>,
    ) {
        let [x, y, z] = self.program.entry().workgroup_size;
        out.line(format_args!(
            "extern \"C\" __global__ void __launch_bounds__({threads}) {symbol}("
        ));
        interface
            .parameters
            .iter()
            .for_each(|parameter| out.line(format_args!("    {parameter},")));
        out.line(format_args!(
            "    {}",
            turns.map_or("Grid grid", |_| indirect::PARAMETERS)
        ));
        out.open(")");
        // With this the compiler drops most checks on workgroup arrays.
        out.line(format_args!("__builtin_assume(threadIdx.x < {threads});"));
        let local = match (y, z) {
            (1, 1) => "threadIdx.x, 0, 0".to_owned(),
            (_, 1) => format!("threadIdx.x % {x}, threadIdx.x / {x}, 0"),
            _ => format!(
                "threadIdx.x % {x}, threadIdx.x / {x} % {y}, threadIdx.x / {}",
                x * y
            ),
        };
        out.line(format_args!("const vec3<u32> local{{{local}}};"));
        match turns {
            Some(turns) => turns.open(out),
            None => out.line("const vec3<u32> group{grid.first.x + blockIdx.x, grid.first.y + blockIdx.y, grid.first.z + blockIdx.z};"),
        }
        out.line(format_args!("const vec3<u32> global{{group.x * {x} + local.x, group.y * {y} + local.y, group.z * {z} + local.z}};"));
        interface.setup.iter().for_each(|line| out.line(line));
        out.open("Invocation invocation");
        interface
            .members
            .iter()
            .for_each(|(_, value)| out.line(format_args!("{value},")));
        out.close(";");

        let function = &self.program.entry().function;
        let mut inputs: Vec<Text> = function
            .arguments
            .iter()
            .map(|argument| self.input(argument.ty, &argument.binding, threads))
            .collect();
        if subgroup::is_cooperative(function, &self.cooperative) {
            let active = match threads % 32 {
                0 => "~0u".to_owned(),
                rest => format!(
                    "threadIdx.x < {}u ? ~0u : {:#x}u",
                    threads - rest,
                    (1u32 << rest) - 1
                ),
            };
            inputs.insert(0, Text::postfix(active));
        }
        out.line(format_args!("invocation.{symbol}({});", list(inputs)));
        if let Some(turns) = turns {
            turns.close(out, self.program.workgroup_memory > 0);
        }
        out.close("");
    }

    fn input(&self, ty: Handle<Type>, binding: &Option<naga::Binding>, threads: u32) -> Text {
        if let TypeInner::Struct { members, .. } = self.types.inner(ty) {
            let parts: Vec<Text> = members
                .iter()
                .map(|member| self.input(member.ty, &member.binding, threads))
                .collect();
            return self.types.compose(ty, &parts);
        }
        Text::postfix(
            match binding.as_ref().and_then(naga::Binding::to_built_in) {
                Some(BuiltIn::GlobalInvocationId) => "global",
                Some(BuiltIn::LocalInvocationId) => "local",
                Some(BuiltIn::LocalInvocationIndex) => "threadIdx.x",
                Some(BuiltIn::WorkGroupId) => "group",
                Some(BuiltIn::NumWorkGroups) => "grid.size",
                Some(BuiltIn::SubgroupSize) => "32u",
                Some(BuiltIn::SubgroupId) if threads.is_multiple_of(32) && threads > 32 => {
                    return Text::postfix(format!("warp_id<{}>()", threads / 32));
                }
                Some(BuiltIn::SubgroupId) => "threadIdx.x / 32",
                Some(BuiltIn::SubgroupInvocationId) => "lane_id()",
                Some(BuiltIn::NumSubgroups) => {
                    return Text::postfix(format!("{}u", threads.div_ceil(32)));
                }
                _ => unreachable!("naga allows no other input to a compute entry point"),
            },
        )
    }
}
