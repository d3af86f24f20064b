//! What gpulane's own crates share. It is no part of the API: any release may change it, which is
//! why those crates depend on each other's exact versions.

pub use inventory;

pub use crate::collective::WeakCollective;
pub use crate::error::panic_text;
pub use crate::lock::lock;
pub use crate::order::{Unheard, unheard};
pub use crate::profile::observer as profiler;
pub use crate::range::sinks::Starter;
