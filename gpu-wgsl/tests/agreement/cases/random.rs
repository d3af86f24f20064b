//! Seeded random programs: well typed, free of races, sure to end, and with one right answer.
//!
//! They aim at what a fixed corpus misses: control flow that diverges at every level, and values
//! that are changed between their load and their use.

use super::Case;
use super::data::Random;

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Bool,
    U32,
    I32,
    Vector,
}

use Type::{Bool, I32, U32, Vector};

impl Type {
    fn name(self) -> &'static str {
        match self {
            Bool => "bool",
            U32 => "u32",
            I32 => "i32",
            Vector => "vec3<u32>",
        }
    }
}

#[derive(Clone)]
struct Name {
    text: String,
    ty: Type,
    assignable: bool,
}

/// Which jumps may be written here.
#[derive(Clone, Copy, Default)]
struct Jumps {
    leave: bool,
    repeat: bool,
    give_back: bool,
}

struct Generator {
    random: Random,
    scope: Vec<Name>,
    /// Functions `f0` up to this one may be called.
    functions: usize,
    /// Calls left for this function, which keeps the inlined size in bounds.
    calls: usize,
    subgroups: bool,
    serial: usize,
}

const DECLARATIONS: &str = "
struct Record { count: i32, point: vec3<u32>, cells: array<u32, 5>, flag: bool }
@group(0) @binding(0) var<storage> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> totals: array<atomic<u32>, 4>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4<u32>>;
var<private> record: Record;
var<private> trace: u32;
var<private> me: u32;
var<workgroup> board: array<u32, 40>;
const table = array(3u, 1u, 4u, 1u, 5u, 9u, 2u);
";

impl Generator {
    fn fresh(&mut self) -> String {
        self.serial += 1;
        format!("n{}", self.serial)
    }

    fn place(&mut self, ty: Type, depth: usize) -> String {
        let names: Vec<_> = self
            .scope
            .iter()
            .filter(|name| name.assignable && name.ty == ty)
            .cloned()
            .collect();
        match (ty, self.random.below(8)) {
            (U32, 0) => format!("record.cells[{} % 5]", self.expression(U32, depth)),
            (U32, 1) => format!("record.point[{} % 3]", self.expression(U32, depth)),
            (U32, 2) => format!("{}.y", self.place(Vector, depth)),
            (U32, 3) => "out[me].w".into(),
            _ => self.random.pick(&names).text,
        }
    }

    /// Never a constant expression, whose overflow would be an error in WGSL.
    fn expression(&mut self, ty: Type, depth: usize) -> String {
        let Some(depth) = depth.checked_sub(1).filter(|_| self.random.below(6) > 0) else {
            let names: Vec<_> = self
                .scope
                .iter()
                .filter(|name| name.ty == ty)
                .cloned()
                .collect();
            return self.random.pick(&names).text;
        };
        if ty == U32 && self.functions > 0 && self.calls > 0 && self.random.below(4) == 0 {
            self.calls -= 1;
            let (callee, argument) = (
                self.random.below(self.functions),
                self.expression(U32, depth),
            );
            return format!("f{callee}({argument}, &cell)");
        }
        #[rustfmt::skip]
        let arithmetic = ["(_ + _)", "(_ - _)", "(_ * _)", "(_ / _)", "(_ % _)", "(_ ^ _)", "(_ | _)", "(~_)", "min(_, _)", "select(_, _, B)"];
        #[rustfmt::skip]
        let special: &[&str] = match ty {
            Bool => &["(U < U)", "(I >= I)", "((U & 1) == 0)", "(U % 3 != 1)", "(B && B)", "(B || B)", "(B != B)", "(!B)", "any(V > V)"],
            U32 => &[
                "(U << U)", "(U >> #)", "(U + #)", "u32(I)", "u32(B)", "V.z", "V[U % 3]", "dot(V, V)", "countOneBits(U)", "table[U % 7]",
                "input[U % arrayLength(&input)]", "record.cells[U % 5]", "array(U, U, 8)[U % 3]", "out[me].w", "u32(f32(U & 1023) * 0.5)",
            ],
            I32 => &["(I >> U)", "(-I)", "abs(I)", "i32(U)", "(I - #)", "firstLeadingBit(I)", "i32(floor(f32(I % 999) * 0.25))"],
            Vector => &["vec3(U, U, 1 + #)", "vec3(U)", "V.zxy", "(V * U)", "vec3(V.yy, U)", "select(V, V, V < V)", "(V >> V)"],
        };
        let form = match self.random.below(12) {
            0 if ty == U32 && self.subgroups => self.random.pick(&[
                "subgroupAdd(U)",
                "subgroupExclusiveAdd(U)",
                "subgroupMax(U)",
                "subgroupBroadcastFirst(U)",
                "subgroupBallot(B).x",
            ]),
            ..6 if ty != Bool => self.random.pick(&arithmetic),
            _ => self.random.pick(special),
        };
        // A capital inside a built-in's name is no placeholder.
        let mut text = String::new();
        for (at, c) in form.char_indices() {
            let alone = !form[at + 1..].starts_with(char::is_alphabetic);
            match c {
                '_' => text += &self.expression(ty, depth),
                'B' if alone => text += &self.expression(Bool, depth),
                'U' if alone => text += &self.expression(U32, depth),
                'I' if alone => text += &self.expression(I32, depth),
                'V' if alone => text += &self.expression(Vector, depth),
                '#' => text += &self.random.below(32).to_string(),
                _ => text.push(c),
            }
        }
        text
    }

