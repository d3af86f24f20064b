// How activations and the weights' working copy are stored in mixed precision.

enable bf16;

alias Reals = vec4<bf16>;

fn widen(stored: Reals) -> vec4f { return from_bf16x4(stored); }
fn narrow(exact: vec4f) -> Reals { return to_bf16x4(exact); }
