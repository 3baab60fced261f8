//! Every rule, helper, schedule and loss against the float64 oracle.

use rift::losses::{self, Formula, Loss};
use rift::schedules::*;
use rift::{ErrorKind, GradientAccumulator, Group, Optimizer, Options, Parameter, Result};
use rift::{StateArray, StateStorage, setting};

use crate::cases::{Case, Real, Tolerance, cases};

macro_rules! in_both_types {
    ($($name:ident),*) => {$(
        mod $name {
            #[test]
            fn float32() -> rift::Result<()> {
                super::$name::<f32>()
            }

            #[test]
            fn float64() -> rift::Result<()> {
                super::$name::<f64>()
            }
        }
    )*};
}

in_both_types!(rules, gradient_helpers, loss_functions, transforms);

fn options_of(case: &Case) -> Options {
    let defaults = match case.function {
        "adam" => Options::adam(),
        "adamw" => Options::adamw(),
        "sgd" => Options::sgd(),
        "rmsprop" => Options::rmsprop(),
        other => {
            let name = rift::RULES.iter().find(|name| name.eq_ignore_ascii_case(other));
            Options::for_rule(name.expect(other))
        }
    };
    // The typed calls are tried where they are listed, and the rest go by name.
    case.under("option.").fold(defaults, |options, (name, value)| match name {
        "learning_rate" => options.learning_rate(value),
        "weight_decay" => options.weight_decay(value),
        "maximize" => options.maximize(value != 0.0),
        "beta1" => options.beta1(value),
        "beta2" => options.beta2(value),
        "epsilon" => options.epsilon(value),
        "amsgrad" => options.amsgrad(value != 0.0),
        "momentum" => options.momentum(value),
        "dampening" => options.dampening(value),
        "nesterov" => options.nesterov(value != 0.0),
        "alpha" => options.alpha(value),
        "centered" => options.centered(value != 0.0),
        "maximum_gradient_norm" => {
            options.maximum_gradient_norm(value.is_finite().then_some(value))
        }
        other => options.with_named(other, value),
    })
}

fn with_overrides<'a>(group: Group<'a>, case: &Case) -> Group<'a> {
    case.under("override.").fold(group, |group, (name, value)| match name {
        "learning_rate_scale" => group.with(setting::LEARNING_RATE_SCALE, value),
        "weight_decay" => group.with(setting::WEIGHT_DECAY, value),
        "beta1" => group.with(setting::BETA1, value),
        other => group.with_named(other, value),
    })
}

fn rules<T: Real>() -> Result<()> {
    for case in cases("optimizer") {
        let paged = options_of(case).state_storage(StateStorage::Paged).page_size(2);
        train::<T>(case, &options_of(case), false)?;
        train::<T>(case, &paged, true)?;
    }
    Ok(())
}

fn train<T: Real>(case: &Case, options: &Options, only_reads_gradients: bool) -> Result<()> {
    let tolerance = Tolerance::of::<T>();
    let mut values = ["value.w", "value.b"].map(|key| case.array::<T>(key));
    let second = with_overrides(Group::new([("b", &values[1])]), case);
    let mut optimizer = Optimizer::with_groups([Group::new([("w", &values[0])]), second], options)?;

    for step in 1..=case.number("steps") as u64 {
        let key = |name: &str| format!("{step}.{name}");
        let mut gradients = ["gradient.w", "gradient.b"].map(|name| case.optional::<T>(&key(name)));
        let pairs = values.iter_mut().zip(&mut gradients);
        let scale = case.number("gradient_scale");
        let outcome = if only_reads_gradients {
            let parameters = pairs.map(|(value, gradient)| match gradient {
                Some(gradient) => Parameter::with_read_only_gradient(value, gradient),
                None => Parameter::without_gradient(value),
            });
            optimizer.step_scaled(parameters, scale)
        } else {
            let parameters = pairs.map(|(value, gradient)| match gradient {
                Some(gradient) => Parameter::new(value, gradient),
                None => Parameter::without_gradient(value),
            });
            optimizer.step_scaled(parameters, scale)
        };
        if case.number(&key("refused")) != 0.0 {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NonFinite);
        } else {
            let stats = outcome?;
            tolerance.check(case, &key("norm"), &[stats.gradient_norm]);
            tolerance.check(case, &key("clip_scale"), &[stats.clip_scale]);
        }
        tolerance.check(case, &key("value.w"), &values[0]);
        tolerance.check(case, &key("value.b"), &values[1]);
    }

    let state = optimizer.state()?;
    assert!(state.keys().eq(case.under("state.").map(|(key, _)| key)));
    for (key, array) in state {
        let key = format!("state.{key}");
        match array {
            StateArray::F32(numbers) => tolerance.check(case, &key, &numbers),
            StateArray::F64(numbers) => tolerance.check(case, &key, &numbers),
            other => assert_eq!(other, StateArray::I64(vec![case.number(&key) as i64])),
        }
    }
    Ok(())
}

