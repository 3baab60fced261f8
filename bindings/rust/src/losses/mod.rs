//! Losses, each with its gradient in the same pass.
//!
//! A function describes a [`Loss`], and [`mean`](Loss::mean), [`sum`](Loss::sum) or
//! [`terms`](Loss::terms) computes it. Matrices are slices, row after row, with a count of columns.
//!
//! ```
//! use rift::losses::{cross_entropy, in_place};
//!
//! let (mut logits, labels) = ([2.0_f32, 0.5, 0.1, 0.0, 3.0, 0.2], [0, 1]);
//! let mut gradient = [0.0_f32; 6];
//! let loss = cross_entropy(&logits, &labels, 3).gradient(&mut gradient).mean()?;
//!
//! // Or let the gradient replace the logits.
//! assert_eq!(cross_entropy(in_place(&mut logits), &labels, 3).mean()?, loss);
//! assert_eq!(logits, gradient);
//! # Ok::<(), rift::Error>(())
//! ```
//!
//! The floats of one call are all `f64`, or any mixture of the narrower types. Targets are
//! constants. A NaN in an input is no error, and gives NaN where it counts.

mod formulas;
mod loss;
mod transforms;

pub use formulas::*;
pub use loss::{Formula, Input, Loss, in_place};
pub use transforms::*;
