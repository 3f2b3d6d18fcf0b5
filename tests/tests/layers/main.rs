//! What each layer promises, on a paused clock.

mod adaptive;
mod adaptive_baseline;
mod breaker;
mod breaker_edges;
mod capacity;
mod concurrency;
mod contract;
mod estimates;
mod events;
mod forecasts;
mod header_budget;
mod holds;
mod keys;
mod learned;
mod line;
mod rate;
mod replay;
mod retry;
mod retry_limits;
mod router;
mod settlement;
mod vocabulary;
