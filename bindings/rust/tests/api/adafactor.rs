//! Adafactor, which factors the parameters that are given a shape.

use rift::{Optimizer, Options, Parameter, Result, Shaped};

#[test]
fn a_matrix_moves_by_a_share_of_its_size() -> Result<()> {
    // The factors' product is the squared gradient exactly, and the values' root mean square is 5.
    let (mut w, mut gradient) = ([1.0_f32, 7.0, 7.0, 1.0], [1.0_f32, -2.0, -1.0, 2.0]);
    let options = Options::adafactor().learning_rate(0.1).epsilon1(None);
    let mut optimizer = Optimizer::new([("w", Shaped::new(&w, [2, 2]))], &options)?;
    optimizer.step([Parameter::new(&mut w, &mut gradient)])?;
    assert_eq!(w, [0.5, 7.5, 7.5, 0.5]);
    Ok(())
}
