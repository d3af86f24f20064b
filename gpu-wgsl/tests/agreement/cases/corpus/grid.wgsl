// Every built-in input, on a grid and a workgroup with three different axes.
struct Inputs { @builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32 }
struct Seen { global: vec3<u32>, index: u32, local: vec3<u32>, group: vec3<u32>, groups: vec3<u32> }
@group(0) @binding(0) var<storage, read_write> out: array<Seen>;

@compute @workgroup_size(5, 3, 2)
fn main(
    @builtin(global_invocation_id) global: vec3<u32>,
    inputs: Inputs,
    @builtin(local_invocation_id) local: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    let group = inputs.group;
    let at = ((group.z * groups.y + group.y) * groups.x + group.x) * 30 + inputs.index;
    out[at].global = global;
    out[at].index = inputs.index;
    out[at].local = local;
    out[at].group = group;
    out[at].groups = groups;
}
