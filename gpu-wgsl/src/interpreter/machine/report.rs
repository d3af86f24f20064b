//! Puts what went wrong in the kernel's own terms: its variables, lines and invocations.

use super::{Machine, unflatten};
use crate::Location;
use crate::interpreter::code::{Address, Space};
use crate::interpreter::memory::{Cause, Violation};
use crate::interpreter::{Fault, FaultKind};

impl Machine<'_, '_> {
    pub(super) fn explain(
        &self,
        Violation {
            lane,
            offset,
            cause,
        }: Violation,
        address: Address,
    ) -> Fault {
        let variable = &self.code.variables[address.variable];
        let offset = offset - variable.offset as usize;
        let place = match (variable.stride, address.space) {
            (Some(stride), _) => format!("`{}[{}]`", variable.name, offset / stride as usize),
            (None, Space::Argument(_)) if offset > 0 => {
                format!("`{}`, at byte {offset}", variable.name)
            }
            (None, _) => format!("`{}`", variable.name),
        };
        let Cause::Race { conflict, writes } = cause else {
            return self
                .fault(
                    FaultKind::Uninitialized,
                    format!("read of memory that was never written: {place}"),
                    lane,
                    "read",
                )
                .help("fill the buffer first, or write each element before it is read");
        };
        let verb = |writes| if writes { "written" } else { "read" };
        let races = self.memory.races.as_ref();
        let group = races.map_or(0, |races| races.workgroup_of(conflict.earlier));
        let group = unflatten(group, self.groups);
        let earlier = self.actor(verb(conflict.earlier_wrote), conflict.earlier.lane(), group);
        self.fault(
            FaultKind::Race,
            format!("data race on {place}"),
            lane,
            verb(writes),
        )
        .label(self.location(conflict.earlier.site()), earlier)
        .help(match address.space {
            _ if group != self.group => {
                "nothing orders two workgroups: use an atomic, or a second launch"
            }
            Space::Workgroup => "put a `workgroupBarrier()` between the two, or use an atomic",
            Space::Argument(_) => "put a `storageBarrier()` between the two, or use an atomic",
        })
    }

    fn location(&self, site: usize) -> Option<Location> {
        Location::of(&self.program.source, self.code.spans[site])
    }

    fn actor(&self, verb: &str, lane: usize, group: [u32; 3]) -> String {
        let local = unflatten(lane as u64, self.program.entry().workgroup_size);
        format!("{verb} by invocation {local:?} of workgroup {group:?}")
    }

    pub(super) fn fault(&self, kind: FaultKind, message: String, lane: usize, verb: &str) -> Fault {
        Fault::new(kind, message)
            .label(self.location(self.site), self.actor(verb, lane, self.group))
    }
}
