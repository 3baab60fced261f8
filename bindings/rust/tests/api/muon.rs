//! Muon, with the caller's products.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rift::{Optimizer, Options, Parameter, Product, Result, Shaped};

use crate::assert_invalid;

fn multiply(p: Product<'_, f64>) {
    for row in 0..p.rows {
        for column in 0..p.columns {
            let a = |i| p.a.elements[row * p.a.row_stride + i * p.a.column_stride];
            let b = |i| p.b.elements[i * p.b.row_stride + column * p.b.column_stride];
            p.c[row * p.c_row_stride + column] = (0..p.inner).map(|i| a(i) * b(i)).sum();
        }
    }
}

/// What the iteration makes of one singular value.
fn iterated(s: f64) -> f64 {
    (0..5).fold(s, |s, _| 3.4445 * s - 4.775 * s.powi(3) + 2.0315 * s.powi(5))
}

fn muon(w: &[f64], shape: [usize; 3]) -> Result<Optimizer> {
    let options = Options::muon().learning_rate(1.0).stacked(true);
    Optimizer::new([("w", Shaped::new(w, shape))], &options)
}

#[test]
fn each_singular_value_goes_through_the_iteration() -> Result<()> {
    // Two matrices, each with orthogonal rows of lengths 3 and 4, and then their transposes.
    let wide = [1.5_f64, 1.5, 1.5, 1.5, 2.0, -2.0, 2.0, -2.0];
    let tall = [1.5, 2.0, 1.5, -2.0, 1.5, 2.0, 1.5, -2.0];
    for (matrix, shape, factor) in [(wide, [2, 2, 4], 1.0), (tall, [2, 4, 2], 2.0_f64.sqrt())] {
        let (mut w, gradient) = (vec![0.0; 16], matrix.repeat(2));
        let mut optimizer = muon(&w, shape)?;
        optimizer.set_products(multiply)?;
        optimizer.step([Parameter::new(&mut w, &mut gradient.clone())])?;
        for (found, g) in w.iter().zip(gradient) {
            let expected = -factor * g.signum() / 2.0 * iterated(2.0 * g.abs() / 5.0);
            assert!((found - expected).abs() < 1e-12, "{found} is not {expected}");
        }
    }
    Ok(())
}

#[test]
fn a_panic_in_a_product_changes_nothing() -> Result<()> {
    let (mut w, mut gradient) = ([1.0; 4], [1.0; 4]);
    let mut optimizer = muon(&w, [1, 2, 2])?;
    let before = optimizer.state()?;
    optimizer.set_products(|_: Product<'_, f32>| panic!("no BLAS"))?;
    let step = || optimizer.step([Parameter::new(&mut w, &mut gradient)]);
    let payload = catch_unwind(AssertUnwindSafe(step)).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"no BLAS"));
    assert_eq!((w, gradient, optimizer.state()?), ([1.0; 4], [1.0; 4], before));
    optimizer.set_products(multiply)?;
    assert_eq!(optimizer.step([Parameter::new(&mut w, &mut gradient)])?.step, 1);
    Ok(())
}

#[test]
fn the_closure_is_dropped_with_the_optimizer() -> Result<()> {
    let (mut optimizer, token) = (muon(&[1.0], [1, 1, 1])?, Arc::new(()));
    let held = token.clone();
    optimizer.set_products(move |_: Product<'_, f64>| drop(held.clone()))?;
    assert_eq!(Arc::strong_count(&token), 2);
    drop(optimizer);
    assert_eq!(Arc::strong_count(&token), 1);
    Ok(())
}

#[test]
fn shapes_and_products_are_asked_for_by_name() -> Result<()> {
    assert_invalid(Optimizer::new([("w", &[1.0_f32])], &Options::muon()), "fewer than two axes");
    let step = muon(&[1.0], [1, 1, 1])?.step([Parameter::new(&mut [1.0_f64], &mut [1.0_f64])]);
    assert_invalid(step, "needs matrix products");
    let mut sgd = Optimizer::new([("w", &[1.0_f32])], &Options::sgd())?;
    assert_invalid(sgd.set_products(multiply), "takes no matrix products");
    Ok(())
}
