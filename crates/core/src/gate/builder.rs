use std::fmt;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::admit::State;
use super::lanes::{Capacities, Lanes};
use super::lock::Mutex;
use super::{Gate, Line, Shared, WhenFull};
use crate::time::TimeSource;
use crate::{Capacity, Clock, KeyBy, Keys, Listener, Listeners, Needs};

/// A capacity as it starts, from which each gate or key gets its own copy.
pub(super) trait Pattern: Capacity {
    fn copy(&self) -> Box<dyn Capacity>;
    fn copy_pattern(&self) -> Box<dyn Pattern>;
}

impl<C: Capacity + Clone> Pattern for C {
    fn copy(&self) -> Box<dyn Capacity> {
        Box::new(self.clone())
    }

    fn copy_pattern(&self) -> Box<dyn Pattern> {
        Box::new(self.clone())
    }
}

/// The settings of a [`Gate`]. Each [`build`](Self::build) makes a gate with fresh state.
#[derive(Clone)]
pub struct GateBuilder {
    global: Vec<Arc<dyn Pattern>>,
    per_key: Vec<Arc<dyn Pattern>>,
    keys: Keys,
    line: Line,
    clock: Option<Arc<dyn Clock>>,
    listeners: Listeners,
}

impl GateBuilder {
    /// Adds a capacity that all calls share.
    #[must_use]
    pub fn global(mut self, capacity: impl Capacity + Clone) -> Self {
        self.global.push(Arc::new(capacity));
        self
    }

    /// Adds a capacity of which each key gets its own copy.
    #[must_use]
    pub fn per_key(mut self, capacity: impl Capacity + Clone) -> Self {
        self.per_key.push(Arc::new(capacity));
        self
    }

    /// Says which parts of a request make its key. By default all requests have the same.
    #[must_use]
    pub fn keys(self, keys: impl Into<Keys>) -> Self {
        Self { keys: keys.into(), ..self }
    }

    /// Sets the line.
    #[must_use]
    pub fn line(self, line: Line) -> Self {
        Self { line, ..self }
    }

    /// Replaces the clock, which by default is tokio's.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Arc::new(clock)), ..self }
    }

    /// Adds a listener for the gate's events.
    #[must_use]
    pub fn listener(mut self, listener: impl Listener) -> Self {
        self.listeners.push(listener);
        self
    }

    /// Adds each of these listeners.
    #[must_use]
    pub fn listeners(mut self, listeners: &Listeners) -> Self {
        self.listeners.extend(listeners);
        self
    }

    /// Makes the gate.
    pub fn build(&self) -> Gate {
        let all = self.global.iter().chain(&self.per_key);
        let needs = all.fold(Needs::NOTHING, |needs, capacity| needs | capacity.needs());
        let global = Capacities::new(self.global.iter().map(|pattern| pattern.copy()));
        let patterns = self.per_key.iter().map(|pattern| pattern.copy_pattern()).collect();
        let Line { places, when_full, .. } = self.line;
        let places = (when_full == WhenFull::Wait && places > 0)
            .then(|| Arc::new(Semaphore::new(places.min(Semaphore::MAX_PERMITS))));
        Gate(Arc::new(Shared {
            state: Mutex::new(State::new(global, Lanes::new(patterns, self.keys.max), self.line)),
            clock: self.clock.clone().map_or_else(TimeSource::tokio, TimeSource::Custom),
            needs,
            key_by: if self.per_key.is_empty() { KeyBy::NOTHING } else { self.keys.by },
            listeners: self.listeners.clone(),
            places,
        }))
    }
}

impl Default for GateBuilder {
    fn default() -> Self {
        Self {
            global: Vec::new(),
            per_key: Vec::new(),
            keys: Keys::by(KeyBy::NOTHING),
            line: Line::default(),
            clock: None,
            listeners: Listeners::default(),
        }
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder")
            .field("global", &self.global)
            .field("per_key", &self.per_key)
            .field("line", &self.line)
            .finish_non_exhaustive()
    }
}
