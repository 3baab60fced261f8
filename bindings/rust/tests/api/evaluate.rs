//! The average, and Schedule-Free's modes.

use rift::{Mode, Optimizer, Options, Parameter, Result};

use crate::assert_invalid;

#[test]
fn the_values_may_move_while_the_average_is_in_them() -> Result<()> {
    let mut w = vec![0.0_f32];
    let options = Options::sgd().learning_rate(1.0).ema_decay(0.75);
    let mut optimizer = Optimizer::new([("w", &w)], &options)?;
    for _ in 0..2 {
        optimizer.step([Parameter::new(&mut w, &mut [-4.0_f32])])?;
    }
    assert_invalid(optimizer.swap_in_average([&mut w, &mut vec![0.0]]), "was given more");
    optimizer.swap_in_average([&mut w])?;
    let mut moved = w.clone();
    drop(w);
    assert_eq!(moved, [5.0]);
    assert_invalid(optimizer.step([Parameter::new(&mut moved, &mut [1.0_f32])]), "swapped");
    assert_invalid(optimizer.state(), "swapped");
    optimizer.swap_out_average([&mut moved])?;
    assert_eq!(moved, [8.0]);
    Ok(())
}

#[test]
fn schedule_free_resumes_in_the_mode_that_was_saved() -> Result<()> {
    let (mut w, options) = ([1.0_f64], Options::adamw_schedule_free().learning_rate(0.1));
    let mut optimizer = Optimizer::new([("w", &w)], &options)?;
    for _ in 0..2 {
        optimizer.step([Parameter::new(&mut w, &mut [1.0_f64])])?;
    }
    optimizer.set_mode(Mode::Eval, [&mut w])?;
    assert!((w[0] - 0.85).abs() < 1e-8);

    let mut resumed = Optimizer::new([("w", &w)], &options)?;
    resumed.load_state(&optimizer.state()?)?;
    assert_eq!(resumed.mode(), Mode::Eval);
    assert_invalid(resumed.step([Parameter::new(&mut w, &mut [1.0_f64])]), "eval mode");
    resumed.set_mode(Mode::Train, [&mut w])?;
    assert!((w[0] - 0.845).abs() < 1e-8);
    Ok(())
}
