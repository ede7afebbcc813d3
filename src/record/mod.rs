//! A step as data: its operations, and the byte ranges that each reads and writes.
//!
//! Nothing here calls the driver.

mod access;
mod captured;
mod names;
mod recording;

pub(crate) use access::Access;
pub(crate) use captured::Captured;
pub(crate) use recording::{Command, Loop, Recording};
