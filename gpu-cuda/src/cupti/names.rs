//! Readable names for the C++ kernels of other libraries.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use cpp_demangle::{DemangleOptions, Symbol};
use gpu_core::internal::lock;

const CACHED: usize = 4096;

pub(super) fn readable(symbol: &CStr) -> Arc<str> {
    static NAMES: Mutex<BTreeMap<CString, Arc<str>>> = Mutex::new(BTreeMap::new());
    let mut names = lock(&NAMES);
    if let Some(name) = names.get(symbol) {
        return name.clone();
    }
    let name: Arc<str> = match demangle(symbol) {
        Some(name) => name.into(),
        None => symbol.to_string_lossy().into(),
    };
    if names.len() < CACHED {
        names.insert(symbol.to_owned(), name.clone());
    }
    name
}

/// A kernel returns `void`, and its template arguments say more than its parameters.
fn demangle(symbol: &CStr) -> Option<String> {
    // Any short name is also the mangled name of some type.
    let mangled = Some(symbol.to_bytes()).filter(|it| it.starts_with(b"_Z"))?;
    let options = DemangleOptions::new().no_params().no_return_type();
    Symbol::new(mangled)
        .ok()?
        .demangle_with_options(&options)
        .ok()
}

#[cfg(test)]
mod tests {
    use super::readable;

    #[test]
    fn a_mangled_kernel_gets_its_name_and_template_arguments() {
        assert_eq!(
            &*readable(c"_ZN3lib5scaleIfEEvPT_PFviE"),
            "lib::scale<float>"
        );
        assert_eq!(
            &*readable(c"_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_"),
            "at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>, std::array<char*, (unsigned long)1> >"
        );
        assert_eq!(&*readable(c"f"), "f");
        assert_eq!(&*readable(c"_Z!"), "_Z!");
    }
}
