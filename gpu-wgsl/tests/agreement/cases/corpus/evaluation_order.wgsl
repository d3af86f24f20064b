// Values that change between their load and their use.
@group(0) @binding(0) var<storage, read_write> out: array<array<u32, 10>>;
var<private> counter: u32;

fn next() -> u32 { counter += 1; return counter; }
fn peek() -> u32 { return counter; }
fn bump(p: ptr<function, u32>) -> u32 { *p += 10; return 1; }

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let me = id.x;
    counter = me;
    var x = me;
    out[me][0] = x + bump(&x) + x;
    out[me][1] = next() * 1000 + counter - next();
    let short = me % 2 == 0 && next() > 0 || me % 3 == 0 && next() > 0;
    out[me][2] = counter * 2 + u32(short);

    var cells = array(1u, 2u, 3u, 4u);
    var at = me % 4;
    let chosen = &cells[at];
    at = (at + 1) % 4;
    *chosen += 50;
    let before = cells;
    cells[next() % 4] += next();
    out[me][3] = before[0] + 3 * before[1] + 5 * cells[2] + 7 * cells[at];

    var v = vec3(me, 2, 3);
    v = v.yzx + v;
    v = vec3(v.z, v.x, v.y);
    out[me][4] = dot(v, vec3(1u, 100, 10000));

    let old = out[me][5];
    out[me][5] = 7;
    out[me][6] = old + out[me][5];
    var limit = 6u;
    for (var i = 0u; i < limit; i += 1) { limit -= 1; out[me][7] += i; }
    for (var i = 0u; i < 6; i += bump(&x)) { i += 1; }
    out[me][8] = x;

    var m = mat2x2(f32(me % 8), 1, 2, 3);
    m = m * m;
    m = transpose(m);
    out[me][9] = peek() + next() * 100 + peek() * 7 + u32(m[0][1] + 64 * m[1][0]) * 10000;
}
