//! Matrix products and attention, on every backend.
