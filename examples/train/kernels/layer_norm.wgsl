// y = (x - mean) / deviation * gain + bias, for each row. `weights` is the gains, then the biases.

const EPSILON = 1e-5;

@group(0) @binding(0) var<storage> weights: array<vec4f>;

@group(0) @binding(1) var<storage> x: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> y: array<Reals>;
@group(0) @binding(3) var<storage, read_write> keep_normal: array<Reals>;
@group(0) @binding(4) var<storage, read_write> keep_scale: array<f32>;

@compute @workgroup_size(LANES, ROWS)
fn layer_norm(@builtin(global_invocation_id) id: vec3u) {
    let width = arrayLength(&weights) / 2;
    let end = select(0, width, id.y < arrayLength(&keep_scale));
    let row = min(id.y, arrayLength(&keep_scale) - 1) * width;

    // Measuring from a member of the row keeps the variance from cancelling.
    let origin = x[row].x;
    var sums = vec4f();
    var squares = vec4f();
    for (var i = id.x; i < end; i += LANES) {
        let v = x[row + i] - origin;
        sums += v;
        squares += v * v;
    }
    let moments = row_sums(id, sums, squares) / f32(4 * width);
    let mean = origin + moments.x;
    let scale = inverseSqrt(max(moments.y - moments.x * moments.x, 0) + EPSILON);

    if id.x == 0 && end > 0 { keep_scale[id.y] = scale; }
    for (var i = id.x; i < end; i += LANES) {
        let normal = (x[row + i] - mean) * scale;
        keep_normal[row + i] = narrow(normal);
        y[row + i] = narrow(normal * weights[i] + weights[width + i]);
    }
}

@group(0) @binding(1) var<storage> normal: array<Reals>;
@group(0) @binding(2) var<storage> scale: array<f32>;
@group(0) @binding(3) var<storage> dy: array<Reals>;
@group(0) @binding(4) var<storage, read_write> dx: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> dx_rounded: array<Reals>;
@group(0) @binding(6) var<storage, read_write> dx_parts: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> d_weights_parts: array<vec4f>;

// For each row: its gradient's mean, its slope along `normal`, and the row's scale.
var<workgroup> trends: array<vec3f, ROWS>;

// Adds to `dx`, which already holds the gradient that came down the residual path. Each workgroup also
// leaves one part of the sums of the columns of `dx`, and of the gradient of `weights`.
@compute @workgroup_size(LANES, ROWS)
fn layer_norm_backward(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) me: u32) {
    let width = arrayLength(&weights) / 2;
    let inside = id.y < arrayLength(&scale);
    var sums = vec4f();
    var aligned = vec4f();
    for (var i = id.x; i < select(0, width, inside); i += LANES) {
        let d = widen(dy[id.y * width + i]) * weights[i];
        sums += d;
        aligned += d * widen(normal[id.y * width + i]);
    }
    let means = row_sums(id, sums, aligned) / f32(4 * width);
    if id.x == 0 && inside { trends[id.y % ROWS] = vec3(means, scale[id.y]); }
    workgroupBarrier();

    // From here on a thread has a column of the workgroup's rows.
    let part = id.y / ROWS;
    let rows = min(ROWS, arrayLength(&scale) - part * ROWS);
    for (var i = me; i < width; i += LANES * ROWS) {
        let gain = weights[i];
        var d_gain = vec4f();
        var d_bias = vec4f();
        var column = vec4f();
        for (var row = 0u; row < rows; row += 4) {
            // Four rows are read before any is written, so that their loads overlap.
            let at = (part * ROWS + row) * width + i;
            var results = mat4x4f();
            for (var r = 0u; r < 4; r++) {
                let trend = trends[row + r];
                let d = widen(dy[at + r * width]);
                let n = widen(normal[at + r * width]);
                d_gain += d * n;
                d_bias += d;
                results[r] = dx[at + r * width] + (d * gain - trend.x - n * trend.y) * trend.z;
            }
            for (var r = 0u; r < 4; r++) {
                column += results[r];
                dx[at + r * width] = results[r];
                dx_rounded[at + r * width] = narrow(results[r]);
            }
        }
        dx_parts[part * width + i] = column;
        d_weights_parts[2 * part * width + i] = d_gain;
        d_weights_parts[(2 * part + 1) * width + i] = d_bias;
    }
}
