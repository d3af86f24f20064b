// GELU in its tanh form, as in GPT-2.

const ROOT = 0.7978845608; // √(2/π)
const CUBIC = 0.044715;

// (1 + tanh(u)) / 2 is the logistic function of 2u. The bound keeps `exp` finite.
fn gate(v: vec4f) -> vec4f {
    return 1 / (1 + exp(min(-2 * ROOT * (v + CUBIC * v * v * v), vec4(80.0))));
}

@group(0) @binding(0) var<storage> x: array<vec4f>;

@group(0) @binding(1) var<storage, read_write> y: array<vec4f>;

@compute @workgroup_size(256)
fn gelu(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&x) { y[id.x] = x[id.x] * gate(x[id.x]); }
}

@group(0) @binding(1) var<storage, read_write> gradient: array<vec4f>;

// Turns the gradient of `y` into that of `x`.
@compute @workgroup_size(256)
fn gelu_backward(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&x) { return; }
    let v = x[id.x];
    let g = gate(v);
    gradient[id.x] *= g + v * g * (1 - g) * 2 * ROOT * (1 + 3 * CUBIC * v * v);
}
