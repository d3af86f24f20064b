//! What a program says about itself.

use gpu_wgsl::{BindingKind, Layout, Scalar, WgslFeature};

#[test]
fn bindings_come_in_binding_order_with_wgsl_layout() {
    let program = gpu_wgsl::compile(
        "struct Body { position: vec3<f32>, id: u32, spin: mat2x3<f32> }
         struct World { count: atomic<u32>, bodies: array<Body> }
         @group(0) @binding(7) var<storage, read_write> world: World;
         @group(0) @binding(0) var<uniform> scale: vec3<f32>;
         @group(0) @binding(2) var<storage> spare: array<vec3<f32>>;
         @compute @workgroup_size(8, 4) fn main() { world.bodies[0].position *= scale; }",
        "main",
        &[],
    )
    .unwrap();
    let [scale, spare, world] = program.bindings() else {
        panic!("{program:?}")
    };
    assert_eq!(program.workgroup_size(), [8, 4, 1]);
    assert_eq!(
        (scale.name(), scale.kind(), Layout::of(scale).size()),
        ("scale", BindingKind::Uniform, 12)
    );
    assert!(!Layout::of(scale).has_padding());
    assert_eq!(
        (
            spare.kind(),
            spare.is_used(),
            Layout::of(spare).has_padding()
        ),
        (BindingKind::Read, false, true)
    );
    assert_eq!(Layout::of(spare).to_string(), "array<vec3<f32>>");
    assert_eq!(Layout::of(spare).only_scalar(), Some(Scalar::F32));
    assert_eq!(
        (world.number(), world.kind(), world.is_used()),
        (7, BindingKind::ReadWrite, true)
    );

    let layout = Layout::of(world);
    let bodies = layout.runtime_array().unwrap();
    assert_eq!(
        (layout.size(), layout.alignment(), layout.scalar_alignment()),
        (16, 16, 4)
    );
    assert_eq!(
        (bodies.offset(), bodies.stride(), layout.only_scalar()),
        (16, 48, None)
    );
    assert_eq!(layout.scalars().collect::<Vec<_>>(), [(0, Scalar::U32)]);
    let offsets: Vec<u32> = bodies
        .element()
        .scalars()
        .map(|(offset, _)| offset)
        .collect();
    assert_eq!(offsets, [0, 4, 8, 12, 16, 20, 24, 32, 36, 40]);
    assert_eq!(
        [15, 16, 111, 112, u64::MAX].map(|bytes| layout.array_length(bytes)),
        [None, Some(0), Some(1), Some(2), None]
    );
}

#[test]
fn entry_points_may_share_a_binding_number_and_need_different_things() {
    let source = "enable f16, subgroups;
        @group(0) @binding(0) var<storage, read_write> halves: array<f16>;
        @group(0) @binding(0) var<storage, read_write> words: array<u32>;
        @group(1) @binding(0) var picture: texture_2d<f32>;
        @fragment fn paint() -> @location(0) vec4<f32> { return textureLoad(picture, vec2(0), 0); }
        @compute @workgroup_size(1) fn a() { halves[0] = 1h; }
        @compute @workgroup_size(1) fn b() { words[0] = subgroupAdd(1u); }";
    for (entry, name, feature) in [
        ("a", "halves", WgslFeature::F16),
        ("b", "words", WgslFeature::Subgroups),
    ] {
        let program = gpu_wgsl::compile(source, entry, &[]).unwrap();
        assert_eq!(
            program
                .bindings()
                .iter()
                .map(|binding| binding.name())
                .collect::<Vec<_>>(),
            [name]
        );
        assert_eq!(program.features(), [feature]);
    }
}

#[test]
fn an_entry_point_takes_only_what_it_uses_once_two_variables_share_a_number() {
    let arguments = |dy_number: u32, entry| {
        let source = format!(
            "@group(0) @binding(0) var<storage> x: f32;
            @group(0) @binding(1) var<storage, read_write> y: f32;
            @group(0) @binding({dy_number}) var<storage> dy: f32;
            @group(0) @binding(3) var<storage, read_write> dx: f32;
            @compute @workgroup_size(1) fn forward() {{ y = x * x; }}
            @compute @workgroup_size(1) fn backward() {{ dx = 2 * x * dy; }}"
        );
        let program = gpu_wgsl::compile(&source, entry, &[]).unwrap();
        Vec::from_iter(program.bindings().iter().map(|binding| binding.name())).join(" ")
    };
    assert_eq!(arguments(1, "forward"), "x y");
    assert_eq!(arguments(1, "backward"), "x dy dx");
    assert_eq!(arguments(2, "forward"), "x y dy dx");
}

#[test]
fn overrides_size_the_workgroup_and_its_memory() {
    let source = "@id(3) override width: u32 = 8; override rows: u32;
        var<workgroup> tile: array<f32, width * rows>;
        @compute @workgroup_size(width, rows) fn main() { tile[0] = 1.0; }";
    let program = gpu_wgsl::compile(source, "main", &[("width", 5.0), ("rows", 3.0)]).unwrap();
    assert_eq!(
        (program.workgroup_size(), program.workgroup_memory()),
        ([5, 3, 1], 64)
    );
    assert_eq!(
        Vec::from_iter(program.overrides()),
        [("3", 5.0), ("rows", 3.0)]
    );
}

#[test]
fn a_byte_order_mark_crlf_and_non_ascii_names_are_accepted() {
    let source =
        "\u{feff}enable subgroups;\r\n// größe\r\n@compute @workgroup_size(1)\r\nfn 計算() {}\r\n";
    let program = gpu_wgsl::compile(source, "計算", &[]).unwrap();
    assert_eq!(program.source().lines().nth(3), Some("fn 計算() {}"));
    assert!(!program.source().contains(['\r', '\u{feff}']));
}
