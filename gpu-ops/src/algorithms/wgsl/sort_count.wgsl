var<workgroup> bins: array<atomic<u32>, 256 * WORD_BYTES>;

fn count_digit(word: u32, byte: u32) { atomicAdd(&bins[256 * byte + ((word >> (8 * byte)) & 255)], 1u); }

@compute @workgroup_size(THREADS)
fn sort_count(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    start(thread);
    for (var tile = group.x; tile < tiles(); tile += groups.x) {
        atomicStore(&tables[state_at(0, tile)], 0u);
        if tile < len / TILE {
            for (var part = tile * TILE; part < tile * TILE + TILE; part += RUN * THREADS) {
                var words: array<u32, RUN>;
                for (var k = 0u; k < RUN; k++) { words[k] = flipped_word(part + me + k * THREADS); }
                for (var byte = 0u; byte < WORD_BYTES; byte++) {
                    for (var k = 0u; k < RUN; k++) { count_digit(words[k], byte); }
                }
            }
        } else {
            for (var i = tile * TILE + me; i < len; i += THREADS) {
                let word = flipped_word(i);
                for (var byte = 0u; byte < WORD_BYTES; byte++) { count_digit(word, byte); }
            }
        }
    }
    workgroupBarrier();
    for (var byte = 0u; byte < WORD_BYTES; byte++) {
        let count = atomicLoad(&bins[256 * byte + me]);
        if count != 0 { atomicAdd(&tables[256 * byte + me], count); }
    }
}
