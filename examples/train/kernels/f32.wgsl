// How activations and the weights' working copy are stored in full precision.

alias Reals = vec4f;

fn widen(stored: Reals) -> vec4f { return stored; }
fn narrow(exact: vec4f) -> Reals { return exact; }