    fn block(&mut self, depth: usize, jumps: Jumps) -> String {
        let outer = self.scope.len();
        let text: String = (0..1 + self.random.below(3))
            .map(|_| self.statement(depth, jumps) + "\n")
            .collect();
        self.scope.truncate(outer);
        // Every path leaves its mark, so a wrong turn cannot go unseen.
        format!("trace = trace * 31 + {};\n{text}", self.random.below(1000))
    }

    fn statement(&mut self, depth: usize, jumps: Jumps) -> String {
        let ty = self.random.pick(&[Bool, U32, U32, U32, I32, Vector]);
        let inner = depth.saturating_sub(1);
        match self.random.below(if depth == 0 { 9 } else { 16 }) {
            0 | 1 => {
                let (name, value, assignable) = (
                    self.fresh(),
                    self.expression(ty, 3),
                    self.random.below(2) == 0,
                );
                self.scope.push(Name {
                    text: name.clone(),
                    ty,
                    assignable,
                });
                match (assignable, self.random.below(3)) {
                    (true, 0) => format!("var {name}: {};", ty.name()),
                    (true, _) => format!("var {name} = {value};"),
                    (false, _) => format!("let {name} = {value};"),
                }
            }
            2..5 => {
                let operator = if ty == Bool {
                    "="
                } else {
                    self.random.pick(&["=", "+=", "^=", "*="])
                };
                format!(
                    "{} {operator} {};",
                    self.place(ty, 1),
                    self.expression(ty, 3)
                )
            }
            5 => format!("trace += {};", self.expression(U32, 3)),
            6 => format!(
                "atomicAdd(&totals[{} % 4], {});",
                self.expression(U32, 1),
                self.expression(U32, 2)
            ),
            7 | 8 => {
                let result = format!("return {};", self.expression(U32, 1));
                let all = [
                    (jumps.leave, "break;"),
                    (jumps.repeat, "continue;"),
                    (jumps.give_back, &result),
                    (true, "trace++;"),
                ];
                let allowed: Vec<_> = all
                    .iter()
                    .filter(|(allowed, _)| *allowed)
                    .map(|(_, jump)| *jump)
                    .collect();
                format!(
                    "if {} {{ {} }}",
                    self.expression(Bool, 2),
                    self.random.pick(&allowed)
                )
            }
            9 | 10 => format!(
                "if {} {{\n{}}}",
                self.expression(Bool, 2),
                self.block(inner, jumps)
            ),
            11 => format!(
                "if {} {{\n{}}} else {{\n{}}}",
                self.expression(Bool, 2),
                self.block(inner, jumps),
                self.block(inner, jumps)
            ),
            12 => {
                let (selector, jumps) = (
                    self.expression(U32, 2),
                    Jumps {
                        leave: true,
                        ..jumps
                    },
                );
                let arms = self.random.pick(&[
                    ["case 0, 3", "default", "case 1"],
                    ["case 4", "case 2, default, 0", "case 3"],
                ]);
                let arms: String = arms
                    .map(|arm| format!("{arm}: {{\n{}}}\n", self.block(inner, jumps)))
                    .concat();
                format!("switch {selector} % 5 {{\n{arms}}}")
            }
            kind => self.repeat(
                kind == 15,
                inner,
                Jumps {
                    leave: true,
                    repeat: true,
                    ..jumps
                },
            ),
        }
    }

