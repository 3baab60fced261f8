//! Optimizer steps that are all or nothing, and fast: safe bindings to librift.
//!
//! Your model owns its values and gradients, in whatever gives a slice. An [`Optimizer`] owns only
//! its state and borrows the rest for the length of a step, so the code between steps is ordinary
//! Rust.
//!
//! ```
//! use rift::{Optimizer, Options, Parameter, losses};
//!
//! let (mut weights, mut gradient) = (vec![0.0_f32; 2], vec![0.0_f32; 2]);
//! let mut optimizer = Optimizer::new([("w", &weights)], &Options::adam().learning_rate(0.05))?;
//!
//! for _ in 0..500 {
//!     losses::mse(&weights, &[3.0_f32, -1.0]).gradient(&mut gradient).mean()?;
//!     optimizer.step([Parameter::new(&mut weights, &mut gradient)])?;
//! }
//! assert!((weights[0] - 3.0).abs() < 1e-3 && (weights[1] + 1.0).abs() < 1e-3);
//! # Ok::<(), rift::Error>(())
//! ```
//!
//! A call that returns an [`Error`] has changed nothing. The safe API works on host memory; [`sys`]
//! has the whole C API.
//!
//! # What does not compile
//!
//! Slices are never null, and the borrow checker rules out the rest. An optimizer is freed when it
//! is dropped, and cannot be used afterwards:
//!
//! ```compile_fail,E0382
//! let optimizer = rift::Optimizer::new([("w", &[1.0_f32])], &rift::Options::sgd()).unwrap();
//! drop(optimizer);
//! optimizer.step_count();
//! ```
//!
//! What a step writes cannot overlap anything else:
//!
//! ```compile_fail,E0499
//! let mut w = [1.0_f32];
//! rift::Parameter::new(&mut w, &mut w);
//! ```
//!
//! Memory cannot be freed before the call that uses it:
//!
//! ```compile_fail,E0505
//! let predictions = vec![1.0_f32];
//! let loss = rift::losses::mse(&predictions, &[0.0_f32]);
//! drop(predictions);
//! loss.mean();
//! ```
//!
//! ```compile_fail,E0505
//! let (mut w, mut gradient) = (vec![1.0_f32], vec![1.0_f32]);
//! let mut optimizer = rift::Optimizer::new([("w", &w)], &rift::Options::sgd()).unwrap();
//! let parameter = rift::Parameter::new(&mut w, &mut gradient);
//! drop(gradient);
//! optimizer.step([parameter]);
//! ```
//!
//! Only floats are trained:
//!
//! ```compile_fail,E0277
//! rift::Parameter::new(&mut [1_i32], &mut [1.0_f32]);
//! ```

mod error;
mod float;
mod gradients;
mod group;
mod guard;
pub mod losses;
mod optimizer;
mod options;
mod parameter;
mod rules;
mod runtime;
pub mod schedules;
pub mod setting;
mod shaped;
mod slice;
mod sparse;
mod state;
pub mod sys;

pub use error::{Error, ErrorKind, Result};
pub use float::{Bf16, F16, Float, WideFloat};
pub use gradients::{
    GradientAccumulator, clip_gradient_norm, clip_gradient_value, global_gradient_norm,
};
pub use group::Group;
pub use guard::{Guard, explain_gradient_norms};
pub use optimizer::{Factor, Mode, Optimizer, Product, StepStats};
pub use options::{OnNonFinite, Options, StatePrecision, StateStorage, Validation};
pub use parameter::{GradientUse, Parameter, ReadOnly, Zeroed};
pub use rules::RULES;
pub use runtime::{instruction_set, set_thread_count, thread_count, version};
pub use shaped::Shaped;
pub use slice::{Slice, SliceMut};
pub use sparse::SparseRows;
pub use state::{State, StateArray};
