//! loom's types, with the methods of the standard library's that loom lacks.

use std::cell::RefCell;
use std::sync::LockResult;
use std::time::Duration;

pub(crate) use loom::sync::{Mutex, MutexGuard, atomic};

#[derive(Debug)]
pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }

    /// This never times out, so a lost notification shows as a deadlock.
    pub(crate) fn wait_timeout_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        _: Duration,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        while condition(&mut guard) {
            guard = self.0.wait(guard).unwrap();
        }
        Ok((guard, ()))
    }
}

/// loom's threads share one system thread, so they would share the standard library's locals.
macro_rules! thread_local {
    ($(#[$doc:meta])* static $name:ident: $type:ty = const $value:block;) => {
        static $name: $crate::sync::LocalKey<$type> = {
    loom::thread_local!(static KEY: $type = $value);
            $crate::sync::LocalKey(&KEY)
        };
    };
}

pub(crate) struct LocalKey<T: 'static>(pub(crate) &'static loom::thread::LocalKey<T>);

impl<T> LocalKey<RefCell<T>> {
    pub(crate) fn with_borrow_mut<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        self.0.with(|cell| change(&mut cell.borrow_mut()))
    }

    pub(crate) fn try_with<R>(&self, read: impl FnOnce(&RefCell<T>) -> R) -> Result<R, ()> {
        self.0.try_with(read).map_err(drop)
    }
}
