// GELU in its tanh form, as in GPT-2.

const ROOT = 0.7978845608; // √(2/π)
const CUBIC = 0.044715;
const LOG2_E = 1.4426950409;

// (1 + tanh(u)) / 2 is the logistic function of 2u. The bound keeps the power finite.
fn gate(v: vec4f) -> vec4f {
    return 1 / (1 + exp2(min(v * (-2 * ROOT * LOG2_E - 2 * ROOT * LOG2_E * CUBIC * v * v), vec4(100.0))));
}

@group(0) @binding(0) var<storage> x: array<Reals>;

@group(0) @binding(1) var<storage, read_write> y: array<Reals>;

// A thread takes four vectors, so that enough loads are in flight.
@compute @workgroup_size(256)
fn gelu(@builtin(global_invocation_id) id: vec3u) {
    let quarter = arrayLength(&x) / 4;
    if id.x >= quarter { return; }
    var v = mat4x4f();
    for (var i = 0u; i < 4; i++) { v[i] = widen(x[id.x + i * quarter]); }
    for (var i = 0u; i < 4; i++) { y[id.x + i * quarter] = narrow(v[i] * gate(v[i])); }
}

@group(0) @binding(1) var<storage, read_write> gradient: array<Reals>;
@group(0) @binding(2) var<storage, read_write> parts: array<vec4f>;

// Turns the gradient of `y` into that of `x`. Each `id.y` leaves one part of the sums of its columns.
@compute @workgroup_size(64)
fn gelu_backward(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let width = arrayLength(&parts) / groups.y;
    if id.x >= width { return; }
    var column = vec4f();
    for (var at = 4 * id.y * width + id.x; at < arrayLength(&x); at += 4 * groups.y * width) {
        var v = mat4x4f();
        var d = mat4x4f();
        for (var r = 0u; r < 4; r++) {
            v[r] = widen(x[at + r * width]);
            d[r] = widen(gradient[at + r * width]);
        }
        for (var r = 0u; r < 4; r++) {
            let g = gate(v[r]);
            let dx = d[r] * (g + v[r] * g * (1 - g) * (2 * ROOT + 6 * ROOT * CUBIC * v[r] * v[r]));
            column += dx;
            gradient[at + r * width] = narrow(dx);
        }
    }
    parts[id.y * width + id.x] = column;
}
