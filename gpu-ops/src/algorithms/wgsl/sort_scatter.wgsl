// Sorts each tile in workgroup memory, so that neighbouring threads then store to neighbouring places.
//
// What is sorted there is an entry of one word, with the digit at `DIGIT`. With `KEYS_ALONE` it is the
// flipped key, rotated. Else it has the item's index in the tile, and the host's `carry_all` then moves
// each array of items after the entries.

// Here the lowest bits of the digit are already the byte offset of their row of counters.
const DIGIT = firstTrailingBit(4 * THREADS);

var<workgroup> staged: array<u32, TILE>;
var<private> entries: array<u32, RUN>;
// For each digit, what to add to a place in the sorted tile to get the place in the result.
var<workgroup> bases: array<u32, THREADS>;
var<workgroup> ticket: u32;

// Each thread has a column of 16 counters, two to a word. A ninth row spreads the scan over the banks.
var<workgroup> counters: array<atomic<u32>, 9 * THREADS>;

fn entry_digit(entry: u32) -> u32 { return (entry >> DIGIT) & 255; }

fn rotate_right(word: u32, bits: u32) -> u32 { return (word >> (bits % 32)) | (word << ((0 - bits) % 32)); }

fn load_entry(tile: u32, at: u32) -> u32 {
    let i = min(tile * TILE + at, len - 1);
    if KEYS_ALONE { return rotate_right(flipped_word(i), digit_at.y - DIGIT); }
    return (digit(i) << DIGIT) | rotate_right(at, 24 - DIGIT);
}

fn key_of(entry: u32) -> u32 {
    let flipped = rotate_right(entry, DIGIT - digit_at.y);
    return flipped ^ flips(flipped ^ digit_at.z);
}

// Fills this thread's column of counters. They are first counted in four bits each, 15 entries at a time.
fn count_nibbles(shift: u32) {
    var column: array<u32, 9>;
    for (var first = 0u; first < RUN; first += 15) {
        var packed = vec2u();
        for (var k = 0u; k < 15; k++) {
            if first + k < RUN {
                let entry = entries[min(first + k, RUN - 1)];
                let one = 1u << ((entry >> (DIGIT + shift - 2)) & 28);
                if (entry & (8u << (DIGIT + shift))) == 0 { packed.x += one; } else { packed.y += one; }
            }
        }
        for (var row = 0u; row < 8; row++) {
            let both = (packed >> vec2(4 * row)) & vec2(15);
            column[row] += both.x + (both.y << 16);
        }
    }
    for (var row = 0u; row < 9; row++) { atomicStore(&counters[row * THREADS + me], column[row]); }
}

// Sorts `staged` by four bits of the digit.
fn sort_by_nibble(shift: u32) {
    forget_indices();
    for (var k = 0u; k < RUN; k++) { entries[k] = staged[me * RUN + k]; }
    count_nibbles(shift);
    workgroupBarrier();

    var counts: array<u32, 9>;
    var sum = 0u;
    for (var k = 0u; k < 9; k++) {
        counts[k] = atomicLoad(&counters[9 * me + k]);
        sum += counts[k];
    }
    let prefix = scan_group(Partial(sum, false));
    // The nibbles in the high halves come after all those in the low halves.
    sum = prefix.before.value + (prefix.total.value << 16);
    for (var k = 0u; k < 9; k++) {
        atomicStore(&counters[9 * me + k], sum);
        sum += counts[k];
    }
    workgroupBarrier();

    // No other thread uses this column now, but an atomic is one access where a load and a store are two.
    for (var k = 0u; k < RUN; k++) {
        let nibble = entries[k] >> (DIGIT + shift);
        let half = (nibble & 8) * 2;
        let places = atomicAdd(&counters[(nibble & 7) * THREADS + me], 1u << half);
        staged[(places >> half) & 0xffff] = entries[k];
    }
    workgroupBarrier();
}

// Where the digits from `least` on start in the sorted tile.
fn start_of(least: u32) -> u32 {
    var start = 0u;
    for (var bit = 0u; bit <= firstLeadingBit(TILE); bit++) {
        let next = min(start + (1u << (firstLeadingBit(TILE) - bit)), TILE);
        if entry_digit(staged[next - 1]) < least { start = next; }
    }
    return start;
}

// Tiles start in their order, so each looks back only at workgroups that are running or done.
fn take_tile() -> u32 {
    if me == 0 && capacity > TILE { ticket = atomicAdd(&tables[TICKETS + turn()], 1u); }
    return workgroupUniformLoad(&ticket);
}

// One word of each item of the tile, in its old order.
var<private> fetched: array<u32, RUN>;

fn fetch(first: u32, which: u32, word: u32) {
    forget_indices();
    for (var k = 0u; k < RUN; k++) { fetched[k] = load_word(which, min(first + me + k * THREADS, len - 1), word); }
}

// Moves the fetched words to where their entries went. The next ones are on their way meanwhile.
fn carry(first: u32, which: u32, word: u32, ends_item: bool) {
    for (var k = 0u; k < RUN; k++) { staged[k * THREADS + me] = fetched[k]; }
    fetch(first, which + u32(ends_item), select(word + 1, 0, ends_item));
    workgroupBarrier();
    forget_indices();
    // Likewise for what is worked out from the entries, which would crowd out the fetched words.
    let nothing = atomicLoad(&zero);
    for (var k = 0u; k < RUN; k++) {
        entries[k] += nothing;
        let place = bases[entry_digit(entries[k])] + k * THREADS + me;
        let moved = staged[rotate_right(entries[k], DIGIT + 8) & 0xffff];
        if place < len { store_word(which, place, word, moved); }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn sort_scatter(@builtin(local_invocation_index) thread: u32) {
    start(thread);
    loop {
        let tile = take_tile();
        if tile >= tiles() { break; }
        for (var k = 0u; k < RUN; k++) { entries[k] = load_entry(tile, me + k * THREADS); }
        // The host may have left out the tables of a lone tile.
        var total = 0u;
        if tiles() > 1 && me < 256 {
            total = atomicLoad(&tables[256 * turn() + me]);
            atomicStore(&tables[state_at(turn() + 1, tile)], 0u);
        }
        for (var k = 0u; k < RUN; k++) { staged[k * THREADS + me] = entries[k]; }
        // What fills up the last tile sorts after all else.
        let first = tile * TILE;
        for (var i = len + (me - len) % THREADS; i < first + TILE; i += THREADS) { staged[i - first] = 255 << DIGIT; }
        bases[me] = scan_group(Partial(total, false)).before.value;

        sort_by_nibble(0);
        sort_by_nibble(4);

        // All smaller digits come first, and then this digit in the earlier tiles.
        if tiles() > 1 {
            var own = vec2u();
            if me < 256 { own = vec2(start_of(me), start_of(me + 1)); }
            bases[me] += before_tile(tile, own.y - own.x) - own.x;
            workgroupBarrier();
        }

        forget_indices();
        for (var k = 0u; k < RUN; k++) { entries[k] = staged[k * THREADS + me]; }
        if KEYS_ALONE {
            for (var k = 0u; k < RUN; k++) {
                let place = bases[entry_digit(entries[k])] + k * THREADS + me;
                if place < len { store_word(0, place, 0, key_of(entries[k])); }
            }
        } else {
            fetch(first, 0, 0);
            carry_all(first);
        }
        if !RESIDENT { break; }
    }
}
