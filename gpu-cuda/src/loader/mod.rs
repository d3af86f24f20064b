//! Finds and loads NVIDIA's shared libraries.

pub(crate) mod search;

use std::ffi::c_void;
use std::path::{Path, PathBuf};

use gpu_core::backend::setting;
use gpu_core::{Error, ErrorKind, Result};

/// A library that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// The file that was loaded.
    pub path: PathBuf,
    /// Its version, as NVIDIA writes it.
    pub version: String,
}

/// What to look for.
pub(crate) struct Wanted<'a> {
    pub what: &'static str,
    pub setting: &'static str,
    /// File names, best first. A `*` stands for any text.
    pub names: &'a [&'a str],
    /// Whether toolkits and Python environments can hold it.
    pub in_toolkits: bool,
    pub install: &'static str,
}

/// A loaded library. It is never unloaded, so its functions stay valid.
pub(crate) struct Library {
    library: &'static libloading::Library,
    what: &'static str,
    install: &'static str,
    opened: PathBuf,
}

impl Library {
    pub fn find(wanted: &Wanted<'_>) -> Result<Self> {
        let Wanted {
            what,
            setting: variable,
            names,
            install,
            ..
        } = *wanted;
        // Why a file that exists would not load says more than any list of files that do not.
        let mut refusal = None;
        let mut first_in = |files: &mut dyn Iterator<Item = PathBuf>| {
            for file in files {
                match open(&file) {
                    Ok(library) => {
                        return Some(Self {
                            library,
                            what,
                            install,
                            opened: file,
                        });
                    }
                    Err(cause) if file.is_absolute() && file.exists() => {
                        refusal = refusal.take().or(Some(cause))
                    }
                    Err(_) => {}
                }
            }
            None
        };
        let inside = |folder: PathBuf| {
            names
                .iter()
                .flat_map(move |name| search::files(&folder, name))
        };

        let (found, tried) = if let Some(path) = setting(variable) {
            let path = std::path::absolute(&path).unwrap_or_else(|_| path.into());
            let tried = format!("{}, which {variable} names", path.display());
            (
                if path.is_dir() {
                    first_in(&mut inside(path))
                } else {
                    first_in(&mut [path].into_iter())
                },
                tried,
            )
        } else {
            let folders = wanted
                .in_toolkits
                .then(search::folders)
                .into_iter()
                .flatten();
            let elsewhere = if wanted.in_toolkits {
                ", under CUDA_HOME, in conda and in pip's nvidia/*/lib"
            } else {
                ""
            };
            let tried = format!("{} on the loader's path{elsewhere}", names.join(" and "));
            (
                first_in(
                    &mut names
                        .iter()
                        .map(PathBuf::from)
                        .chain(folders.flat_map(inside)),
                ),
                tried,
            )
        };
        found.ok_or_else(|| {
            let refusal = refusal.map(|cause| format!(" ({cause})")).unwrap_or_default();
            Error::new(ErrorKind::Unavailable, format_args!("{what} was not found: tried {tried}{refusal}; {install}, or set {variable} to its file"))
        })
    }

    /// # Safety
    ///
    /// `F` is the type of the function `name`.
    pub unsafe fn optional<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<F>(name) }
            .ok()
            .map(|symbol| *symbol)
    }

    /// # Safety
    ///
    /// `F` is the type of the function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: this is what the caller promises.
        unsafe { self.optional(name) }.ok_or_else(|| self.lacks(name))
    }

    pub fn lacks(&self, name: &str) -> Error {
        let Self {
            what,
            install,
            opened,
            ..
        } = self;
        Error::new(
            ErrorKind::Unavailable,
            format_args!(
                "{what} ({}) is too old: it lacks {name}; {install}",
                opened.display()
            ),
        )
    }

    /// The file that holds the function `name`, which the loader may have chosen.
    pub fn path(&self, name: &str) -> PathBuf {
        // SAFETY: any symbol can be taken as an address.
        let address = unsafe { self.optional::<*const c_void>(name) };
        address
            .and_then(file_of)
            .unwrap_or_else(|| self.opened.clone())
    }
}

pub(crate) fn open(file: &Path) -> Result<&'static libloading::Library, String> {
    // SAFETY: loading runs the library's initialisers. The file has the name of one of NVIDIA's
    // libraries, or was named by the user, and is trusted as a linked library would be.
    match unsafe { libloading::Library::new(file) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error)
            .map_or_else(|| error.to_string(), ToString::to_string)),
    }
}

#[cfg(unix)]
fn file_of(address: *const c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address and fills `info` when it succeeds. The name then lives as
    // long as the library, which is for ever.
    let name = unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    }?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

#[cfg(windows)]
fn file_of(address: *const c_void) -> Option<PathBuf> {
    use std::ffi::OsString;
    use std::os::windows::ffi::OsStringExt;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, address: *const c_void, module: *mut *mut c_void) -> i32;
        fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, room: u32) -> u32;
    }
    /// `GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS` and `…_UNCHANGED_REFCOUNT`.
    const FLAGS: u32 = 4 | 2;
    // No path is longer.
    let (mut module, mut name) = (std::ptr::null_mut(), vec![0; 1 << 15]);
    // SAFETY: the first call takes any address. The library is never unloaded, and `name` has the
    // room that is stated.
    let len = unsafe {
        (GetModuleHandleExW(FLAGS, address, &mut module) != 0)
            .then(|| GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32))
    }?;
    (len > 0).then(|| OsString::from_wide(&name[..len as usize]).into())
}

#[cfg(not(any(unix, windows)))]
fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}

/// Declares a struct of a library's functions, which all return a status, and `load` to fill it.
macro_rules! functions {
    ($table:ident -> $status:ty { $(fn $name:ident($($arg:ty),* $(,)?);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> $status,)*
        }

        impl $table {
            fn load(library: &$crate::loader::Library) -> gpu_core::Result<Self> {
                // SAFETY: each type is that of the function in NVIDIA's header.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use functions;
