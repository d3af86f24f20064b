//! Readable names for the C++ kernels of other libraries.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use gpu_core::internal::lock;

const CACHED: usize = 4096;

pub(super) fn readable(symbol: &CStr) -> Arc<str> {
    static NAMES: Mutex<BTreeMap<CString, Arc<str>>> = Mutex::new(BTreeMap::new());
    let mut names = lock(&NAMES);
    if let Some(name) = names.get(symbol) {
        return name.clone();
    }
    let name: Arc<str> = match demangle(symbol) {
        Some(full) => without_signature(&full).into(),
        None => symbol.to_string_lossy().into(),
    };
    if names.len() < CACHED {
        names.insert(symbol.to_owned(), name.clone());
    }
    name
}

/// A kernel returns `void`, and its template arguments say more than its parameters.
fn without_signature(full: &str) -> &str {
    let mut depth = 0;
    let parameters = full.bytes().rposition(|byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0 && byte == b'('
    });
    let name = &full[..parameters.unwrap_or(full.len())];
    name.strip_prefix("void ").unwrap_or(name)
}

/// The C++ runtime does it, where there is one.
#[cfg(unix)]
fn demangle(symbol: &CStr) -> Option<String> {
    use std::ffi::{c_char, c_int};
    use std::ptr::null_mut;

    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;
    // Any short name is also the mangled name of some type.
    symbol.to_bytes().starts_with(b"_Z").then_some(())?;
    static DEMANGLE: std::sync::LazyLock<Option<Demangle>> = std::sync::LazyLock::new(|| {
        let runtime = crate::loader::open("libstdc++.so.6".as_ref()).ok()?;
        // SAFETY: this is the function's type in the C++ ABI, and the library is never unloaded.
        Some(*unsafe { runtime.get::<Demangle>("__cxa_demangle") }.ok()?)
    });
    // SAFETY: given no buffer, it returns null or a C string from `malloc`, which is freed once.
    unsafe {
        let name = (*DEMANGLE)?(symbol.as_ptr(), null_mut(), null_mut(), &mut 0);
        let full = (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned());
        libc::free(name.cast());
        full
    }
}

#[cfg(not(unix))]
fn demangle(_: &CStr) -> Option<String> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::readable;

    #[test]
    fn a_mangled_kernel_gets_its_name_and_template_arguments() {
        assert_eq!(
            &*readable(c"_ZN3lib5scaleIfEEvPT_PFviE"),
            "lib::scale<float>"
        );
        assert_eq!(&*readable(c"f"), "f");
        assert_eq!(&*readable(c"_Z!"), "_Z!");
    }
}
