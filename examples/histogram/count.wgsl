// Adds the bytes of one chunk to 256 counters of 64 bits.

// The zeros that fill up the chunk's last 16 bytes, and are not to be counted.
@group(0) @binding(0) var<uniform> padding: u32;
@group(0) @binding(1) var<storage> chunk: array<vec4<u32>>;
// For each byte, the counter that it goes to.
@group(0) @binding(2) var<storage> table: array<u32, 256>;
// Each counter's low word and then its high word, since 64-bit atomics are not on every device.
@group(0) @binding(3) var<storage, read_write> counts: array<atomic<u32>, 512>;

var<workgroup> bins: array<atomic<u32>, 256>;

fn count_word(word: u32) {
    atomicAdd(&bins[word & 0xff], 1u);
    atomicAdd(&bins[(word >> 8) & 0xff], 1u);
    atomicAdd(&bins[(word >> 16) & 0xff], 1u);
    atomicAdd(&bins[word >> 24], 1u);
}

@compute @workgroup_size(256)
fn count_bytes(
    @builtin(global_invocation_id) id: vec3<u32>,
    @builtin(local_invocation_index) byte: u32,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    let len = arrayLength(&chunk);
    let stride = groups.x * 256;
    for (var at = id.x; at < len; at += stride) {
        let words = chunk[at];
        let first = words.x & 0xff;
        // In a run of one byte, all threads would queue for the same bin sixteen times.
        if all(words == vec4(first * 0x01010101)) {
            atomicAdd(&bins[first], 16u);
        } else {
            count_word(words.x);
            count_word(words.y);
            count_word(words.z);
            count_word(words.w);
        }
    }
    if id.x == (len - 1) % stride {
        atomicSub(&bins[0], padding);
    }
    workgroupBarrier();

    let found = atomicLoad(&bins[byte]);
    if found > 0 {
        let low = 2 * table[byte];
        let before = atomicAdd(&counts[low], found);
        if before + found < before {
            atomicAdd(&counts[low + 1], 1u);
        }
    }
}
