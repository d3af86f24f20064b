@compute @workgroup_size(THREADS)
fn scan(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    start(thread);
    loop {
        let tile = take_tile(group.x);
        if tile >= tiles() { break; }
        let heads = find_heads(tile);
        var sum = scan_tile(tile, heads);
        for (var k = 0u; k < RUN; k++) {
            let before = within_segment(sum, heads, k);
            sum = combine(before, own(k));
            held[k] = select(sum, before, EXCLUSIVE);
            if PARTS == 1 { staged[run_at(k)] = held[k]; }
        }
        for (var part = 0u; part < PARTS; part++) {
            if PARTS > 1 && me / PART_THREADS == part {
                for (var k = 0u; k < RUN; k++) { staged[run_at(k)] = held[k]; }
            }
            workgroupBarrier();
            if me / PART_THREADS == part {
                for (var k = 0u; k < RUN; k++) { held[k] = staged[load_at(k)]; }
            }
            if PARTS > 1 { workgroupBarrier(); }
        }
        for (var k = 0u; k < RUN; k++) {
            if index_of_load(tile, k) < len { store(index_of_load(tile, k), held[k]); }
        }
        if !BY_TICKET { break; }
    }
}
