// WGSL's layout rules, in uniforms and storage. Whole values are stored, and padding must survive.
struct Inner { flag: u32, direction: vec3<f32> }
struct Body {
    position: vec3<f32>,
    id: u32,
    @size(24) mass: f32,
    spin: mat3x3<f32>,
    @align(32) pair: vec2<i32>,
    parts: array<Inner, 2>,
    corners: array<vec3<u32>, 2>,
    small: mat3x2<f32>,
}
struct World { count: u32, bodies: array<Body> }
struct Points { items: array<vec3<f32>> }
struct Settings { scale: f32, turn: mat4x3<f32>, inner: Inner, steps: array<vec4<i32>, 3> }

@group(0) @binding(0) var<uniform> settings: Settings;
@group(0) @binding(2) var<uniform> shift: vec3<f32>;
@group(0) @binding(3) var<storage> before: World;
@group(0) @binding(4) var<storage> unused: array<u32>;
@group(0) @binding(5) var<storage, read_write> after: World;
@group(0) @binding(8) var<storage, read_write> points: Points;
@group(0) @binding(9) var<storage, read_write> summary: Inner;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    var body = before.bodies[arrayLength(&before.bodies) - 1 - i];
    body.position = settings.turn * vec4(body.position, settings.scale) + shift;
    body.spin[i % 3][i % 2] = settings.turn[i % 4].z;
    body.pair += settings.steps[i % 3].yw;
    body.parts[i % 2] = settings.inner;
    switch i % 3 {
        case 0u: { after.bodies[i] = body; }
        case 1u: { after.bodies[i].parts = body.parts; after.bodies[i].spin = body.spin; }
        default: { after.bodies[i].corners = body.corners; after.bodies[i].small[2].y = body.mass; }
    }
    points.items[i] = body.position + before.bodies[i].spin[1];
    if i == 0 {
        after.count = before.count + arrayLength(&after.bodies) + arrayLength(&points.items);
        summary = Inner(body.id, shift);
    }
}
