// Every statement, with invocations that take different paths.
@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<array<u32, 8>>;

fn classify(x: i32) -> u32 {
    switch x {
        case -2147483648, 2147483647: { return 1; }
        case -1: {}
        default: { if x > 20 { break; } return 2; }
        case 0, 1: { return 3; }
    }
    return 4;
}

fn collatz(start: u32) -> u32 {
    var x = start;
    var steps = 0u;
    while x > 1 {
        if x % 2 == 0 { x /= 2; } else { x = 3 * x + 1; }
        steps++;
    }
    return steps;
}

fn first_pair(product: u32) -> u32 {
    for (var a = 2u; a < 9; a++) {
        for (var b = a; ; b++) {
            if a * b > product { break; }
            if a * b == product { return a * 100 + b; }
        }
    }
    return 0;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let x = input[id.x];
    let row = &out[id.x];
    (*row)[0] = classify(i32(x));
    row[1] = collatz(x % 50);
    row[2] = first_pair(id.x);

    var sum = 0u;
    var i = 0u;
    loop {
        let doubled = i * 2;
        // A variable starts again at zero each time round.
        var fresh: u32;
        fresh += i;
        switch (x + i) % 4 {
            case 0u: { continue; }
            case 1u: { break; }
            default: { sum += fresh; }
        }
        sum += 100;
        continuing {
            sum += doubled;
            i++;
            break if i > id.x % 7;
        }
    }
    row[3] = sum;

    if x == 0 { row[4] = 1; } else if x < 20 { row[4] = 2; } else if x < 40 { row[4] = 3; } else { row[4] = 4; }
    for (var down = i32(id.x % 5); down >= 0; down--) {
        if down == 2 { continue; }
        { let x = u32(down); row[5] = row[5] * 3 + x; }
    }
    _ = input[0];
    if id.x % 3 == 0 { return; }
    row[6] <<= 3;
    row[7] %= id.x;
}
