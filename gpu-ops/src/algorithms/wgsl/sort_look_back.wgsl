// How a tile of a sort learns how many keys with each digit the tiles before it have. A thread does one digit.
//
// Each tile publishes its own counts, and later those up to its end. It adds up the former, going back,
// until it meets one of the latter. A workgroup waits for another only a while. Then it counts that
// one's keys itself, so a device that lets one workgroup starve cannot hang.

// A state is 0, or one of these plus the count.
const OWN_COUNT = 1u;
const RUNNING_COUNT = TILE + 2;

// How many states a thread reads at once, and how often it reads one that is missing.
const WINDOW = 2u;
const PATIENCE = 256u;

var<workgroup> recounted: array<atomic<u32>, 256>;
// One more than the last tile that some thread has given up on.
var<workgroup> late: atomic<u32>;
var<workgroup> verdict: u32;

fn turn() -> u32 { return digit_at.y / 8; }

fn publish(tile: u32, state: u32) {
    if me < 256 { atomicMax(&tables[state_at(turn(), tile)], state); }
}

fn recount(tile: u32) {
    for (var i = me; i < TILE; i += THREADS) { atomicAdd(&recounted[digit(tile * TILE + i)], 1u); }
    workgroupBarrier();
    if me < 256 { publish(tile, OWN_COUNT + atomicExchange(&recounted[me], 0u)); }
}

// Publishes the tile's `own` count, and gives that of all the tiles before it.
fn before_tile(tile: u32, own: u32) -> u32 {
    publish(tile, OWN_COUNT + own);
    // `sum` has the tiles from `end` on.
    var end = select(0, tile, me < 256);
    var sum = 0u;
    loop {
        var misses = 0u;
        while end > 0 && misses < PATIENCE {
            var seen: array<u32, WINDOW>;
            for (var k = 0u; k < WINDOW; k++) { seen[k] = atomicLoad(&tables[state_at(turn(), max(end, k + 1) - k - 1)]); }
            var goes_on = true;
            for (var k = 0u; k < WINDOW; k++) {
                goes_on &= end > 0 && seen[k] != 0;
                if goes_on {
                    let is_running = seen[k] >= RUNNING_COUNT;
                    sum += seen[k] - select(OWN_COUNT, RUNNING_COUNT, is_running);
                    end = select(end - 1, 0, is_running);
                }
            }
            misses += u32(!goes_on);
        }
        if end == 0 { publish(tile, RUNNING_COUNT + sum + own); } else { atomicMax(&late, end); }
        workgroupBarrier();
        if me == 0 { verdict = atomicExchange(&late, 0u); }
        let given_up = workgroupUniformLoad(&verdict);
        if given_up == 0 { break; }
        recount(given_up - 1);
    }
    return sum;
}
