//! Just enough of NVRTC to see that a source compiles. It needs no GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::ptr::{null, null_mut};

use libloading::Library;

type Program = *mut c_void;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    *const c_void,
    *const c_void,
) -> c_int;

pub struct Nvrtc(Library);

impl Nvrtc {
    pub fn open() -> Result<Self, String> {
        let script = "import nvidia, glob; print(*(f for p in nvidia.__path__ for f in glob.glob(p + '/*/lib/libnvrtc.so.*')), sep='\\n')";
        let from_pip = Command::new("python3")
            .args(["-c", script])
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default();
        let from_pip = String::from_utf8_lossy(&from_pip);
        for path in ["libnvrtc.so.13", "libnvrtc.so.12"]
            .into_iter()
            .chain(from_pip.lines())
            .map(PathBuf::from)
        {
            // NVRTC opens its other half by name, which works outside the loader's path only if
            // that is already loaded.
            let siblings = path
                .parent()
                .and_then(|folder| folder.read_dir().ok())
                .into_iter()
                .flatten()
                .flatten();
            for sibling in siblings.filter(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with("libnvrtc-builtins.so")
            }) {
                // SAFETY: it is NVIDIA's library, whose initialisers have no preconditions.
                std::mem::forget(unsafe { Library::new(sibling.path()) });
            }
            // SAFETY: as above.
            if let Ok(library) = unsafe { Library::new(&path) } {
                return Ok(Self(library));
            }
        }
        Err("no NVRTC: pip install nvidia-cuda-nvrtc".into())
    }

    /// Compiles down to machine code, so that inline PTX is checked too.
    pub fn compile(&self, source: &str) -> Result<(), String> {
        let source = CString::new(source).map_err(|error| error.to_string())?;
        let options = [c"--gpu-architecture=sm_90".as_ptr()];
        // SAFETY: the types are those of `nvrtc.h`. The strings outlive the calls, the log has the
        // size that NVRTC asked for, and the program is destroyed once, last.
        unsafe {
            let create = self.0.get::<Create>(b"nvrtcCreateProgram").unwrap();
            let compile = self
                .0
                .get::<unsafe extern "C" fn(Program, c_int, *const *const c_char) -> c_int>(
                    b"nvrtcCompileProgram",
                )
                .unwrap();
            let log_size = self
                .0
                .get::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(
                    b"nvrtcGetProgramLogSize",
                )
                .unwrap();
            let get_log = self
                .0
                .get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(b"nvrtcGetProgramLog")
                .unwrap();
            let destroy = self
                .0
                .get::<unsafe extern "C" fn(*mut Program) -> c_int>(b"nvrtcDestroyProgram")
                .unwrap();

            let (mut program, mut size) = (null_mut(), 0);
            assert_eq!(
                create(
                    &mut program,
                    source.as_ptr(),
                    c"kernel.cu".as_ptr(),
                    0,
                    null(),
                    null()
                ),
                0
            );
            let status = compile(program, options.len() as c_int, options.as_ptr());
            assert_eq!(log_size(program, &mut size), 0);
            let mut log = vec![0; size];
            get_log(program, log.as_mut_ptr());
            destroy(&mut program);
            if status == 0 {
                Ok(())
            } else {
                Err(String::from_utf8_lossy(&log).into_owned())
            }
        }
    }
}
