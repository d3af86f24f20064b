// Pointers to whole variables and to their parts, passed down through calls.
struct Pair { first: vec2<i32>, rest: array<i32, 3> }
@group(0) @binding(0) var<storage, read_write> data: array<Pair>;
var<private> kept: Pair;

fn swap(a: ptr<function, i32>, b: ptr<function, i32>) { let old = *a; *a = *b; *b = old; }
fn sort(cells: ptr<function, array<i32, 3>>) {
    for (var pass_ = 0; pass_ < 2; pass_++) {
        for (var i = 0; i < 2; i++) {
            var low = (*cells)[i];
            var high = cells[i + 1];
            if low > high { swap(&low, &high); }
            cells[i] = low;
            cells[i + 1] = high;
        }
    }
}
fn absorb(into: ptr<private, Pair>, pair: Pair) -> Pair {
    let old = *into;
    (*into).first += pair.first.yx;
    into.rest = pair.rest;
    return old;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let stored = &data[id.x];
    var cells = stored.rest;
    sort(&cells);
    var pair = Pair(stored.first, cells);
    let part = &pair.first;
    (*part)[id.x % 2] ^= 5;
    let zero = absorb(&kept, pair);
    *stored = absorb(&kept, zero);
    (*&*stored).first.x += kept.first.y;
}
