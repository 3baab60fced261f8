//! Spikes, the limit on skips, explanations, and several optimizers as one step.

use rift::{ErrorKind, Guard, OnNonFinite, Optimizer, Options, Parameter, Result, StepStats};
use rift::{explain_gradient_norms, setting};

use crate::assert_invalid;

/// Three parameters of one element.
struct Run {
    values: [[f32; 1]; 3],
    optimizer: Optimizer,
}

impl Run {
    fn new(options: Options) -> Result<Self> {
        let values = [[0.0]; 3];
        let optimizer = Optimizer::new(["a", "b", "c"].into_iter().zip(&values), &options)?;
        Ok(Self { values, optimizer })
    }

    fn step(&mut self, gradients: [f32; 3]) -> Result<StepStats> {
        let pairs = self.values.iter_mut().zip(gradients.chunks(1));
        self.optimizer.step(pairs.map(|(w, g)| Parameter::with_read_only_gradient(w, g)))
    }

    fn after_twenty_steps(options: Options) -> Result<Self> {
        let mut run = Self::new(options)?;
        (0..20).try_for_each(|_| run.step([1.0, 0.0, 0.0]).map(drop))?;
        Ok(run)
    }
}

#[test]
fn the_spike_factor_decides() -> Result<()> {
    let sgd = Options::sgd().learning_rate(1.0);
    for (options, is_spike) in [
        (sgd.clone(), true),
        (sgd.clone().spike_factor(64.0), false),
        (sgd.spike_factor(None), false),
    ] {
        let mut run = Run::after_twenty_steps(options)?;
        assert_eq!(run.step([32.0, 0.0, 0.0])?.is_spike, is_spike);
        assert_eq!(run.values[0], [if is_spike { -21.0 } else { -52.0 }]);
    }
    assert_invalid(Run::new(Options::sgd().spike_factor(0.0)).map(drop), "spike_factor is 0");
    Ok(())
}

#[test]
fn a_run_resumes_with_its_guard() -> Result<()> {
    let mut run = Run::after_twenty_steps(Options::rmsprop())?;
    let mut resumed = Run { values: run.values, ..Run::new(Options::rmsprop())? };
    resumed.optimizer.load_state(&run.optimizer.state()?)?;
    resumed.optimizer.set_guard(run.optimizer.guard())?;
    assert_eq!(resumed.step([1e30, 0.0, 0.0])?, run.step([1e30, 0.0, 0.0])?);
    assert_eq!(resumed.values, run.values);
    let guard = Guard { reference: 2.0, measured_steps: 21, spike_count: 1, consecutive_skips: 0 };
    assert_invalid(resumed.optimizer.set_guard(Guard { reference: 0.0, ..guard }), "reference");
    let overflowing = Guard { spike_count: u64::MAX, ..guard };
    assert_invalid(resumed.optimizer.set_guard(overflowing), "too large");
    assert_eq!(resumed.optimizer.guard(), guard);
    Ok(())
}

#[test]
fn skips_are_explained_and_limited() -> Result<()> {
    let skipping = Options::adam().on_nonfinite(OnNonFinite::Skip);
    let mut run = Run::new(skipping.clone().max_consecutive_skips(1))?;
    assert_eq!(run.optimizer.explain_skip(), None);
    let bad = [f32::NAN, f32::INFINITY, -2.0];
    assert!(run.step(bad)?.skipped);
    let norms = run.optimizer.gradient_norms();
    assert_eq!((norms[0].1.is_nan(), norms[2]), (true, ("c", 2.0)));
    let text = explain_gradient_norms(norms)?;
    assert!(text.ends_with("end at 'c' and the bad ones begin at 'b'"), "{text}");
    assert_eq!(run.optimizer.explain_skip(), Some(format!("step 1: {text}")));

    let error = run.step(bad).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NonFinite);
    assert!(error.message().starts_with("max_consecutive_skips is 1"), "{error}");
    assert_eq!(run.optimizer.get(setting::MAX_CONSECUTIVE_SKIPS)?, Some(1));
    run.optimizer.set(setting::MAX_CONSECUTIVE_SKIPS, None)?;
    assert!(run.step(bad)?.skipped);
    assert_eq!(run.optimizer.guard().consecutive_skips, 2);

    assert_invalid(Run::new(skipping.max_consecutive_skips(0)).map(drop), "at least 1");
    assert_invalid(explain_gradient_norms([("a\0", 1.0)]), "holds a NUL");
    assert_eq!(explain_gradient_norms([])?, "every gradient is finite");
    Ok(())
}

#[test]
fn optimizers_step_together_or_not_at_all() -> Result<()> {
    let options = Options::sgd().learning_rate(1.0).maximum_gradient_norm(5.0);
    let (mut w, mut b) = ([0.0_f32], [0.0_f64]);
    let mut both = [Optimizer::new([("w", &w)], &options)?, Optimizer::new([("b", &b)], &options)?];
    let (mut of_w, mut of_b) = ([6.0_f32], [f64::NAN]);

    let parameters = [Parameter::new(&mut w, &mut of_w), Parameter::new(&mut b, &mut of_b)];
    let error = Optimizer::step_together(&mut both, parameters).unwrap_err();
    assert_eq!((error.kind(), w, of_w), (ErrorKind::NonFinite, [0.0], [6.0]));

    of_b = [8.0];
    let parameters = [Parameter::new(&mut w, &mut of_w), Parameter::new(&mut b, &mut of_b)];
    assert_eq!(Optimizer::step_together(&mut both, parameters)?.gradient_norm, 10.0);
    assert_eq!((w, b, of_w, of_b), ([-3.0], [-4.0], [0.0], [0.0]));

    let parameters =
        [Parameter::without_gradient(&mut w), Parameter::with_read_only_gradient(&mut b, &[4.0])];
    Optimizer::step_together_scaled(&mut both, parameters, 0.5)?;
    assert_eq!((w, b, both[1].step_count()), ([-3.0], [-6.0], 2));

    let too_few = Optimizer::step_together(&mut both, [Parameter::new(&mut w, &mut of_w)]);
    assert_invalid(too_few, "has 2 parameters, but was given 1");
    let parameters = [Parameter::new(&mut w, &mut of_w), Parameter::new(&mut b, &mut of_b)];
    assert_invalid(Optimizer::step_together(&mut both[..1], parameters), "was given more");
    assert_invalid(Optimizer::step_together([], [] as [Parameter; 0]), "0 optimizers");
    Ok(())
}
