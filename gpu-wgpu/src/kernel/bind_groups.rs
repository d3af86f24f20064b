//! The cache of bind groups.

use std::collections::HashMap;
use std::sync::Mutex;

use gpu_core::Result;
use gpu_core::internal::lock;
use smallvec::SmallVec;

use crate::context::Id;

/// A group that is not used while this many others are is dropped.
const GENERATION: usize = 2048;

/// A pipeline, and the buffer, offset and size of each of its bindings.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Key(pub Id, pub SmallVec<[(Id, u64, u64); 4]>);

#[derive(Debug, Default)]
pub struct BindGroups(Mutex<Generations>);

#[derive(Debug, Default)]
struct Generations {
    young: HashMap<Key, wgpu::BindGroup>,
    old: HashMap<Key, wgpu::BindGroup>,
}

impl BindGroups {
    pub fn get_or_make(
        &self,
        key: Key,
        make: impl FnOnce() -> Result<wgpu::BindGroup>,
    ) -> Result<wgpu::BindGroup> {
        let mut cache = lock(&self.0);
        if let Some(group) = cache.young.get(&key) {
            return Ok(group.clone());
        }
        let group = cache.old.remove(&key).map_or_else(make, Ok)?;
        if cache.young.len() >= GENERATION {
            cache.old = std::mem::take(&mut cache.young);
        }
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