    fn repeat(&mut self, with_continuing: bool, depth: usize, jumps: Jumps) -> String {
        let (counter, seen, limit) = (self.fresh(), self.fresh(), self.expression(U32, 1));
        let outer = self.scope.len();
        self.scope.push(Name {
            text: counter.clone(),
            ty: U32,
            assignable: false,
        });
        let text = if with_continuing {
            let value = self.expression(U32, 2);
            self.scope.push(Name {
                text: seen.clone(),
                ty: U32,
                assignable: false,
            });
            let (body, step) = (self.block(depth, jumps), self.block(0, Jumps::default()));
            format!(
                "var {counter} = 0u;\nloop {{\nlet {seen} = {value};\n{body}continuing {{\n{step}{counter}++;\nbreak if {counter} > ({seen} + {limit}) % 4;\n}}\n}}"
            )
        } else {
            format!(
                "for (var {counter} = 0u; {counter} < {limit} % 5; {counter}++) {{\n{}}}",
                self.block(depth, jumps)
            )
        };
        self.scope.truncate(outer);
        text
    }

    fn start_function(&mut self, calls: usize, names: &[(&str, bool)]) {
        let globals = [
            ("record.count", I32),
            ("record.point", Vector),
            ("record.flag", Bool),
            ("trace", U32),
            ("cell", U32),
        ];
        self.scope = globals
            .map(|(text, ty)| Name {
                text: text.into(),
                ty,
                assignable: true,
            })
            .into();
        self.scope
            .extend(names.iter().map(|&(text, assignable)| Name {
                text: text.into(),
                ty: U32,
                assignable,
            }));
        self.calls = calls;
    }
}

pub fn program(seed: u64) -> Case {
    let mut generator = Generator {
        random: Random(seed),
        scope: Vec::new(),
        functions: 0,
        calls: 0,
        subgroups: seed % 4 == 3,
        serial: 0,
    };
    let mut source = DECLARATIONS.to_owned();
    for index in 0..2 {
        generator.start_function(1, &[("argument", false), ("(*outer)", true)]);
        let (body, result) = (
            generator.block(
                2,
                Jumps {
                    give_back: true,
                    ..Jumps::default()
                },
            ),
            generator.expression(U32, 2),
        );
        source += &format!(
            "fn f{index}(argument: u32, outer: ptr<function, u32>) -> u32 {{\nvar cell = argument;\n{body}return {result};\n}}\n"
        );
        generator.functions += 1;
    }
    generator.start_function(3, &[("me", false), ("local", false)]);
    source += "@compute @workgroup_size(40)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
me = id.x;
var cell = input[me];
record = Record(i32(input[me + 1]), vec3(me, input[me + 2], cell * 7), array(me * me, 1, cell, 3, 4), me % 3 == 0);
";
    for _ in 0..3 {
        source += &generator.block(3, Jumps::default());
        let (mine, theirs) = (generator.expression(U32, 2), generator.expression(U32, 1));
        source += &format!(
            "board[local] = {mine};\nworkgroupBarrier();\ntrace += board[{theirs} % 40];\nworkgroupBarrier();\n"
        );
    }
    source += "let cells = record.cells;
let sum = cells[0] + 3 * cells[1] + 5 * cells[2] + 7 * cells[3] + 11 * cells[4] + dot(record.point, vec3(13u, 17, 19));
out[me] = vec4(trace, sum, cell + u32(record.count) * 2 + u32(record.flag), out[me].w);
}";
    Case {
        labels: vec![source.clone()],
        ..Case::new(format!("random_{seed}"), source)
    }
}
