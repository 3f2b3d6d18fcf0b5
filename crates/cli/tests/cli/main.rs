//! The `leeway` binary, run as users run it.

mod batch;
mod inspect;
mod resume;
mod rig;
