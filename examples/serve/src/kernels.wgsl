// GPT-2's kernels beside its matrix products. They work on vectors of four numbers. The host declares
// `Four`, which is such a vector of the weights' type, and `widen` and `narrow` to and from `vec4f`.
// A row of the batch is one token of some text.

const FOURS = WIDTH / 4;
const HEAD_FOURS = FOURS / HEADS;

// A page has a block of keys and one of values for each head. Both are laid out so that neighbouring
// threads of `attend` load neighbouring vectors.
fn key_at(page: u32, head: u32, token: u32, four: u32) -> u32 {
    return ((page * HEADS + head) * 2 * HEAD_FOURS + four) * PAGE + token;
}
fn value_at(page: u32, head: u32, token: u32, four: u32) -> u32 {
    return (((page * HEADS + head) * 2 + 1) * PAGE + token) * HEAD_FOURS + four;
}

// Each kernel takes those of these that it uses.
@group(0) @binding(0) var<storage> rows: array<Row>;
@group(0) @binding(0) var<storage> picks: array<u32>;
@group(0) @binding(1) var<storage> pages: array<u32>;
@group(0) @binding(1) var<storage> tokens: array<Four>;
@group(0) @binding(2) var<storage> positions: array<vec4f>;
@group(0) @binding(2) var<storage> qkv: array<Four>;
@group(0) @binding(3) var<storage, read_write> x: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> cache: array<Four>;
@group(0) @binding(4) var<storage> scale: array<vec4f>;
@group(0) @binding(5) var<storage> shift: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> y: array<Four>;
@group(0) @binding(7) var<storage> drawn: array<u32>;
@group(0) @binding(7) var<uniform> appends: u32;

@compute @workgroup_size(THREADS)
fn embed(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= FOURS { return; }
    let row = rows[id.y];
    var token = row.token;
    if token >= DRAWN { token = drawn[token - DRAWN]; }
    x[id.y * FOURS + id.x] = widen(tokens[token * FOURS + id.x]) + positions[row.position * FOURS + id.x];
}

var<workgroup> moments: array<vec2f, THREADS + PARTS>;

// Layer normalisation of the rows in `picks`, or of all if there are none.
@compute @workgroup_size(THREADS)
fn normalise(@builtin(local_invocation_index) me: u32, @builtin(workgroup_id) group: vec3u) {
    var row = group.x;
    if arrayLength(&picks) > 0 { row = picks[group.x]; }
    const RUN = (FOURS + THREADS - 1) / THREADS;
    var held: array<array<vec4f, 3>, RUN>;
    var sums = vec2f();
    for (var k = 0u; k < RUN; k++) {
        let at = k * THREADS + me;
        if at < FOURS { held[k] = array(x[row * FOURS + at], scale[at], shift[at]); }
        sums += vec2(dot(held[k][0], vec4(1)), dot(held[k][0], held[k][0]));
    }
    moments[me] = sums;
    workgroupBarrier();
    if me < PARTS {
        sums = vec2();
        for (var k = 0u; k < PAGE; k++) { sums += moments[k * PARTS + me]; }
        moments[THREADS + me] = sums;
    }
    workgroupBarrier();
    sums = vec2();
    for (var k = 0u; k < PARTS; k++) { sums += moments[THREADS + k]; }

    let mean = sums.x / f32(WIDTH);
    let factor = inverseSqrt(max(sums.y / f32(WIDTH) - mean * mean, 0) + EPSILON);
    for (var k = 0u; k < RUN; k++) {
        let at = k * THREADS + me;
        if at < FOURS { y[group.x * FOURS + at] = narrow((held[k][0] - mean) * factor * held[k][1] + held[k][2]); }
    }
}

