//! Bursts against providers whose limits the preset is not told.

mod limiters;
mod paused;
mod sockets;
