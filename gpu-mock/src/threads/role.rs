//! What the calling thread is to each simulator that it has used.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::Threads;
use super::turns::Id;

#[derive(Clone, Copy)]
pub(super) enum Role {
    Member(Id),
    /// It is counted in `Turns::visitors` until it ends or its role is set again.
    Visitor,
}

struct Roles(RefCell<Vec<(Weak<Threads>, Role)>>);

thread_local! {
    static ROLES: Roles = const { Roles(RefCell::new(Vec::new())) };
}

impl Drop for Roles {
    fn drop(&mut self) {
        for (threads, role) in self.0.take() {
            if let (Some(threads), Role::Visitor) = (threads.upgrade(), role) {
                threads.visitor_left();
            }
        }
    }
}

pub(super) fn get(threads: &Arc<Threads>) -> Option<Role> {
    let find = |roles: &Roles| {
        let roles = roles.0.borrow();
        roles
            .iter()
            .rev()
            .find(|(known, _)| known.as_ptr() == Arc::as_ptr(threads))
            .map(|(_, role)| *role)
    };
    ROLES.try_with(find).ok().flatten()
}

/// The simulator that the calling thread last became a member of.
pub(super) fn membership() -> Option<Arc<Threads>> {
    let find = |roles: &Roles| {
        let roles = roles.0.borrow();
        let member = roles
            .iter()
            .rfind(|(_, role)| matches!(role, Role::Member(_)));
        member?.0.upgrade()
    };
    ROLES.try_with(find).ok().flatten()
}

/// Returns `false` if the thread is ending, and can keep no role.
pub(super) fn set(threads: &Arc<Threads>, role: Option<Role>) -> bool {
    let replace = |roles: &Roles| {
        let mut roles = roles.0.borrow_mut();
        roles.retain(|(known, _)| {
            known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(threads)
        });
        roles.extend(role.map(|role| (Arc::downgrade(threads), role)));
    };
    ROLES.try_with(replace).is_ok()
}
