//! Finds the kernel behind a backend's module, so that a launch need not carry its name.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use crate::backend::{KernelCode, Module};
use crate::sync::lock;

struct Known {
    /// Keeps the address from going to another module.
    module: Weak<dyn Module>,
    name: Arc<str>,
    code: Weak<KernelCode>,
}

struct Modules {
    by_address: BTreeMap<usize, Known>,
    /// How many were alive when the dead were last removed.
    alive: usize,
}

static MODULES: Mutex<Modules> = Mutex::new(Modules {
    by_address: BTreeMap::new(),
    alive: 0,
});

/// Called for every module, since a profile may start after it was loaded.
pub(crate) fn loaded(module: &Arc<dyn Module>, code: &Arc<KernelCode>) {
    let mut modules = lock(&MODULES);
    if modules.by_address.len() > 2 * modules.alive {
        (modules.by_address).retain(|_, known| known.module.strong_count() > 0);
        modules.alive = modules.by_address.len();
    }
    let known = Known {
        module: Arc::downgrade(module),
        name: code.name.clone(),
        code: Arc::downgrade(code),
    };
    modules.by_address.insert(Arc::as_ptr(module).addr(), known);
}

pub(super) fn kernel_of(module: &Arc<dyn Module>) -> Option<(Arc<str>, Weak<KernelCode>)> {
    let modules = lock(&MODULES);
    let known = modules.by_address.get(&Arc::as_ptr(module).addr())?;
    Some((known.name.clone(), known.code.clone()))
}
