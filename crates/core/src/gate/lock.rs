//! The gate's lock, which the tests of races swap for loom's.

#[cfg(not(leeway_loom))]
pub(super) use parking_lot::Mutex;

#[cfg(leeway_loom)]
pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(leeway_loom)]
impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(super) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
