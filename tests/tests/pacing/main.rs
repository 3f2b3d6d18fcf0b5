//! Bursts against providers whose limits the preset is not told.

mod baseline;
mod chance;
mod channels;
mod paused;
mod semaphore;
