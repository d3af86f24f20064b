//! Tells whether a thread is blocked, where the system shows that.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpu_wgsl::Compiling;

#[derive(Clone)]
pub(super) struct Probe {
    /// Where Linux shows the thread's state.
    stat: Arc<Path>,
    compiling: Compiling,
}

impl Probe {
    pub fn of_this_thread() -> Option<Self> {
        let task = fs::read_link("/proc/thread-self").ok()?;
        Some(Self {
            stat: PathBuf::from("/proc").join(task).join("stat").into(),
            compiling: Compiling::of_this_thread(),
        })
    }

    /// A thread that compiles WGSL is at work, though it sleeps while another does it.
    pub fn is_asleep(&self) -> Option<bool> {
        let text = fs::read_to_string(&self.stat).ok()?;
        Some(text.rsplit_once(") ")?.1.starts_with('S') && !self.compiling.is_set())
    }
}
