//! Loads and stores of cooperative matrices, which `matrix.cuh` calls tiles.

use naga::{AddressSpace, CooperativeData, Expression, Handle};

use super::function::FunctionWriter;
use super::text::Text;
use crate::front::matrix::Tile;

type Value = Handle<Expression>;

impl FunctionWriter<'_> {
    fn tile(&self, data: &CooperativeData, matrix: Value) -> Tile {
        let module = &self.unit.program.module;
        Tile::of(module, self.function, self.info, data, matrix)
            .expect("the front end refuses every other pointer")
    }

    /// The prelude's `Rows`: where a tile lies, and whether it may be touched.
    fn rows(&mut self, data: &CooperativeData, matrix: Value) -> Text {
        let tile = self.tile(data, matrix);
        let (array, first) = (self.place(tile.array), self.indexing(data.pointer).1);
        let stride = self.value(data.stride);
        let length = match tile.length {
            Some(length) => Text::postfix(format!("{length}u")),
            None => array.lvalue.then(".length"),
        };
        let length = array.guarded(length, "u32");
        let check = match self.facts.has_room(self.function, &tile, data) && array.guard().is_none()
        {
            true => "rows_in_range",
            false => "rows_checked",
        };
        let items = self.nearest(tile.array).then(".items");
        Text::call(
            format!("{check}<{}>", tile.side),
            &[items, length, first, stride],
        )
    }

    pub fn load_tile(&mut self, data: &CooperativeData, result: Value) -> Text {
        let is_shared = self.ty(data.pointer).pointer_space() == Some(AddressSpace::WorkGroup);
        let load = if is_shared {
            "load_shared_tile"
        } else {
            "load_tile"
        };
        let load = format!("{load}<{}, {}>", self.type_name(result), data.row_major);
        Text::call(load, &[Text::postfix("active"), self.rows(data, result)])
    }

    pub fn store_tile(&mut self, matrix: Value, data: &CooperativeData) {
        if self.unit.reports_bounds {
            let miss = self.tile_miss(data, matrix);
            self.report(&miss);
        }
        let operands = [self.value(matrix), self.rows(data, matrix)];
        let store = Text::call(format!("store_tile<{}>", data.row_major), &operands);
        self.out.line(format_args!("{store};"));
    }

    /// Gives the name of the `Miss` for a tile's last element.
    pub fn tile_miss(&mut self, data: &CooperativeData, matrix: Value) -> String {
        let (rows, span) = (
            self.rows(data, matrix),
            self.function.expressions.get_span(data.pointer),
        );
        self.miss(span, rows.then(".last"), rows.then(".length"))
    }
}
