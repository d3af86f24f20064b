// Loads, stores and atomics on runtime-sized arrays, at indices just and far out of range.
struct Item { point: vec3<u32>, cells: array<u32, 3> }
struct List { count: atomic<u32>, items: array<Item> }
@group(0) @binding(0) var<storage> indices: array<u32, 128>;
@group(0) @binding(1) var<storage> input: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> words: array<u32>;
@group(0) @binding(3) var<storage, read_write> list: List;
@group(0) @binding(4) var<storage, read_write> counters: array<atomic<u32>>;

fn probe(i: u32) {
    words[i] = input[i].w + input[i32(i)][i] + words[-i32(i)] + 1;
    list.items[i] = list.items[i + 1];
    list.items[i].cells[i] += list.items[~i].point[i] + 1;
    atomicAdd(&list.count, atomicAdd(&counters[i], 1) + atomicLoad(&counters[i + 1]) + 1);
    atomicStore(&counters[i * 2], u32(atomicCompareExchangeWeak(&counters[i * 3], 0, 1).exchanged));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    probe(indices[id.x]);
    probe(arrayLength(&words) + id.x);
    probe(1u << (id.x % 32));
    words[100000] = input[100000].x;
}
