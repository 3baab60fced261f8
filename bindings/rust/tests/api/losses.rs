//! The losses' defaults, shapes and refusals. Their values are checked in `vectors`.

use rift::losses::*;
use rift::{Bf16, Result};

use crate::assert_invalid;

const SIX: [f32; 6] = [0.5, -1.0, 2.0, 0.0, 0.25, 3.0];
const NOTHING: [f32; 0] = [];

#[test]
fn defaults_are_the_documented_ones() -> Result<()> {
    let uniform = cross_entropy(&[0.0, 0.0, 9.0, 0.0], &[1, -100], 2).mean()?;
    assert!((uniform - 2.0_f64.ln()).abs() < 1e-12);
    assert!((binary_cross_entropy(&[0.0], &[1.0]).mean()? - 2.0_f64.ln()).abs() < 1e-12);
    assert_eq!(huber(&[3.0], &[0.0]).mean()?, 2.5);
    assert!((contrastive(&[0.5], &[0.0], &[false], 1).mean()? - 0.125).abs() < 1e-9);
    let diagonal = info_nce(&[0.07, 0.0, 0.0, 0.07], 2).mean()?;
    assert!((diagonal - (-1.0_f64).exp().ln_1p()).abs() < 1e-12);
    Ok(())
}

#[test]
fn both_inputs_of_a_pair_may_be_replaced() -> Result<()> {
    let (mut mean, mut log_variance) = ([2.0_f32, -1.0], [0.0_f32; 2]);
    let alone = gaussian_kl(in_place(&mut mean), &log_variance, 1).mean();
    assert_invalid(alone, "the second gradient");
    let loss = gaussian_kl(in_place(&mut mean), in_place(&mut log_variance), 1).mean()?;
    assert_eq!((loss, mean, log_variance), (1.25, [1.0, -0.5], [0.0; 2]));
    Ok(())
}

#[test]
fn narrow_types_mix_but_not_with_f64() -> Result<()> {
    let mut predictions = [Bf16(0x3f80)]; // 1.0
    assert_invalid(mse(&predictions, &[0.0_f64]).mean(), "must both be float64, or neither");
    assert_eq!(mse(in_place(&mut predictions), &[0.75_f32]).mean()?, 0.0625);
    assert_eq!(predictions, [Bf16(0x3f00)]); // 0.5
    Ok(())
}

#[test]
fn the_mean_of_nothing_is_zero() -> Result<()> {
    assert_eq!(mse(&NOTHING, &NOTHING).gradient(&mut [0.0_f32; 0]).mean()?, 0.0);
    assert_eq!(info_nce(&NOTHING, 0).mean()?, 0.0);
    for classes in [0, 3, usize::MAX] {
        assert_eq!(cross_entropy(&NOTHING, &[], classes).mean()?, 0.0);
    }
    normalize_rows(&NOTHING, 4, &mut [0.0_f32; 0])
}

#[test]
fn columns_must_divide_the_input() {
    for columns in [0, 4, 7, usize::MAX / 2 + 4, usize::MAX] {
        let cause = format!("6 elements are not whole rows of {columns}");
        assert_invalid(cross_entropy(&SIX, &[0], columns).mean(), &cause);
        assert_invalid(gaussian_kl(&SIX, &SIX, columns).mean(), &cause);
        assert_invalid(normalize_rows(&SIX, columns, &mut [0.0_f32; 6]), &cause);
    }
    assert_invalid(info_nce(&SIX, 3).mean(), "must be square, not 2 by 3");
}

