//! The simulator, through the safe handles and through the raw traits.

mod kernels;
mod order;
