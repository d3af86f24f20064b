//! The benchmark kernels, and the shape of their problems.

/// Each kernel takes one uniform, an input and an output.
pub struct Workload {
    pub name: &'static str,
    pub wgsl: &'static str,
    pub group_size: [u32; 3],
    pub groups: [u32; 3],
    /// The bits of the uniform.
    pub uniform: u32,
    pub inputs: usize,
    pub outputs: usize,
}

/// Only for the interpreter, whose cost for each workgroup it shows.
pub const COLLATZ: Workload = Workload {
    name: "collatz",
    wgsl: include_str!("collatz.wgsl"),
    group_size: [1; 3],
    groups: [65_535, 1, 1],
    uniform: 65_535,
    inputs: 1,
    outputs: 65_535,
};

/// `side` is the side of the matrices; the other kernels get its square in elements.
pub fn all(side: u32, product_side: u32) -> [Workload; 6] {
    let (count, product_count) = (side * side, product_side * product_side);
    // Enough workgroups to fill a large GPU several times, and few enough that each loops.
    let shares = (count / 4096).min(4096);
    let workload = |name,
                    wgsl,
                    [x, y]: [u32; 2],
                    [across, down]: [u32; 2],
                    uniform,
                    inputs: u32,
                    outputs: u32| Workload {
        name,
        wgsl,
        group_size: [x, y, 1],
        groups: [across, down, 1],
        uniform,
        inputs: inputs as usize,
        outputs: outputs as usize,
    };
    [
        workload(
            "saxpy",
            include_str!("saxpy.wgsl"),
            [256, 1],
            [count / 256, 1],
            2f32.to_bits(),
            count,
            count,
        ),
        workload(
            "reduction",
            include_str!("reduction.wgsl"),
            [256, 1],
            [shares, 1],
            count,
            count,
            shares,
        ),
        workload(
            "histogram",
            include_str!("histogram.wgsl"),
            [256, 1],
            [shares, 1],
            count,
            count,
            256,
        ),
        workload(
            "transpose",
            include_str!("transpose.wgsl"),
            [32, 8],
            [side / 32; 2],
            side,
            count,
            count,
        ),
        workload(
            "softmax",
            include_str!("softmax.wgsl"),
            [256, 1],
            [side, 1],
            side,
            count,
            count,
        ),
        workload(
            "product",
            include_str!("product.wgsl"),
            [16, 16],
            [product_side / 64; 2],
            product_side,
            2 * product_count,
            product_count,
        ),
    ]
}

impl Workload {
    /// Values spread over 0 to 1.
    pub fn input(&self) -> Vec<f32> {
        let scramble =
            |index: u32| (index.wrapping_mul(0x9E37_79B1) ^ index >> 7).wrapping_mul(0x85EB_CA6B);
        (0..self.inputs as u32)
            .map(|index| (scramble(index) >> 8) as f32 / (1 << 24) as f32)
            .collect()
    }

    /// Panics unless two outputs agree, so that no time is reported for a wrong answer.
    pub fn assert_same(&self, left: &[u32], right: &[u32]) {
        let close = |left: f32, right: f32| {
            self.name != "histogram" && (left - right).abs() <= 1e-4 * left.abs()
        };
        let same = left.iter().zip(right).all(|(&left, &right)| {
            left == right || close(f32::from_bits(left), f32::from_bits(right))
        });
        assert!(
            same && left.iter().any(|&bits| bits != 0),
            "{}: the two results differ",
            self.name
        );
    }
}
