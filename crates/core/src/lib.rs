//! What the tower-leeway layers share. Most programs use it through `tower-leeway`.
//!
//! Depend on it directly to write a limit of your own: implement [`Capacity`], put it in a
//! [`Gate`], and it gets the wait line, priorities, keys and cancellation of the built-in layers.
//!
//! - A [`Capacity`] is a plain state machine that says when a cost fits. It never sleeps or locks.
//! - A [`Gate`] puts capacities behind one lock and one bounded [`Line`], and admits all or nothing.
//! - A [`Permit`] stands for an admitted call until its response has ended.
//! - [`ReadRequest`] and [`ReadResponse`] tell a layer how to read one kind of call.

mod budget;
mod call;
mod capacity;
mod choice;
mod custom;
mod error;
mod event;
mod gate;
mod key;
mod layer;
mod outcome;
mod protocol;
mod scope;
mod service;
mod time;

pub use budget::{Budget, Reading, Refill, Reset};
pub use call::{Call, Cost, Deadline, Demand, Priority, Repeat, Unit, Usage};
pub use capacity::{Admission, Capacity, Ending, Moment, Needs, Standing, Wait};
pub use choice::{ParseChoiceError, parse_choice};
pub use custom::Custom;
pub use error::{BoxError, Error, Reason, Refusal, Timeout};
pub use event::{BreakerState, Event, Listener, Listeners};
pub use gate::{Acquire, Gate, GateBuilder, GateState, Line, Permit, Share, WhenFull};
pub use key::{Key, KeyBy, Keys};
pub use layer::GateLayer;
pub use outcome::{Failure, Outcome, Verdict};
pub use protocol::{Exchange, Judged, ReadRequest, ReadResponse};
pub use scope::{AttemptReport, AttemptScope, EnteredScope};
pub use service::{Gated, ResponseFuture};
pub use time::{Clock, Time};

#[doc(hidden)]
pub use tower_layer::Layer;
