//! What clipping, accumulation, schedules and the runtime refuse.

use rift::schedules::{LinearWarmup, OneCycle, Schedule, StepDecay};
use rift::{ErrorKind, GradientAccumulator, Result, SliceMut};

use crate::assert_invalid;

#[test]
fn clipping_refuses_bad_input_and_changes_nothing() {
    let mut gradients = [vec![5.0_f32], vec![f32::INFINITY]];
    let by_norm = rift::clip_gradient_norm(&mut gradients, 1.0).unwrap_err();
    let by_value = rift::clip_gradient_value(&mut gradients, 1.0).unwrap_err();
    assert_eq!([by_norm.kind(), by_value.kind()], [ErrorKind::NonFinite; 2]);
    assert_invalid(rift::clip_gradient_norm(&mut gradients[..1], -1.0), "maximum is -1");
    assert_eq!(gradients[0], [5.0]);
}

#[test]
fn clipping_takes_mixed_types_and_nothing_at_all() -> Result<()> {
    let (mut narrow, mut wide) = (Box::<[f32]>::from([6.0]), [8.0_f64]);
    let mixed = [SliceMut::from(&mut narrow), SliceMut::from(&mut wide)];
    assert_eq!(rift::clip_gradient_norm(mixed, 5.0)?, 10.0);
    assert_eq!((narrow[0], wide[0]), (3.0, 4.0));
    assert_eq!(rift::clip_gradient_norm(Vec::<SliceMut>::new(), 1.0)?, 0.0);
    assert_eq!(rift::global_gradient_norm([&[0.0_f32; 0]])?, 0.0);
    Ok(())
}

#[test]
fn lists_of_slices_and_mutable_borrows_are_taken_as_they_are() -> Result<()> {
    let mut flat = [6.0_f32, 8.0];
    let shared: Vec<&[f32]> = flat.chunks(1).collect();
    assert_eq!(rift::global_gradient_norm(&shared)?, 10.0);

    let mut unique: Vec<&mut [f32]> = flat.chunks_mut(1).collect();
    rift::clip_gradient_norm(&mut unique, 5.0)?;
    let mut accumulator = GradientAccumulator::<f32>::new([1, 1]);
    accumulator.add(&unique, 1.0)?;
    assert_eq!(rift::global_gradient_norm(accumulator.take_mean()?)?, 5.0);
    assert_eq!(rift::losses::mae(&mut flat, &[0.0_f32; 2]).sum()?, 7.0);
    assert_eq!(flat, [3.0, 4.0]);
    Ok(())
}

#[test]
fn an_accumulator_survives_bad_input_and_starts_afresh() -> Result<()> {
    let mut accumulator = GradientAccumulator::<f32>::new([1, 1]);
    for gradient in [[2.0_f32], [8.0]] {
        assert_invalid(accumulator.take_mean().map(drop), "nothing has been added");
        accumulator.add([&gradient; 2], 0.5)?;
        assert_invalid(accumulator.add([&gradient], 1.0), "has 2 gradients, but was given 1");
        assert_invalid(accumulator.add([&gradient; 3], 1.0), "but was given 3");
        assert_invalid(accumulator.add([&gradient[..], &[]], 1.0), "has 0 elements, not 1");
        assert_invalid(accumulator.add([&gradient; 2], -1.0), "weight is -1");
        assert_eq!(accumulator.total_weight(), 0.5);
        assert_eq!(accumulator.take_mean()?.collect::<Vec<_>>(), [&gradient; 2]);
    }
    Ok(())
}

#[test]
fn schedules_refuse_fields_out_of_range() {
    let warmup = LinearWarmup { peak: 1.0, warmup_steps: 10 };
    assert_invalid(warmup.rate(u64::MAX), "step is 18446744073709551615");
    assert_invalid(LinearWarmup { warmup_steps: 1 << 63, ..warmup }.rate(0), "warmup_steps is");
    assert_invalid(StepDecay { initial: 1.0, every: 0, factor: 0.5 }.rate(0), "every is 0");
}

#[test]
fn one_cycle_has_the_defaults_of_torch() -> Result<()> {
    let cycle = OneCycle::new(25.0, 100);
    for (step, rate) in [(0, 1.0), (29, 25.0), (99, 1e-4)] {
        assert!((cycle.rate(step)? / rate - 1.0).abs() < 1e-9);
    }
    Ok(())
}

#[test]
fn the_runtime_says_what_runs() -> Result<()> {
    assert_eq!(rift::version()?, env!("CARGO_PKG_VERSION"));
    assert!(["baseline", "avx2", "avx512"].contains(&&*rift::instruction_set()?));
    rift::set_thread_count(1)?;
    assert_invalid(rift::set_thread_count(usize::MAX), "the thread count is");
    assert_eq!(rift::thread_count()?, 1);
    rift::set_thread_count(0)
}
