//! Exporting and loading state.

use rift::{Bf16, Float, Optimizer, Options, Parameter, Result, State, StateArray};
use rift::{StatePrecision, StateStorage};

use crate::assert_invalid;

const LENGTH: usize = 150;

fn train(optimizer: &mut Optimizer, w: &mut [impl Float], steps: usize) -> Result<()> {
    for _ in 0..steps {
        let phase = optimizer.step_count() as f32;
        let mut gradient: Vec<f32> = (0..LENGTH).map(|i| (phase + i as f32).sin()).collect();
        optimizer.step([Parameter::new(w, &mut gradient)])?;
    }
    Ok(())
}

fn through_bytes(state: State) -> Result<State> {
    let restore = |(key, array): (String, StateArray)| {
        let misaligned = [&[0], array.as_bytes()].concat();
        Ok((key, StateArray::from_bytes(array.dtype(), &misaligned[1..])?))
    };
    state.into_iter().map(restore).collect()
}

/// Resumes a run in other storage, and gives the types of its state in the order of their keys.
fn resume<T: Float + PartialEq>(start: T, precision: StatePrecision) -> Result<Vec<&'static str>> {
    let options = Options::adamw().learning_rate(0.1).state_precision(precision).seed(7);
    let paged = options.clone().state_storage(StateStorage::Paged).page_size(64);
    let spilled = options.clone().state_spill(env!("CARGO_TARGET_TMPDIR"));

    let mut w = [start; LENGTH];
    let mut optimizer = Optimizer::new([("w", &w)], &options)?;
    train(&mut optimizer, &mut w, 3)?;
    let (saved_w, saved) = (w, through_bytes(optimizer.state()?)?);
    train(&mut optimizer, &mut w, 3)?;
    assert!(w != saved_w);

    for (options, pages) in [(paged, 3), (spilled, 0)] {
        let mut resumed_w = saved_w;
        let mut resumed = Optimizer::new([("w", &resumed_w)], &options)?;
        resumed.load_state(&saved)?;
        train(&mut resumed, &mut resumed_w, 3)?;
        assert!(resumed_w == w);
        assert_eq!((resumed.state()?, resumed.state_page_count()), (optimizer.state()?, pages));
    }
    Ok(saved.values().map(StateArray::dtype).collect())
}

#[test]
fn a_resumed_run_is_one_that_never_stopped() -> Result<()> {
    use StatePrecision::*;
    assert_eq!(resume(1.0_f32, Float32)?, ["F32", "F32", "I64"]);
    assert_eq!(resume(1.0_f64, Float32)?, ["F64", "F64", "I64"]);
    assert_eq!(resume(Bf16(0x3f80), Bfloat16)?, ["BF16", "BF16", "I16", "I64"]);
    assert_eq!(resume(1.0_f32, Int8)?, ["I8", "I16", "U8", "I16", "I64"]);
    Ok(())
}

#[test]
fn the_seed_decides_the_rounding() -> Result<()> {
    let state_with = |seed| {
        let options = Options::adam().state_precision(StatePrecision::Bfloat16).seed(seed);
        let mut w = [1.0_f32; LENGTH];
        let mut optimizer = Optimizer::new([("w", &w)], &options)?;
        train(&mut optimizer, &mut w, 1)?;
        optimizer.state()
    };
    assert_eq!(state_with(1)?, state_with(1)?);
    assert_ne!(state_with(1)?, state_with(2)?);
    Ok(())
}

#[test]
fn bad_state_is_refused_and_the_old_one_stays() -> Result<()> {
    let mut w = [1.0_f32; LENGTH];
    let mut optimizer = Optimizer::new([("w", &w)], &Options::adam())?;
    train(&mut optimizer, &mut w, 1)?;
    let state = optimizer.state()?;
    for (key, array, cause) in [
        ("exp_avg.w", StateArray::F32(vec![0.0; 3]), "has 3 elements, not 150"),
        ("exp_avg.w", StateArray::F32(vec![]), "has 0 elements, not 150"),
        ("exp_avg.w", StateArray::I64(vec![0; LENGTH]), "not of a type that can be loaded"),
        ("exp_avg.w", StateArray::I8(vec![0; LENGTH]), "exp_avg_scale.w"),
        ("exp_avg_sq.w", StateArray::F32(vec![-1.0; LENGTH]), "cannot be negative"),
        ("step", StateArray::I64(vec![]), "must be one int64"),
        ("step", StateArray::U8(vec![1]), "must be one int64"),
        ("step\0.w", StateArray::I64(vec![1]), "holds a NUL"),
        ("exp_avg.b", StateArray::F32(vec![0.0; LENGTH]), "has no state 'exp_avg.b'"),
    ] {
        let mut spoiled = state.clone();
        spoiled.insert(key.into(), array);
        assert_invalid(optimizer.load_state(&spoiled), cause);
    }
    assert_invalid(optimizer.load_state(&State::new()), "lacks 'step'");
    assert_eq!(optimizer.state()?, state);
    Ok(())
}

#[test]
fn an_empty_parameter_has_empty_state() -> Result<()> {
    let mut optimizer = Optimizer::new([("w", &[0.0_f32; 0])], &Options::adam())?;
    let state = through_bytes(optimizer.state()?)?;
    assert_eq!(state["exp_avg.w"], StateArray::F32(vec![]));
    optimizer.load_state(&state)
}

#[test]
fn bytes_must_be_whole_elements_of_a_known_type() {
    assert_invalid(StateArray::from_bytes("F32", &[0; 7]), "7 bytes are not whole elements of 4");
    assert_invalid(StateArray::from_bytes("F8", &[0; 8]), r#"no dtype "F8""#);
}
