//! Plans and shares that are worked out once for a peer, and then shared by its sessions.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

pub(crate) struct Cache<K, V>(RefCell<HashMap<K, Rc<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + std::hash::Hash, V> Cache<K, V> {
    pub(crate) fn get_or(&self, key: K, make: impl FnOnce() -> V) -> Rc<V> {
        Rc::clone(self.0.borrow_mut().entry(key).or_insert_with(|| Rc::new(make())))
    }
}

/// These keys are the id of a pool of this engine, and the turn that picks among replicas.
impl<V> Cache<(u64, u32), V> {
    pub(crate) fn forget_pool(&self, id: u64) {
        self.0.borrow_mut().retain(|&(pool, _), _| pool != id);
    }
}
