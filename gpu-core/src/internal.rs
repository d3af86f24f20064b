//! What gpulane's own crates share. It is no part of the API: any release may change it, which is
//! why those crates depend on each other's exact versions.

pub use crate::collective::WeakCollective;
pub use crate::lock::lock;
