//! Finds the index checks, loop counters and votes that a kernel can do without.
//!
//! This is abstract interpretation. A pass walks the kernel with its calls inlined, and keeps for
//! each value an interval and how it varies within a warp. It visits each loop once, with what earlier
//! passes saw come round to the loop's head. The first pass that sees nothing new there is right.
//!
//! Memory safety rests on the intervals. A kernel that takes too long to settle gets no facts, and so
//! keeps every check.

mod counted;
mod flow;
mod known;
mod state;
mod values;

use std::collections::{BTreeMap, HashMap};

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    AddressSpace, BuiltIn, CooperativeData, Expression, Function, Handle, Module, Statement, Type,
    TypeInner,
};

pub use self::counted::{Counted, leading_test};
use self::flow::Carried;
pub use self::known::Interval;
use self::known::{Known, Varies};
use self::state::{Item, State, Symbol, Symbols};
use self::values::{Form, Implications};
pub use crate::front::matrix::Tile;
use crate::walk;

type Value = Handle<Expression>;

const MOST_PASSES: usize = 32;

/// Expressions visited and variables copied, in all passes. It is a fraction of a second's work.
const MOST_STEPS: usize = 1 << 24;

/// What will run the kernel.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "it holds a closure")]
pub enum Target<'a> {
    /// The code that this crate writes for CUDA, whose subgroups are warps.
    Cuda {
        /// Whether other kernels may write to the bindings meanwhile.
        is_concurrent: bool,
        /// Whether CUDA's own function takes the place of this one.
        is_intrinsic: &'a dyn Fn(Handle<Function>) -> bool,
    },
    /// Any driver. Its subgroups have any size, and it may end a long loop early, as lavapipe does.
    /// The count of each shift must be taken modulo the width.
    Driver {
        /// A bound on `subgroup_id`, if there is one.
        subgroups: Option<u32>,
    },
}

/// What holds for each function, wherever it is called from. The entry point is last.
#[derive(Debug)]
pub struct Analysis(Vec<Facts>);

/// What holds for one function.
#[derive(Debug)]
pub struct Facts {
    /// What holds for a value at all its uses.
    values: Vec<Option<Known>>,
    /// What holds for the index of an `Access`, there.
    indices: Vec<Option<Interval>>,
    /// By the address of the statement.
    splits: HashMap<usize, bool>,
}

impl Facts {
    /// Where an integer lies, or each component of a vector of them.
    pub fn range(&self, value: Value) -> Interval {
        self.values[value.index()].map_or(Interval::ANY, |known| known.range)
    }

    /// Where the index of an `Access` lies.
    pub fn index(&self, access: Value) -> Interval {
        self.indices[access.index()].unwrap_or(Interval::ANY)
    }

    /// Whether a cooperative matrix is always aligned and inside its array.
    pub fn has_room(&self, function: &Function, tile: &Tile, data: &CooperativeData) -> bool {
        let first = match function.expressions[data.pointer] {
            Expression::AccessIndex { index, .. } => Interval::exactly(index.into()),
            _ => self.index(data.pointer),
        };
        let stride = self.range(data.stride);
        tile.length.is_some_and(|length| {
            let is_fit = |it: Interval| it.is_below(length) && it.is_multiple_of(tile.alignment);
            is_fit(first)
                && is_fit(stride)
                && first.high + stride.high * i64::from(tile.side - 1) + i64::from(tile.run)
                    <= length.into()
        })
    }

    /// Whether the threads of a warp may take different ways through a loop or a `switch`.
    pub fn splits(&self, statement: &Statement) -> bool {
        self.splits.get(&std::ptr::from_ref(statement).addr()) != Some(&false)
    }

    /// Whether the threads of a warp that use `value` together all have the same.
    pub fn is_uniform(&self, value: Value) -> bool {
        self.values[value.index()].is_some_and(|known| known.varies == Varies::NEVER)
    }
}

impl Analysis {
    /// `module` has one entry point, and no overrides.
    pub fn new(module: &Module, info: &ModuleInfo, target: Target<'_>) -> Self {
        let mut memory = Memory::default();
        for _ in 0..MOST_PASSES {
            let mut pass = Pass::new(module, info, target, &mut memory);
            pass.entry_point();
            if pass.memory.steps > MOST_STEPS {
                break;
            }
            if pass.is_settled {
                return pass.found;
            }
        }
        Self::empty(module, info)
    }

    fn empty(module: &Module, info: &ModuleInfo) -> Self {
        let functions = walk::functions(module, info);
        let facts = functions.map(|(function, _)| Facts {
            values: vec![None; function.expressions.len()],
            indices: vec![None; function.expressions.len()],
            splits: HashMap::new(),
        });
        Self(facts.collect())
    }

    /// `None` is the entry point.
    pub fn of(&self, function: Option<Handle<Function>>) -> &Facts {
        &self.0[function.map_or(self.0.len() - 1, Handle::index)]
    }
}

