//! The `leeway` binary, run as users run it.

mod batch;
mod channels;
mod inspect;
mod resume;
mod rig;
mod serve;
