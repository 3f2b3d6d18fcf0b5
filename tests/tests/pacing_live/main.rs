//! Bursts on the real clock. They are apart from the paused ones, which would take their CPU.

mod channels;
mod limiters;
mod sockets;
