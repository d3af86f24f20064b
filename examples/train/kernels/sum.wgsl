// Adds up the arrays that lie one after the other in `parts`, always in the same order.

@group(0) @binding(0) var<storage> parts: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> total: array<vec4f>;

// Eight threads share each sum, since there may be many parts of few numbers.
var<workgroup> shares: array<array<vec4f, 16>, 8>;

@compute @workgroup_size(16, 8)
fn sum_parts(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_id) me: vec3u) {
    let length = arrayLength(&total);
    var sum = vec4f();
    if id.x < length {
        for (var at = me.y * length + id.x; at < arrayLength(&parts); at += 8 * length) { sum += parts[at]; }
    }
    shares[me.y][me.x] = sum;
    workgroupBarrier();
    if id.x < length && me.y == 0 {
        for (var other = 1u; other < 8; other++) { sum += shares[other][me.x]; }
        total[id.x] = sum;
    }
}
