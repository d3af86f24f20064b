// Overrides by name and by id, given and defaulted, in every place that takes one.
override width: u32;
@id(7) override bias: i32 = 1;
override flip = false;
override gain = 0.5;
override rows = width / 4;
@group(0) @binding(0) var<storage, read_write> out: array<vec2<f32>>;
var<workgroup> cells: array<i32, width * rows>;
var<private> start = bias * 2;

@compute @workgroup_size(width, rows)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    var offset = bias;
    cells[local] = i32(local) + start;
    workgroupBarrier();
    let other = select(local, width * rows - 1 - local, flip);
    out[group.x * width * rows + local] = vec2(gain, 2 * gain) * f32(cells[other] + offset);
}
