// Names that mean something to C++, to CUDA or to the generated code, and names that are not ASCII.
struct float4 { int: u32, float4: u32, threadIdx: u32, gap0: vec2<u32> }
struct Invocation { Invocation: float4 }
const offsetof = array(1u, 2u);
const CUDART_VERSION = 3u;
@group(0) @binding(0) var<storage, read_write> blockIdx: array<u32>;
@group(0) @binding(1) var<storage> blockIdx_length: array<u32>;
var<workgroup> dynamic: u32;
var<private> grid: u32 = 5;
var<private> größe: u32 = 6;
var<private> gru00f6u00dfe: u32 = 7;

fn printf(long: u32, _Pragma: u32, a__b: u32, a_b: u32, a_b_: u32, a_b_2: u32) -> u32 {
    return long + 2 * _Pragma + 3 * a__b + 5 * a_b + 7 * a_b_ + 11 * a_b_2;
}
fn barrier(_1: u32) -> u32 { return _1 + 1; }
fn 計算(void: u32) -> u32 { return void * größe + gru00f6u00dfe; }
fn max(FN: u32, FAST: u32) -> u32 { return FN - FAST; }

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) global: vec3<u32>) {
    let t1 = global.x;
    let main_ = Invocation(float4(t1, dynamic, grid, vec2(offsetof[t1 % 2], CUDART_VERSION)));
    var double = main_.Invocation;
    { var double = 9u; grid += double; }
    let char = printf(double.int, double.float4, double.threadIdx, double.gap0.x, double.gap0.y, grid);
    blockIdx[t1] = max(計算(barrier(char)), blockIdx_length[t1]);
}
