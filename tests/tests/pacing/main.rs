//! Bursts against providers whose limits the preset is not told.

mod channels;
mod paused;
mod semaphore;
