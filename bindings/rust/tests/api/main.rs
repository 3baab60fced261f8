//! The crate as a user meets it. One binary, since each takes a while to link.

mod adafactor;
mod allocation;
mod cases;
mod evaluate;
mod guard;
mod helpers;
mod losses;
mod muon;
mod optimizer;
mod rules;
mod state;
mod vectors;

use std::fmt::Debug;

use rift::ErrorKind;

/// Checks that a call was refused for its arguments, with a message that holds `cause`.
#[track_caller]
fn assert_invalid<T: Debug>(result: rift::Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.message().contains(cause), "{error}");
}
