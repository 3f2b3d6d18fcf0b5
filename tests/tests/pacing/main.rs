//! Bursts against providers whose limits the preset is not told.

mod paused;
mod semaphore;