#[test]
fn every_length_is_checked_before_anything_is_written() {
    for length in [0, 5, 7] {
        let (wrong, mut out, mut right) =
            (vec![1.0_f32; length], vec![9.0_f32; length], [9.0_f32; 6]);
        let (labels, similar) = (vec![0; length], vec![true; length]);
        let refusals = [
            mse(&SIX, &wrong).gradient(&mut right).mean(),
            mae(&SIX, &SIX).gradient(&mut out).sum(),
            huber(&SIX, &SIX).gradient(&mut right).terms(&mut out),
            mse(&SIX, &SIX).terms_with_upstreams(&mut right, &wrong),
            cross_entropy(&SIX, &labels, 3).mean(),
            cross_entropy(&SIX, &[0, 1], 3).class_weights(&wrong).mean(),
            soft_cross_entropy(&SIX, &wrong, 3).mean(),
            binary_cross_entropy(&SIX, &wrong).mean(),
            binary_cross_entropy(&SIX, &SIX).positive_weights(&wrong).mean(),
            contrastive(&SIX, &wrong, &[true; 2], 3).mean(),
            contrastive(&SIX, &SIX, &similar, 3).mean(),
            gaussian_kl(&SIX, &SIX, 3).gradients(&mut right, &mut out).mean(),
        ];
        let transforms = [
            reparameterize(&SIX, &wrong, &SIX, &mut right),
            reparameterize(&SIX, &SIX, &SIX, &mut out),
            reparameterize_backward(&SIX, &SIX, &SIX, &mut right, &mut out),
            normalize_rows(&SIX, 3, &mut out),
            normalize_rows_backward(&SIX, 3, &wrong, &mut right),
        ];
        for result in refusals.map(|result| result.map(drop)).into_iter().chain(transforms) {
            assert_invalid(result, &format!("has {length} elements"));
        }
        assert_eq!((out, right), (vec![9.0; length], [9.0; 6]));
    }
}

#[test]
fn labels_and_options_must_be_in_range() {
    let mut logits = SIX;
    for label in [3, -1, i64::MIN, i64::MAX] {
        let labels = [0, label];
        let loss = cross_entropy(in_place(&mut logits), &labels, 3).class_weights(&[1.0_f32; 3]);
        assert_invalid(loss.mean(), &format!("element 1 of targets is {label}"));
    }
    assert_eq!(logits, SIX);
    assert_invalid(huber(&SIX, &SIX).delta(f64::NAN).mean(), "delta is nan");
}

#[test]
fn probabilities_have_no_index_to_ignore() {
    let mut logits = SIX;
    for label in [0, -100] {
        let loss = soft_cross_entropy(in_place(&mut logits), &[0.5_f32; 6], 2).ignore_index(label);
        assert_invalid(loss.mean(), "ignore_index needs labels");
    }
    assert_eq!(logits, SIX);
}

/// One row's term and entropy, straight from their definitions, for class 1 and the options below.
fn adjusted_row(logits: [f64; 3]) -> (f64, f64) {
    let adjusted = logits.map(|logit| 2.0 * (logit / 2.0).tanh() / 0.5);
    let log_sum = adjusted.iter().map(|x| x.exp()).sum::<f64>().ln();
    let entropy = adjusted.iter().map(|x| (x - log_sum).exp() * (log_sum - x)).sum();
    (log_sum - adjusted[1] + 0.1 * log_sum * log_sum, entropy)
}

#[test]
fn cross_entropy_has_a_cap_a_temperature_a_z_loss_and_entropies() -> Result<()> {
    let logits = [3.0, -1.0, 0.5];
    let (mut term, mut entropy, mut gradient) = ([0.0_f64], [0.0_f64], [0.0_f64; 3]);
    cross_entropy(&logits, &[1], 3)
        .softcap(2.0)
        .temperature(0.5)
        .z_loss(0.1)
        .entropies(&mut entropy)
        .entropy_upstreams(&[-0.25])
        .gradient(&mut gradient)
        .terms(&mut term)?;
    let expected = adjusted_row(logits);
    assert!((term[0] - expected.0).abs() < 1e-12 && (entropy[0] - expected.1).abs() < 1e-12);
    for (index, slope) in gradient.into_iter().enumerate() {
        let [below, above] = [-1e-6, 1e-6].map(|nudge| {
            let mut nudged = logits;
            nudged[index] += nudge;
            let (term, entropy) = adjusted_row(nudged);
            term - 0.25 * entropy
        });
        assert!((slope - (above - below) / 2e-6).abs() < 1e-7);
    }

    let plain = || soft_cross_entropy(&logits, &[0.0, 1.0, 0.0], 3);
    let soft = plain().softcap(2.0).temperature(0.5).z_loss(0.1).mean()?;
    assert!((soft - expected.0).abs() < 1e-12);
    assert_invalid(plain().softcap(-1.0).mean(), "softcap");
    assert_invalid(plain().temperature(0.0).mean(), "temperature");
    assert_invalid(plain().z_loss(f64::NAN).mean(), "z_loss");
    assert_invalid(plain().entropies(&mut entropy).mean(), "entropies");
    assert_invalid(plain().entropies(&mut [0.0; 2]).terms(&mut term), "has 2 elements");
    Ok(())
}
