
alias bf16 = u16;
fn from_bf16(x: bf16) -> f32 { return bitcast<f32>(u32(x) << 16u); }
fn from_bf16x2(x: vec2<bf16>) -> vec2<f32> { return vec2(from_bf16(x.x), from_bf16(x.y)); }
fn from_bf16x4(x: vec4<bf16>) -> vec4<f32> { return vec4(from_bf16x2(x.xy), from_bf16x2(x.zw)); }
fn to_bf16(x: f32) -> bf16 {
    let bits = bitcast<u32>(x);
    let nearest = bits + 0x7FFFu + (bits >> 16u) % 2u;
    let is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
    return bf16(select(nearest, bits | 0x400000u, is_nan) >> 16u);
}
fn to_bf16x2(x: vec2<f32>) -> vec2<bf16> { return vec2(to_bf16(x.x), to_bf16(x.y)); }
fn to_bf16x4(x: vec4<f32>) -> vec4<bf16> { return vec4(to_bf16x2(x.xy), to_bf16x2(x.zw)); }
