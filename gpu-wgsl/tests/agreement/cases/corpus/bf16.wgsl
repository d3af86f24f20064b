enable bf16;
alias Stored = bf16;
struct Mixed { scale: f32, pair: vec2<bf16>, last: bf16 }

@group(0) @binding(0) var<storage> mixed: array<Mixed>;
@group(0) @binding(1) var<storage, read_write> ones: array<Stored>;
@group(0) @binding(2) var<storage, read_write> pairs: array<vec2<bf16>>;
@group(0) @binding(3) var<storage, read_write> quads: array<vec4<Stored>>;
var<workgroup> tile: array<bf16, 64>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) me: u32) {
    let i = id.x;
    let item = mixed[i];
    tile[me] = item.last;
    workgroupBarrier();
    // These products are exact in `f32`, and most need rounding to `bf16`.
    ones[i] = select(to_bf16(from_bf16(ones[i]) * from_bf16(tile[63 - me])), bf16(), me == 3);
    pairs[i] = to_bf16x2(from_bf16x2(item.pair) * item.scale);
    quads[i] = to_bf16x4(from_bf16x4(quads[i]).wzyx * item.scale);
    quads[i].y = item.pair.x;
}
