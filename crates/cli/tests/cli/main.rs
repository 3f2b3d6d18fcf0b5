//! The `leeway` binary, run as users run it.

mod batch;
mod channels;
mod help;
mod inspect;
#[cfg(target_os = "linux")]
mod limits;
mod resume;
mod rig;
mod serve;