fn gradient_helpers<T: Real>() -> Result<()> {
    let tolerance = Tolerance::of::<T>();
    for case in cases("gradients") {
        let pair =
            |prefix: &str| ["w", "b"].map(|name| case.array::<T>(&format!("{prefix}{name}")));
        let mut results;
        match case.function {
            "clip_norm" => {
                results = pair("");
                tolerance.check(case, "norm", &[rift::global_gradient_norm(&results)?]);
                let norm = rift::clip_gradient_norm(&mut results, case.number("maximum"))?;
                tolerance.check(case, "norm", &[norm]);
            }
            "clip_value" => {
                results = pair("");
                rift::clip_gradient_value(&mut results, case.number("limit"))?;
            }
            "accumulate" => {
                let mut accumulator = GradientAccumulator::<T>::new(pair("1.").map(|g| g.len()));
                for batch in 1..=case.number("batches") as u64 {
                    let weight = case.number(&format!("{batch}.weight"));
                    accumulator.add(&pair(&format!("{batch}.")), weight)?;
                }
                let mut means = accumulator.take_mean()?;
                results = [(); 2].map(|()| means.next().unwrap().to_vec());
            }
            other => panic!("unknown helper {other}"),
        }
        tolerance.check(case, "result.w", &results[0]);
        tolerance.check(case, "result.b", &results[1]);
    }
    Ok(())
}

fn schedule_of(case: &Case) -> Box<dyn Schedule> {
    let number = |key| case.number(key);
    let count = |key| case.number(key) as u64;
    match case.function {
        "linear_warmup" => {
            Box::new(LinearWarmup { peak: number("peak"), warmup_steps: count("warmup_steps") })
        }
        "warmup_cosine" => Box::new(WarmupCosine {
            peak: number("peak"),
            warmup_steps: count("warmup_steps"),
            total_steps: count("total_steps"),
            final_rate: number("final"),
        }),
        "warmup_stable_decay" => Box::new(WarmupStableDecay {
            peak: number("peak"),
            warmup_steps: count("warmup_steps"),
            decay_steps: count("decay_steps"),
            total_steps: count("total_steps"),
            final_rate: number("final"),
        }),
        "one_cycle" => Box::new(OneCycle {
            peak: number("peak"),
            total_steps: count("total_steps"),
            warmup_fraction: number("warmup_fraction"),
            initial_divisor: number("initial_divisor"),
            final_divisor: number("final_divisor"),
        }),
        "step_decay" => Box::new(StepDecay {
            initial: number("initial"),
            every: count("every"),
            factor: number("factor"),
        }),
        "exponential_decay" => Box::new(ExponentialDecay {
            initial: number("initial"),
            every: count("every"),
            factor: number("factor"),
        }),
        other => panic!("unknown schedule {other}"),
    }
}