// Stores one vector of a row's key and of its value in its page.
fn store_in_page(at: u32, head: u32, four: u32) {
    let row = rows[at];
    let key = qkv[(3 * at + 1) * FOURS + head * HEAD_FOURS + four];
    let value = qkv[(3 * at + 2) * FOURS + head * HEAD_FOURS + four];
    if row.page == NO_PAGE { return; }
    cache[key_at(row.page, head, row.position % PAGE, four)] = key;
    cache[value_at(row.page, head, row.position % PAGE, four)] = value;
}

// The rows of a prompt need each other's keys, so this comes first if a step has any.
@compute @workgroup_size(THREADS)
fn append(@builtin(global_invocation_id) id: vec3u) {
    if id.x < FOURS { store_in_page(id.y, id.x / HEAD_FOURS, id.x % HEAD_FOURS); }
}

// A softmax so far: its greatest score, the sum of its weights relative to that, and their sum of values.
struct Softmax { mixed: vec4f, most: f32, weight: f32 }

const HIDDEN = -1e30;
const SCALE = inverseSqrt(f32(4 * HEAD_FOURS));
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> softmaxes: array<Softmax, THREADS>;

// One head's attention for one row. The threads form `PARTS` parts, which each take a page at a time.
// In its part a thread first scores one token, and then mixes one vector of all the page's values.
// The row's own key and value come from `qkv`. With `appends`, they go to the cache at the end.
@compute @workgroup_size(THREADS)
fn attend(@builtin(local_invocation_index) me: u32, @builtin(workgroup_id) group: vec3u) {
    let row = rows[group.y];
    let head = group.x;
    let part = me / PAGE;
    let mine = me % PAGE;
    let query = 3 * group.y * FOURS + head * HEAD_FOURS;
    let len = row.position;

    var softmax = Softmax(vec4(), HIDDEN, 0);
    if part == 0 {
        var score = 0.0;
        for (var four = 0u; four < HEAD_FOURS; four++) { score += dot(widen(qkv[query + four]), widen(qkv[query + FOURS + four])); }
        softmax = Softmax(widen(qkv[query + 2 * FOURS + min(mine, HEAD_FOURS - 1)]), score * SCALE, 1);
    }
    for (var start = 0u; start < len; start += THREADS) {
        let first = start + part * PAGE;
        let page = pages[row.table + min(first, row.position) / PAGE];
        var values: array<Four, PAGE>;
        for (var token = 0u; token < PAGE; token++) { values[token] = cache[value_at(page, head, token, min(mine, HEAD_FOURS - 1))]; }
        var score = 0.0;
        for (var four = 0u; four < HEAD_FOURS; four++) {
            score += dot(widen(qkv[query + four]), widen(cache[key_at(page, head, mine, four)]));
        }
        scores[me] = select(HIDDEN, score * SCALE, first + mine < len);
        workgroupBarrier();

        var most = softmax.most;
        for (var token = 0u; token < PAGE; token++) { most = max(most, scores[part * PAGE + token]); }
        let fade = exp(softmax.most - most);
        softmax = Softmax(softmax.mixed * fade, most, softmax.weight * fade);
        for (var token = 0u; token < PAGE; token++) {
            // The rest of the last page may hold anything, even another text's infinities.
            if first + token < len {
                let weight = exp(scores[part * PAGE + token] - most);
                softmax.mixed += weight * widen(values[token]);
                softmax.weight += weight;
            }
        }
        workgroupBarrier();
    }
    softmaxes[me] = softmax;
    workgroupBarrier();
    storageBarrier();

    if me >= HEAD_FOURS { return; }
    var whole = Softmax(vec4(), HIDDEN, 0);
    for (var k = 0u; k < PARTS; k++) { whole.most = max(whole.most, softmaxes[k * PAGE + me].most); }
    for (var k = 0u; k < PARTS; k++) {
        let its = softmaxes[k * PAGE + me];
        let fade = exp(its.most - whole.most);
        whole.mixed += its.mixed * fade;
        whole.weight += its.weight * fade;
    }
    y[group.y * FOURS + head * HEAD_FOURS + me] = narrow(whole.mixed / whole.weight);
    if appends != 0 { store_in_page(group.y, head, me); }
}
