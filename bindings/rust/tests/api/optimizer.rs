//! Making, stepping and changing an optimizer, with good arguments and bad.

use std::{iter, mem, thread};

use rift::{Bf16, F16, Group, OnNonFinite, Optimizer, Options, Parameter, Result, Slice};
use rift::{ErrorKind, Validation, setting};

use crate::assert_invalid;

/// Subtracts the gradient.
fn descent() -> Options {
    Options::sgd().learning_rate(1.0)
}

#[test]
fn bad_parameters_are_refused() {
    let (w, b) = ([1.0_f32; 4], [1.0_f32; 2]);
    let make = |values: &[(&str, &[f32])]| Optimizer::new(values.iter().copied(), &descent());
    assert_invalid(make(&[]), "at least one parameter");
    assert_invalid(make(&[("", &w)]), "empty name");
    assert_invalid(make(&[("w\0x", &w)]), r#"the name "w\0x" holds a NUL"#);
    assert_invalid(make(&[("w", &w), ("w", &b)]), "two parameters are named 'w'");
    assert_invalid(make(&[("w", &w), ("b", &w[3..])]), "share memory");
    assert_invalid(Optimizer::with_groups([], &descent()), "at least one parameter");
}

#[test]
fn a_message_may_end_inside_a_character() {
    let name = format!("w{}", "é".repeat(200));
    let values = [(&name, &[1.0_f32]), (&name, &[2.0_f32])];
    assert_invalid(Optimizer::new(values, &descent()), "éé\u{fffd}'");
}

#[test]
fn bad_options_are_refused() {
    let make = |options| Optimizer::new([("w", &[1.0_f32])], &options);
    assert_invalid(make(Options::adam().beta1(1.0)), "beta1 is 1; it must be in [0, 1)");
    assert_invalid(make(Options::sgd().beta1(0.5)), "has no option 'beta1'");
    assert_invalid(make(Options::adam().page_size(0)), "page_size is 0");
    assert_invalid(make(Options::adam().maximum_gradient_norm(0.0)), "maximum_gradient_norm");
    assert_invalid(make(Options::adam().state_spill("a\0b")), "holds a NUL");
    assert_invalid(make(Options::adam().state_spill("no such directory")), "no such directory");
    let group = Group::new([("w", &[1.0_f32])]).with(setting::LEARNING_RATE, 0.1);
    assert_invalid(Optimizer::with_groups([group], &descent()), "learning_rate_scale");
}

#[test]
fn a_step_with_the_wrong_parameters_changes_nothing() -> Result<()> {
    let (mut w, mut b, mut g, mut h) = ([1.0_f32; 3], [1.0_f32], [0.5_f32; 3], [0.5_f32]);
    let mut optimizer = Optimizer::new([("w", &w[..]), ("b", &b)], &descent())?;

    assert_invalid(
        optimizer.step([Parameter::new(&mut w, &mut g)]),
        "has 2 parameters, but was given 1",
    );
    let endless = iter::repeat_with(|| Parameter::new(&mut [0.0; 0], &mut [0.0; 0]));
    assert_invalid(optimizer.step(endless), "but was given more");
    assert_eq!((w, b, g, h), ([1.0; 3], [1.0], [0.5; 3], [0.5]));

    let swapped = [Parameter::new(&mut b, &mut h), Parameter::new(&mut w, &mut g)];
    assert_invalid(optimizer.step(swapped), "the value of 'w' has 1 elements, not 3");
    for length in [0, 2] {
        let short = [Parameter::new(&mut w, &mut g[..length]), Parameter::new(&mut b, &mut h)];
        assert_invalid(optimizer.step(short), "the gradient of 'w' has");
        let short = Parameter::with_read_only_gradient(&mut w, &g[..length]);
        let parameters = [short, Parameter::without_gradient(&mut b)];
        assert_invalid(optimizer.step(parameters), "the gradient of 'w' has");
    }
    let mut wide = [1.0_f64];
    let widened = [Parameter::new(&mut w, &mut g), Parameter::new(&mut wide, &mut h)];
    assert_invalid(optimizer.step(widened), "the value of 'b' cannot change its type");
    assert_eq!((w, b, g, h), ([1.0; 3], [1.0], [0.5; 3], [0.5]));

    let stats = optimizer.step([Parameter::new(&mut w, &mut g), Parameter::new(&mut b, &mut h)])?;
    assert_eq!((stats.step, w, b, g, h), (1, [0.5; 3], [0.5], [0.0; 3], [0.0]));
    Ok(())
}

#[test]
fn a_step_touches_only_the_memory_that_it_is_given() -> Result<()> {
    let (mut first, mut old_gradient) = (vec![1.0_f32; 100], vec![0.25_f32; 100]);
    let mut optimizer = Optimizer::new([("w", &first.clone())], &descent().momentum(0.5))?;
    optimizer.step([Parameter::new(&mut first, &mut old_gradient)])?;
    old_gradient.fill(f32::NAN);

    let (mut second, gradient) = (first.clone(), vec![0.125_f32; 100]);
    optimizer.step([Parameter::with_read_only_gradient(&mut second, &gradient)])?;
    assert_eq!((first[99], second[99], gradient[99]), (0.75, 0.5, 0.125));
    assert!(old_gradient.iter().all(|element| element.is_nan()));

    // Valgrind would see any of these calls follow a pointer that has been freed.
    drop((first, second, gradient, old_gradient));
    optimizer.load_state(&optimizer.state()?)?;
    optimizer.set(setting::MOMENTUM, 0.25)?;
    assert_eq!(optimizer.state_payload_bytes(), 400);
    Ok(())
}

#[test]
fn forgetting_a_parameter_or_panicking_among_them_is_harmless() -> Result<()> {
    let (mut w, mut b) = ([1.0_f32], [1.0_f32]);
    let mut optimizer = Optimizer::new([("w", &w), ("b", &b)], &descent())?;
    let panicked = thread::scope(|scope| {
        let step = scope.spawn(|| {
            let (mut value, mut gradient) = (vec![1.0_f32], vec![1.0_f32]);
            let first = iter::once(Parameter::new(&mut value, &mut gradient));
            optimizer.step(first.chain(iter::repeat_with(|| panic!("on purpose"))))
        });
        step.join().is_err()
    });
    assert!(panicked);

    let _ = mem::ManuallyDrop::new(Parameter::new(&mut w, &mut b));
    optimizer.step([Parameter::without_gradient(&mut w), Parameter::new(&mut b, &mut [0.5])])?;
    assert_eq!((w, b), ([1.0], [0.5]));
    Ok(())
}

#[test]
fn one_optimizer_takes_every_type_and_empty_slices() -> Result<()> {
    let (mut single, mut double, mut empty) = ([1.0_f32], [1.0_f64], Vec::<f32>::new());
    let (mut brain, mut half) = ([Bf16(0x3f80)], [0x3c00_u16]);
    let values = [
        ("single", Slice::from(&single)),
        ("double", Slice::from(&double)),
        ("brain", Slice::from(&brain)),
        ("half", Slice::from(F16::from_bits(&half))),
        ("empty", Slice::from(&empty)),
    ];
    let mut optimizer = Optimizer::new(values, &descent())?;
    // Every gradient is 0.5, and so is every result.
    let stats = optimizer.step([
        Parameter::new(&mut single, &mut [Bf16(0x3f00)]),
        Parameter::new(&mut double, &mut [0.5_f32]),
        Parameter::new(&mut brain, &mut [F16(0x3800)]),
        Parameter::new(F16::from_bits_mut(&mut half), &mut [0.5_f64]),
        Parameter::new(&mut empty, &mut [0.0_f32; 0]),
    ])?;
    assert_eq!(stats.gradient_norm, 1.0);
    assert_eq!((single, double, brain, half), ([0.5], [0.5], [Bf16(0x3f00)], [0x3800]));
    assert!(!optimizer.state()?.contains_key("step.empty"), "an empty gradient is not absent");
    Ok(())
}

#[test]
fn an_overflow_fails_or_is_skipped() -> Result<()> {
    let (mut w, mut gradient) = ([1.0_f32], [1e21_f32]);
    let options = Options::adam().maximum_gradient_norm(None);
    let mut optimizer = Optimizer::new([("w", &w)], &options)?;
    let error = optimizer.step([Parameter::new(&mut w, &mut gradient)]).unwrap_err();
    assert_eq!((error.kind(), w, gradient), (ErrorKind::Overflow, [1.0], [1e21]));

    let mut optimizer = Optimizer::new([("w", &w)], &options.on_nonfinite(OnNonFinite::Skip))?;
    let stats = optimizer.step([Parameter::new(&mut w, &mut gradient)])?;
    assert_eq!((stats.skipped, w, gradient), (true, [1.0], [0.0]));
    assert_eq!((optimizer.step_count(), optimizer.skipped_step_count()), (0, 1));

    optimizer.set(setting::EPSILON, 1e-100)?; // beyond `f32`, so the step needs `f64`
    optimizer.step([Parameter::new(&mut w, &mut [1.0_f32])])?;
    assert_eq!((optimizer.step_count(), optimizer.slow_step_count()), (1, 1));
    Ok(())
}

#[test]
fn validation_says_what_is_checked() {
    let step = |validation, value: f32, gradient: f32| {
        let mut optimizer = Optimizer::new([("w", &[0.0_f32])], &descent().validation(validation))?;
        optimizer.step([Parameter::new(&mut [value], &mut [gradient])])
    };
    assert!(step(Validation::Full, f32::NAN, 1.0).is_err());
    assert!(step(Validation::Gradients, f32::NAN, 1.0).is_ok());
    assert!(step(Validation::Gradients, 1.0, f32::NAN).is_err());
    assert!(step(Validation::None, 1.0, f32::NAN).is_ok());
}

#[test]
fn every_setting_reads_what_the_options_said() -> Result<()> {
    use setting::*;
    let make = |options| Optimizer::new([("w", &[1.0_f32])], &options);
    let adam = make(Options::adam().beta1(0.1).beta2(0.2).epsilon(0.3).amsgrad(true))?;
    assert_eq!([adam.get(BETA1)?, adam.get(BETA2)?, adam.get(EPSILON)?], [0.1, 0.2, 0.3]);
    assert_eq!((adam.get(AMSGRAD)?, adam.get(MAXIMIZE)?), (true, false));
    assert_eq!((adam.learning_rate(), adam.get(MAXIMUM_GRADIENT_NORM)?), (1e-3, Some(1.0)));
    let sgd = make(Options::sgd().momentum(0.4).nesterov(true))?;
    assert_eq!((sgd.get(MOMENTUM)?, sgd.get(DAMPENING)?, sgd.get(NESTEROV)?), (0.4, 0.0, true));
    assert_eq!(sgd.get(MAXIMUM_GRADIENT_NORM)?, None);
    let rmsprop = make(Options::rmsprop().alpha(0.5).centered(true))?;
    assert_eq!((rmsprop.get(ALPHA)?, rmsprop.get(CENTERED)?), (0.5, true));
    Ok(())
}

#[test]
fn settings_take_effect_on_the_next_step() -> Result<()> {
    let (mut w, mut b) = ([1.0_f32], [1.0_f32]);
    let groups = [Group::new([("w", &w)]), Group::new([("b", &b)])];
    let mut optimizer = Optimizer::with_groups(groups, &descent())?;
    optimizer.set_learning_rate(0.5)?;
    optimizer.set_in_group(1, setting::MAXIMIZE, true)?;
    optimizer.set_in_group(1, setting::LEARNING_RATE_SCALE, 4.0)?;

    assert_invalid(optimizer.set_learning_rate(f64::NAN), "learning_rate is nan");
    assert_invalid(optimizer.set(setting::MOMENTUM, 0.9), "made without");
    assert_invalid(optimizer.get(setting::BETA1), "has no option 'beta1'");
    for group in [2, usize::MAX] {
        assert_invalid(optimizer.get_in_group(group, setting::MAXIMIZE), "there is no group");
        assert_invalid(optimizer.set_in_group(group, setting::MAXIMIZE, true), "there is no group");
    }
    optimizer.step([Parameter::new(&mut w, &mut [1.0]), Parameter::new(&mut b, &mut [1.0])])?;
    assert_eq!((w, b), ([0.5], [3.0]));
    Ok(())
}

#[test]
fn an_optimizer_moves_between_threads_and_is_read_by_several() -> Result<()> {
    let (mut w, options) = (vec![1.0_f32; 1000], Options::adam());
    let made = thread::scope(|scope| scope.spawn(|| Optimizer::new([("w", &w)], &options)).join());
    let mut optimizer = made.unwrap()?;
    optimizer.step([Parameter::new(&mut w, &mut [1.0_f32; 1000])])?;

    let states = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| optimizer.state())).map(|reader| reader.join().unwrap())
    });
    assert_eq!(states, [(); 4].map(|()| Ok(optimizer.state().unwrap())));
    thread::spawn(|| drop(optimizer)).join().unwrap();
    Ok(())
}
