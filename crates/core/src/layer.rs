use tower_layer::Layer;

use crate::{Gate, GateBuilder, Gated};

/// Puts services behind one [`Gate`]. The limiting layers are each one of these.
///
/// The gate is made with the layer, so every service that it wraps shares the same limits.
#[derive(Clone, Debug)]
pub struct GateLayer<P> {
    settings: GateBuilder,
    gate: Gate,
    protocol: P,
}

impl<P> GateLayer<P> {
    /// Makes the gate that `settings` describe, for calls that `protocol` can read.
    pub fn new(settings: GateBuilder, protocol: P) -> Self {
        Self { gate: settings.build(), settings, protocol }
    }

    /// Changes the settings, which makes a new gate with fresh state.
    #[must_use]
    pub fn configure(self, change: impl FnOnce(GateBuilder) -> GateBuilder) -> Self {
        Self::new(change(self.settings), self.protocol)
    }

    /// Reads calls with another protocol, through the same gate.
    pub fn protocol<Q>(self, protocol: Q) -> GateLayer<Q> {
        GateLayer { settings: self.settings, gate: self.gate, protocol }
    }

    /// The gate.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }
}

impl<S, P: Clone> Layer<S> for GateLayer<P> {
    type Service = Gated<S, P>;

    fn layer(&self, inner: S) -> Gated<S, P> {
        Gated::new(inner, self.gate.clone(), self.protocol.clone())
    }
}

/// Gives a newtype over [`GateLayer`] the settings that all limiting layers share.
#[doc(hidden)]
#[macro_export]
macro_rules! gate_layer {
    ($layer:ident) => {
        /// Settings common to the limiting layers.
        ///
        /// Each but `protocol`, like each method that adds a limit or sets the keys, makes a layer
        /// with fresh state. So clone the layer, or take its handle or gate, after the last of them.
        impl<P> $layer<P> {
            /// Sets how many calls may wait, for how long, and what happens to the rest.
            #[must_use]
            pub fn line(self, line: $crate::Line) -> Self {
                Self(self.0.configure(|gate| gate.line(line)))
            }

            /// Adds a listener for this layer's events.
            #[must_use]
            pub fn listener(self, listener: impl $crate::Listener) -> Self {
                Self(self.0.configure(|gate| gate.listener(listener)))
            }

            /// Replaces the clock, which by default is tokio's.
            #[must_use]
            pub fn clock(self, clock: impl $crate::Clock) -> Self {
                Self(self.0.configure(|gate| gate.clock(clock)))
            }

            /// Reads calls with another protocol than plain HTTP.
            pub fn protocol<Q>(self, protocol: Q) -> $layer<Q> {
                $layer(self.0.protocol(protocol))
            }

            /// The gate: its counts, and permits with no tower service.
            pub fn gate(&self) -> &$crate::Gate {
                self.0.gate()
            }
        }

        /// The layer for a gate with capacities of your choosing, such as shared ones.
        impl<P: Default> From<$crate::GateBuilder> for $layer<P> {
            fn from(gate: $crate::GateBuilder) -> Self {
                Self($crate::GateLayer::new(gate, P::default()))
            }
        }

        impl<S, P: Clone> $crate::Layer<S> for $layer<P> {
            type Service = $crate::Gated<S, P>;

            fn layer(&self, inner: S) -> Self::Service {
                self.0.layer(inner)
            }
        }
    };
}
