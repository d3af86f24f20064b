// One step of AdamW over all the parameters, as `torch.optim.AdamW` takes it.

struct Settings {
    rate: f32,
    decay: f32,
    beta1: f32,
    beta2: f32,
    epsilon: f32,
    // 1 - beta to the power of the step's number.
    correction1: f32,
    correction2: f32,
}

// A graph freezes uniforms, and the corrections change with each step. So this is a buffer.
@group(0) @binding(0) var<storage> settings: Settings;
@group(0) @binding(1) var<storage> gradients: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> means: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> squares: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> parameters: array<vec4f>;

@compute @workgroup_size(256)
fn adamw(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&parameters) { return; }
    let s = settings;
    let gradient = gradients[id.x];
    let mean = mix(gradient, means[id.x], s.beta1);
    let square = mix(gradient * gradient, squares[id.x], s.beta2);
    means[id.x] = mean;
    squares[id.x] = square;
    let change = mean / s.correction1 / (sqrt(square / s.correction2) + s.epsilon);
    parameters[id.x] -= s.rate * (change + s.decay * parameters[id.x]);
}
