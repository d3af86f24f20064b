// Sums down the columns of a matrix. They are taken in two steps, always in the same order.

@group(0) @binding(0) var<storage> matrix: array<Reals>;
@group(0) @binding(1) var<storage, read_write> new_parts: array<vec4f>;

// Each `id.y` leaves one part of the sums.
@compute @workgroup_size(64)
fn column_parts(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let width = arrayLength(&new_parts) / groups.y;
    if id.x >= width { return; }
    var column = vec4f();
    for (var at = 4 * id.y * width + id.x; at < arrayLength(&matrix); at += 4 * groups.y * width) {
        for (var r = 0u; r < 4; r++) { column += widen(matrix[at + r * width]); }
    }
    new_parts[id.y * width + id.x] = column;
}

@group(0) @binding(0) var<storage> parts: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> total: array<vec4f>;

var<workgroup> subtotals: array<vec4f, 256>;

// Adds up the arrays that lie one after the other in `parts`. LANES threads share each sum.
@compute @workgroup_size(ROWS, LANES)
fn sum_parts(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) me: u32) {
    let length = arrayLength(&total);
    var subtotal = vec4f();
    if id.x < length {
        for (var at = id.y * length + id.x; at < arrayLength(&parts); at += LANES * length) { subtotal += parts[at]; }
    }
    subtotals[me] = subtotal;
    for (var step = 128u; step >= ROWS; step /= 2) {
        workgroupBarrier();
        if me < step { subtotals[me] += subtotals[me + step]; }
    }
    if id.x < length && id.y == 0 { total[id.x] = subtotals[me]; }
}
