// Three steps of diffusion along n cells with zeros beyond them. A tile has 3 cells of halo each side.
@group(0) @binding(0) var<uniform> n: u32;
@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> cells: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) me: u32) {
    // Left of the first cell this wraps, and so is past n.
    let i = group.x * 122 + me - 3;
    if i < n { cells[me] = x[i]; }
    workgroupBarrier();
    for (var step = 0; step < 3; step++) {
        var next = cells[me] / 2;
        if me > 0 { next += cells[me - 1] / 4; }
        if me < 127 { next += cells[me + 1] / 4; }
        workgroupBarrier();
        if i < n { cells[me] = next; }
        workgroupBarrier();
    }
    if me < 3 || me >= 125 { return; }
    if i < n { y[i] = cells[me]; }
}
