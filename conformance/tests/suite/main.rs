//! The suite on the backends that live here.

mod minimal;

use std::sync::Arc;

use gpu_conformance::Subject;

gpu_conformance::suite!(Subject::new("minimal", || Ok(Arc::new(minimal::Minimal))));
