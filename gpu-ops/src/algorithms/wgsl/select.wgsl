// The scanned items are 1 for a candidate to keep and else 0, so their sums are the places to go to.

// How many loads of a thread are under way at once.
const BATCH = min(RUN, 4u);

// Stores the first `count` candidates that `staged` names, from `place` on.
fn move_staged(place: u32, count: u32) {
    for (var first = me; first < count; first += BATCH * THREADS) {
        var loaded: array<Candidate, BATCH>;
        for (var k = 0u; k < BATCH; k++) { loaded[k] = candidate(staged[min(first + k * THREADS, count - 1)]); }
        for (var k = 0u; k < BATCH; k++) {
            if first + k * THREADS < count { kept[place + first + k * THREADS] = loaded[k]; }
        }
    }
}

@compute @workgroup_size(THREADS)
fn select_flagged(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    start(thread);
    loop {
        let tile = take_tile(group.x);
        if tile >= tiles() { break; }
        stage(tile);
        var flags = 0u;
        for (var k = 0u; k < RUN; k++) { flags |= own(k) << k; }
        let prefix = scan_group(Partial(countOneBits(flags), false));
        let earlier = before_tile(tile, prefix.total).value;
        let here = prefix.total.value;
        if tile + 1 == tiles() && me == 0 { kept_count = earlier + here; }

        // The tile's flags make way for the indices of what it keeps, as many at a time as there is room for.
        var at = prefix.before.value;
        for (var done = 0u; done < here; done += PART) {
            for (; flags != 0 && at < done + PART; at++) {
                staged[at - done] = tile * TILE + me * RUN + firstTrailingBit(flags);
                flags &= flags - 1;
            }
            workgroupBarrier();
            move_staged(earlier + done, min(here - done, PART));
            if PARTS == 1 { break; }
            workgroupBarrier();
        }
        if !BY_TICKET { break; }
    }
}
