//! What each layer promises, on a paused clock.

mod adaptive;
mod breaker;
mod concurrency;
mod contract;
mod estimates;
mod events;
mod header_budget;
mod keys;
mod line;
mod rate;
mod replay;
mod retry;
mod router;
mod settlement;
