// A token is its byte's row of a table plus its place's row of another.

@group(0) @binding(0) var<uniform> row_vectors: u32;
@group(0) @binding(1) var<storage> tokens: array<u32>;

@group(0) @binding(2) var<storage> bytes: array<vec4f>;
@group(0) @binding(3) var<storage> places: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> x: array<vec4f>;

@compute @workgroup_size(64)
fn embed(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&x) { return; }
    let byte = tokens[id.x / row_vectors];
    x[id.x] = bytes[byte * row_vectors + id.x % row_vectors] + places[id.x % arrayLength(&places)];
}

@group(0) @binding(2) var<storage> dx: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> parts: array<vec4f>;

// Adds each token's gradient to its byte's row, in one table for each `id.y`. A thread has a column
// of that table to itself, so this needs no atomics, and gives the same bits on every run.
@compute @workgroup_size(32)
fn embed_backward(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    if id.x >= row_vectors { return; }
    for (var token = id.y; token < arrayLength(&tokens); token += groups.y) {
        parts[(256 * id.y + tokens[token]) * row_vectors + id.x] += dx[token * row_vectors + id.x];
    }
}
