// Constants, zero values, constructors, and indexing of values that are in no variable.
alias Row = array<vec3<i32>, 2>;
struct Entry { on: bool, rows: array<Row, 2>, weight: f32, mask: vec3<bool> }
const primes = array(2u, 3u, 5u, 7u, 11u);
const entry = Entry(true, array(Row(vec3(1), vec3(vec2(2, 3), 4)), Row()), -1.5, vec3(true, false, true));
const turn = mat2x3(1.0, 2.0, 3.0, 4.0, 5.0, 6.0);
const lowest = i32(-2147483648);
const_assert primes[2] == 5;
@group(0) @binding(0) var<storage, read_write> out: array<array<i32, 8>>;
var<private> copy = entry;
var<private> blank: Entry;

fn make(x: i32) -> Entry { return Entry(x > 3, array(Row(vec3(x), vec3(-x)), entry.rows[0]), f32(x), vec3(x) > vec3(1, 5, 9)); }

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = id.x;
    let signed = i32(i);
    let made = make(signed % 11);
    out[i][0] = i32(primes[i % 5] * primes[signed % 3]);
    out[i][1] = entry.rows[i % 2][i / 2 % 2][i % 3] + lowest;
    out[i][2] = made.rows[i % 2][i / 2 % 2].y + i32(made.on) + i32(made.mask[i % 3]);
    out[i][3] = i32(turn[i % 2][i % 3] + made.weight * entry.weight);
    copy.rows[i % 2][1] += blank.rows[1][i % 2] + signed;
    copy.mask[i % 3] = blank.on;
    out[i][4] = copy.rows[0][1].z + dot(vec3<i32>(copy.mask), vec3(1, 2, 4));
    out[i][5] = array(signed, 7, -signed)[i % 3] + vec4<i32>()[i % 4] + Row()[i % 2].x;
    var grid: array<array<i32, 3>, 3>;
    grid[i % 3][i / 3 % 3] = signed;
    out[i][6] = grid[1][signed % 3] + grid[i % 2][2];
    out[i][7] = make(signed).rows[0][i % 2][signed % 3];
}
