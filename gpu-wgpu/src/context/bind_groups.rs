//! The cache of bind groups.

use std::collections::HashMap;
use std::sync::Mutex;

use gpu_core::Result;
use gpu_core::internal::lock;
use smallvec::SmallVec;

use super::Id;

/// A generation ends when it has this many groups or has had this many lookups, and a group that a
/// whole one has not used is dropped. Each holds kilobytes in the driver, so the second bound keeps
/// a program whose arguments drift from filling the cache with those that it has left behind.
const GROUPS: usize = 2048;
const LOOKUPS: usize = 4 * GROUPS;

/// A pipeline, and the buffer, offset and size of each of its bindings.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Key(pub Id, pub SmallVec<[(Id, u64, u64); 4]>);

#[derive(Debug, Default)]
pub struct BindGroups(Mutex<Generations>);

#[derive(Debug, Default)]
struct Generations {
    young: HashMap<Key, wgpu::BindGroup>,
    old: HashMap<Key, wgpu::BindGroup>,
    lookups: usize,
}

impl BindGroups {
    pub fn get_or_make(
        &self,
        key: Key,
        make: impl FnOnce() -> Result<wgpu::BindGroup>,
    ) -> Result<wgpu::BindGroup> {
        let mut cache = lock(&self.0);
        if cache.young.len() >= GROUPS || cache.lookups >= LOOKUPS {
            (cache.old, cache.lookups) = (std::mem::take(&mut cache.young), 0);
        }
        cache.lookups += 1;
        if let Some(group) = cache.young.get(&key) {
            return Ok(group.clone());
        }
        let group = cache.old.remove(&key).map_or_else(make, Ok)?;
        cache.young.insert(key, group.clone());
        Ok(group)
    }

    /// Drops the groups that refer to a buffer or a pipeline.
    pub fn forget(&self, id: Id) {
        let cache = &mut *lock(&self.0);
        for groups in [&mut cache.young, &mut cache.old] {
            groups.retain(|Key(pipeline, bindings), _| {
                *pipeline != id && bindings.iter().all(|(buffer, ..)| *buffer != id)
            });
        }
    }
}
