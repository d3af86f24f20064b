// How a tile learns the total of all before it, in a single pass.
//
// Each tile publishes its own total, and later the total up to its end. A tile looks back to the
// nearest of the latter and adds the totals since then, from left to right. Whichever it starts from,
// the sums are then the same, and so floats come out the same in every run.
//
// A workgroup waits for another only a while. Then it does that one's work, so a device that lets one
// workgroup starve cannot hang.

const MISSING = 0u;
const OWN_TOTAL = 1u;
const RUNNING_TOTAL = 2u;

// How many tiles a workgroup watches at once, and how often it polls one.
const WINDOW = 96u;
const PATIENCE = 64u;

struct State { status: u32, value: Value }

// WGSL's atomics order nothing, so each word of a state has 16 bits of the value and the status again.
const STATE_WORDS = 2 * VALUE_WORDS;

var<workgroup> window: array<array<Value, 16>, WINDOW / 16>;
// The last place in the window that has no `OWN_TOTAL`, counted from 1, with its status in two more bits.
var<workgroup> nearest: atomic<u32>;
var<workgroup> verdict: State;

fn publish(tile: u32, state: State) {
    if me != 0 || tile + 1 == tiles() { return; }
    let words = pack(state.value);
    for (var k = 0u; k < STATE_WORDS; k++) {
        let bits = (words[k / 2] >> (k % 2 * 16)) & 0xffff;
        atomicMax(&states[1 + tile * STATE_WORDS + k], (state.status << 16) | bits);
    }
}

fn publish_total(tile: u32, total: Partial) -> State {
    let state = State(select(OWN_TOTAL, RUNNING_TOTAL, total.cut || tile == 0), total.value);
    publish(tile, state);
    return state;
}

fn read_state(tile: u32) -> State {
    var words = vec3u();
    var statuses = 3u;
    for (var k = 0u; k < STATE_WORDS; k++) {
        let word = atomicLoad(&states[1 + tile * STATE_WORDS + k]);
        words[k / 2] |= (word & 0xffff) << (k % 2 * 16);
        // Words that disagree leave `MISSING`.
        statuses &= word >> 16;
    }
    return State(statuses, unpack(words));
}

// Gives `nearest` of the window, and if that has a running total, the total up to the window's end.
fn fold_window(mine: State) -> State {
    if me < WINDOW && mine.status != OWN_TOTAL { atomicMax(&nearest, (me + 1) * 4 + mine.status); }
    workgroupBarrier();
    let found = atomicLoad(&nearest);
    if me < WINDOW {
        var value = identity();
        if me + 1 >= found / 4 { value = mine.value; }
        window[me / 16][me % 16] = value;
    }
    workgroupBarrier();
    if me == 0 {
        var sum = identity();
        for (var row = select(WINDOW, found / 4 - 1, found % 4 == RUNNING_TOTAL) / 16; row < WINDOW / 16; row++) {
            for (var k = 0u; k < 16; k++) { sum = combine(sum, window[row][k]); }
        }
        verdict = State(found, sum);
        atomicStore(&nearest, 0u);
    }
    return workgroupUniformLoad(&verdict);
}

fn look_back(tile: u32) -> Value {
    // The window ends before this tile, unless it has gone back to find a running total.
    var end = tile;
    var mine = State(MISSING, identity());
    var patience = PATIENCE;
    var rounds = 0u;
    loop {
        if me < WINDOW && end + me >= WINDOW {
            for (var polls = 0u; polls < patience; polls++) {
                let state = read_state(end + me - WINDOW);
                if state.status > mine.status { mine = state; }
                if mine.status != MISSING { break; }
            }
        }
        let folded = fold_window(mine);
        if folded.status % 4 == RUNNING_TOTAL {
            if end == tile { return folded.value; }
            publish(end - 1, State(RUNNING_TOTAL, folded.value));
            end += WINDOW - 1;
            mine.status = MISSING;
        } else if folded.status != 0 {
            let place = folded.status / 4 - 1;
            let late = end + place - WINDOW;
            stage(late);
            let state = publish_total(late, fold_staged(late, find_heads(late)).total);
            if me == place { mine = state; }
            stage(tile);
            patience = 1;
        } else if rounds < PATIENCE {
            rounds++;
        } else {
            end -= WINDOW - 1;
            mine.status = MISSING;
        }
    }
    return identity();
}

// Publishes the tile's `total`, and gives that of all the tiles before it.
fn before_tile(tile: u32, total: Partial) -> Partial {
    publish_total(tile, total);
    if tile == 0 { return Partial(identity(), false); }
    let earlier = Partial(look_back(tile), false);
    publish(tile, State(RUNNING_TOTAL, join(earlier, total).value));
    forget_indices();
    return earlier;
}

// Gives the total of all before this thread's run, whose items `own` then gives.
fn scan_tile(tile: u32, heads: u32) -> Value {
    stage(tile);
    let prefix = fold_staged(tile, heads);
    return join(before_tile(tile, prefix.total), prefix.before).value;
}