#[test]
fn schedules() -> Result<()> {
    for case in cases("schedule") {
        let schedule = schedule_of(case);
        let rates = case.array::<f64>("step").into_iter().map(|step| schedule.rate(step as u64));
        Tolerance::of::<f64>().check(case, "rate", &rates.collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

/// Checks each reduction of a loss. `differentiate` gives it somewhere to put its gradients.
fn check_loss<'a, T: Real, F: Formula, const N: usize>(
    case: &Case,
    describe: impl Fn() -> Loss<'a, F, N>,
    differentiate: impl FnOnce(Loss<'a, F, N>, &mut [Vec<T>; N]) -> Result<f64>,
) -> Result<()> {
    let tolerance = Tolerance::of::<T>();
    let mut terms = vec![T::default(); case.array::<T>("result.terms").len()];
    tolerance.check(case, "result.sum", &[describe().sum()?]);
    tolerance.check(case, "result.sum", &[describe().terms(&mut terms)?]);
    tolerance.check(case, "result.terms", &terms);

    let mut gradients = [(); N].map(|()| blank(case));
    let mean = differentiate(describe().upstream(case.number("upstream")), &mut gradients)?;
    tolerance.check(case, "result.mean", &[mean]);
    for (index, gradient) in gradients.iter().enumerate() {
        tolerance.check(case, &format!("gradient.{index}"), gradient);
    }
    Ok(())
}

/// Room for a result in the shape of the case's inputs.
fn blank<T: Real>(case: &Case) -> Vec<T> {
    vec![T::from_f64(f64::NAN); (case.number("rows") * case.number("columns")) as usize]
}

fn loss_functions<T: Real>() -> Result<()> {
    for case in cases("loss") {
        let (array, number) = (|key| case.array::<T>(key), |key| case.number(key));
        let columns = number("columns") as usize;
        macro_rules! check {
            ($loss:expr) => {
                check_loss::<T, _, 1>(case, || $loss, |loss, [g]| loss.gradient(g).mean())?
            };
            (pair $loss:expr) => {
                check_loss::<T, _, 2>(case, || $loss, |loss, [a, b]| loss.gradients(a, b).mean())?
            };
        }
        match case.function {
            "cross_entropy" => {
                let (logits, targets) = (array("logits"), case.optional::<T>("targets"));
                let labels = case.optional::<f64>("classes").unwrap_or_default();
                let labels: Vec<i64> = labels.into_iter().map(|label| label as i64).collect();
                let weights = case.optional::<T>("class_weights");
                check!({
                    let loss = match &targets {
                        Some(targets) => losses::soft_cross_entropy(&logits, targets, columns),
                        None => losses::cross_entropy(&logits, &labels, columns)
                            .ignore_index(number("ignore_index") as i64),
                    };
                    let loss = loss.label_smoothing(number("label_smoothing"));
                    weights.iter().fold(loss, Loss::class_weights)
                });
            }
            "binary_cross_entropy" => {
                let [logits, targets] = ["logits", "targets"].map(array);
                let weights = case.optional::<T>("positive_weights");
                check!({
                    let loss = losses::binary_cross_entropy(&logits, &targets);
                    let loss = loss.positive_weight(number("positive_weight"));
                    weights.iter().fold(loss, Loss::positive_weights)
                });
            }
            "mse" | "mae" | "huber" => {
                let [predictions, targets] = ["predictions", "targets"].map(array);
                match case.function {
                    "mse" => check!(losses::mse(&predictions, &targets)),
                    "mae" => check!(losses::mae(&predictions, &targets)),
                    _ => check!(losses::huber(&predictions, &targets).delta(number("delta"))),
                }
            }
            "contrastive" => {
                let ([a, b], margin) = (["a", "b"].map(array), number("margin"));
                let similar = case.array::<f64>("similar");
                let similar: Vec<_> = similar.into_iter().map(|flag| flag != 0.0).collect();
                check!(pair losses::contrastive(&a, &b, &similar, columns).margin(margin));
            }
            "gaussian_kl" => {
                let [mean, log_variance] = ["mean", "log_variance"].map(array);
                check!(pair losses::gaussian_kl(&mean, &log_variance, columns));
            }
            "info_nce" => {
                let similarities = array("similarities");
                check!(losses::info_nce(&similarities, columns).temperature(number("temperature")));
            }
            other => panic!("unknown loss {other}"),
        }
    }
    Ok(())
}

fn transforms<T: Real>() -> Result<()> {
    let tolerance = Tolerance::of::<T>();
    for case in cases("transform") {
        let array = |key| case.array::<T>(key);
        let [mut result, mut first, mut second] = [(); 3].map(|()| blank::<T>(case));
        match case.function {
            "reparameterize" => {
                let [mean, spread, noise, upstream] =
                    ["mean", "log_variance", "noise", "sample_gradient"].map(array);
                losses::reparameterize(&mean, &spread, &noise, &mut result)?;
                losses::reparameterize_backward(
                    &spread,
                    &noise,
                    &upstream,
                    &mut first,
                    &mut second,
                )?;
                tolerance.check(case, "sample", &result);
                tolerance.check(case, "gradient.1", &second);
            }
            "normalize_rows" => {
                let (rows, columns) = (array("input"), case.number("columns") as usize);
                losses::normalize_rows(&rows, columns, &mut result)?;
                losses::normalize_rows_backward(
                    &rows,
                    columns,
                    &array("unit_gradient"),
                    &mut first,
                )?;
                tolerance.check(case, "units", &result);
            }
            other => panic!("unknown transform {other}"),
        }
        tolerance.check(case, "gradient.0", &first);
    }
    Ok(())
}
