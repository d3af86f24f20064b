// A scan that stores only the total at the end of each segment. It has one part.

@compute @workgroup_size(THREADS)
fn reduce_in_order(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
) {
    start(thread);
    let segments = arrayLength(&results);
    for (var batch = group.x; batch < divide_up(segments, THREADS); batch += groups.x) {
        let index = batch * THREADS + me;
        if index >= segments { break; }
        let found = segment(index);
        if found.first >= min(found.end, len) { store(index, outcome(identity(), 0)); }
    }

    loop {
        let tile = take_tile(group.x);
        if tile >= tiles() { break; }
        var sum = scan_tile(tile, find_heads(tile));
        let first = tile * TILE + me * RUN;
        if first < len {
            var current = segment_of(first);
            for (var i = first; i < min(first + RUN, len); i++) {
                if i == current.end { current = segment_after(current); }
                if i == current.first { sum = identity(); }
                sum = combine(sum, lift(staged[i - tile * TILE], i));
                if i + 1 == min(current.end, len) && current.index < segments {
                    store(current.index, outcome(sum, current.first));
                }
            }
        }
        if !BY_TICKET { break; }
    }
}
