//! Choosing rules and options, by function and by name.

use rift::{Group, Optimizer, Options, Parameter, Result, setting};

use crate::assert_invalid;

fn make(options: Options) -> Result<Optimizer> {
    Optimizer::new([("w", &[1.0_f64])], &options)
}

/// Where one step takes a value of 1, and the keys of the state.
fn step_once(options: Options, gradient: f64) -> Result<(f64, Vec<String>)> {
    let (mut optimizer, mut w) = (make(options)?, [1.0_f64]);
    optimizer.step([Parameter::new(&mut w, &mut [gradient])])?;
    Ok((w[0], optimizer.state()?.into_keys().collect()))
}

#[test]
fn lion_and_adagrad_have_typed_options() -> Result<()> {
    let (w, keys) = step_once(Options::lion().learning_rate(0.1).weight_decay(0.5), -0.1)?;
    assert!((w - 1.05).abs() < 1e-15 && keys == ["exp_avg.w", "step"]);
    let adagrad = Options::adagrad().learning_rate(1.0).initial_accumulator_value(16.0);
    let (w, keys) = step_once(adagrad, 3.0)?;
    assert!((w - 0.4).abs() < 1e-9 && keys == ["step", "sum.w"]);
    Ok(())
}

#[test]
fn every_rule_can_be_chosen_by_name() -> Result<()> {
    for rule in rift::RULES.iter().filter(|rule| **rule != "Muon") {
        assert!(step_once(Options::for_rule(rule), 0.5)?.0 < 1.0, "{rule}");
    }
    assert_invalid(make(Options::for_rule("Eve")), "there is no rule 'Eve'");
    assert_invalid(make(Options::for_rule("Adam\0")), "holds a NUL");
    Ok(())
}

#[test]
fn options_can_be_given_by_name() -> Result<()> {
    let group = Group::new([("w", &[1.0_f32])]).with_named("beta2", 0.25);
    let optimizer = Optimizer::with_groups([group], &Options::adam().with_named("beta2", 0.5))?;
    assert_eq!(optimizer.get(setting::BETA2)?, 0.5);
    assert_eq!(optimizer.get_in_group(0, setting::BETA2)?, 0.25);
    assert_invalid(make(Options::adam().with_named("beta3", 0.0)), "has no option 'beta3'");
    assert_invalid(make(Options::adam().with_named("beta\0", 0.0)), "holds a NUL");
    Ok(())
}

#[test]
fn the_last_value_counts_and_another_rules_option_may_be_zero() -> Result<()> {
    let options = Options::adam().beta1(7.0).beta1(0.0).momentum(0.9).momentum(0.0).nesterov(false);
    assert_eq!(make(options.learning_rate_decay(0.0))?.get(setting::BETA1)?, 0.0);
    assert_invalid(make(Options::adam().learning_rate_decay(0.5)), "has no option");
    Ok(())
}
