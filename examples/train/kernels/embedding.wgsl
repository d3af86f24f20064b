// A token starts as its row of one table plus its place's row of another.

@group(0) @binding(0) var<uniform> width: u32;
@group(0) @binding(1) var<storage> tokens: array<u32>;

@group(0) @binding(2) var<storage> table: array<vec4f>;
@group(0) @binding(3) var<storage> places: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> x: array<vec4f>;

@compute @workgroup_size(256)
fn embed(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&x) { return; }
    x[id.x] = table[tokens[id.x / width] * width + id.x % width] + places[id.x % arrayLength(&places)];
}

// `order` lists the rows by their tokens, so that equal tokens make a run. One thread sums a column
// of a run, which needs no atomics and gives the same bits each time. A frequent token has a long run,
// so a first pass sums each piece of a run that lies in one chunk into that piece's first row.
const CHUNK = 64u;

@group(0) @binding(2) var<storage> order: array<u32>;
@group(0) @binding(3) var<storage, read_write> dx: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> d_table: array<vec4f>;

fn starts_run(i: u32) -> bool { return i == 0 || tokens[order[i - 1]] != tokens[order[i]]; }

// A column's sum over the row `first` of `order`, and every `step`-th of its run before `end`.
fn run_sum(column: u32, first: u32, step: u32, end: u32) -> vec4f {
    let token = tokens[order[first]];
    var total = dx[order[first] * width + column];
    for (var i = (first / step + 1) * step; i < min(end, arrayLength(&order)); i += step) {
        if tokens[order[i]] != token { break; }
        total += dx[order[i] * width + column];
    }
    return total;
}

@compute @workgroup_size(32, 4)
fn embed_pieces(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= width || !(id.y % CHUNK == 0 || starts_run(id.y)) { return; }
    dx[order[id.y] * width + id.x] = run_sum(id.x, id.y, 1, (id.y / CHUNK + 1) * CHUNK);
}

// Adds to `d_table`, which already holds the gradient that it has as the output layer.
@compute @workgroup_size(32, 4)
fn embed_backward(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= width || !starts_run(id.y) { return; }
    d_table[tokens[order[id.y]] * width + id.x] += run_sum(id.x, id.y, CHUNK, arrayLength(&order));
}
