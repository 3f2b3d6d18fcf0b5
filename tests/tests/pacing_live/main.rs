//! Bursts on the real clock. They are apart from the paused ones, which would take their CPU.

mod limiters;
mod sockets;