/// One inlined copy of a function, and the address of a statement in it.
type Site = (usize, usize);

/// What lasts from one pass to the next.
#[derive(Default)]
struct Memory {
    /// The number of the copy that each call makes.
    copies: HashMap<Site, usize>,
    /// For each loop, the variables that it changes.
    loops: HashMap<Site, BTreeMap<usize, Carried>>,
    constants: HashMap<Value, Interval>,
    steps: usize,
}

struct Pass<'a> {
    module: &'a Module,
    info: &'a ModuleInfo,
    target: Target<'a>,
    memory: &'a mut Memory,
    found: Analysis,
    is_settled: bool,
    symbols: Symbols,
    forms: HashMap<Form, Symbol>,
    /// The members and components of the values that were composed of them.
    parts: HashMap<(Symbol, u32), Item>,
    implications: HashMap<Symbol, Implications>,
}

/// One inlined call.
struct Frame<'a> {
    function: &'a Function,
    info: &'a FunctionInfo,
    /// The function's place in the [`Analysis`].
    id: usize,
    copy: usize,
    arguments: Vec<Item>,
    values: Vec<Option<Item>>,
    /// The slot of its result. Its variables follow.
    result: usize,
    /// What holds after the jumps so far to each of the innermost targets.
    broken: Option<State>,
    continued: Option<State>,
    returned: Option<State>,
}

impl<'a> Pass<'a> {
    fn new(
        module: &'a Module,
        info: &'a ModuleInfo,
        target: Target<'a>,
        memory: &'a mut Memory,
    ) -> Self {
        Self {
            module,
            info,
            target,
            memory,
            found: Analysis::empty(module, info),
            is_settled: true,
            symbols: Symbols::default(),
            forms: HashMap::new(),
            parts: HashMap::new(),
            implications: HashMap::new(),
        }
    }

    fn entry_point(&mut self) {
        let module = self.module;
        let mut state = State::default();
        // Every global has a slot, so that its handle is its index.
        for (_, global) in module.global_variables.iter() {
            let init = global
                .init
                .filter(|_| global.space == AddressSpace::Private);
            let range = init.map_or(Interval::exactly(0), |init| self.constant(init));
            (state.variables).push(self.symbols.item(Known::uniform(range)));
        }
        let inputs = module.entry_points[0].function.arguments.iter();
        let inputs = inputs.map(|it| self.input(it.ty, &it.binding)).collect();
        self.inline(None, 0, inputs, state);
    }

    fn input(&mut self, ty: Handle<Type>, binding: &Option<naga::Binding>) -> Item {
        let module = self.module;
        if let TypeInner::Struct { members, .. } = &module.types[ty].inner {
            let parts = Vec::from_iter(members.iter().map(|it| self.input(it.ty, &it.binding)));
            return self.compose(&parts);
        }
        let size = module.entry_points[0].workgroup_size;
        let threads: u32 = size.iter().product();
        let below = |count: u32| Interval::new(0, i64::from(count) - 1);
        let subgroups = match self.target {
            Target::Cuda { .. } => Some(threads.div_ceil(32)),
            Target::Driver { subgroups } => subgroups,
        };
        let along = |axis: usize| match (size[axis], size[..axis].iter().product::<u32>()) {
            (1, _) => Varies::NEVER,
            (_, before) if before % 32 == 0 => Varies::NEVER,
            (length, 1) if length % 32 == 0 => Varies::BY_LANE,
            _ => Varies::FREELY,
        };
        let (range, varies) = match binding.as_ref().and_then(naga::Binding::to_built_in) {
            Some(id @ (BuiltIn::LocalInvocationId | BuiltIn::GlobalInvocationId)) => {
                let parts = [0, 1, 2].map(|axis| {
                    let (range, varies) = match id {
                        BuiltIn::LocalInvocationId => (below(size[axis]), along(axis)),
                        _ => (Interval::ANY, along(axis)),
                    };
                    self.symbols.item(Known { range, varies })
                });
                return self.compose(&parts);
            }
            Some(BuiltIn::LocalInvocationIndex) => (below(threads), Varies::BY_LANE),
            Some(BuiltIn::SubgroupId) => (subgroups.map_or(Interval::ANY, below), Varies::NEVER),
            _ if matches!(self.target, Target::Driver { .. }) => (Interval::ANY, Varies::FREELY),
            Some(BuiltIn::SubgroupInvocationId) => (below(threads.min(32)), Varies::BY_LANE),
            Some(BuiltIn::SubgroupSize) => (Interval::exactly(32), Varies::NEVER),
            Some(BuiltIn::NumSubgroups) => (
                Interval::exactly(threads.div_ceil(32).into()),
                Varies::NEVER,
            ),
            Some(BuiltIn::WorkGroupId | BuiltIn::NumWorkGroups) => (Interval::ANY, Varies::NEVER),
            _ => (Interval::ANY, Varies::FREELY),
        };
        self.symbols.item(Known { range, varies })
    }
}
