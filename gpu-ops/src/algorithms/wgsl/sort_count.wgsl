var<workgroup> bins: array<atomic<u32>, 256 * WORD_BYTES>;

fn count_word(word: u32) {
    for (var byte = 0u; byte < WORD_BYTES; byte++) { atomicAdd(&bins[256 * byte + ((word >> (8 * byte)) & 255)], 1u); }
}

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
                for (var k = 0u; k < RUN; k++) { count_word(words[k]); }
            }
        } else {
            for (var i = tile * TILE + me; i < len; i += THREADS) { count_word(flipped_word(i)); }
        }
    }
    workgroupBarrier();
    for (var byte = 0u; byte < WORD_BYTES; byte++) {
        let count = atomicLoad(&bins[256 * byte + me]);
        if count != 0 { atomicAdd(&tables[256 * byte + me], count); }
    }
}
