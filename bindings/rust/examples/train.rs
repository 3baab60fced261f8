//! Trains a softmax classifier to tell which third of a circle a point lies in.

use rift::schedules::{OneCycle, Schedule};
use rift::{Optimizer, Options, Parameter, losses};

const CLASSES: usize = 3;
const POINTS: usize = 300;
const STEPS: u64 = 200;

fn main() -> rift::Result<()> {
    let angles = (0..POINTS).map(|i| std::f32::consts::TAU * i as f32 / POINTS as f32);
    let points: Vec<[f32; 2]> = angles.map(|angle| [angle.cos(), angle.sin()]).collect();
    let labels: Vec<i64> = (0..POINTS).map(|i| (i * CLASSES / POINTS) as i64).collect();

    let (mut weights, mut weight_gradient) = (vec![0.0_f32; CLASSES * 2], vec![0.0; CLASSES * 2]);
    let (mut biases, mut bias_gradient) = (vec![0.0_f32; CLASSES], vec![0.0; CLASSES]);
    let named = [("weights", &weights), ("biases", &biases)];
    let mut optimizer = Optimizer::new(named, &Options::adamw().weight_decay(1e-3))?;
    let schedule = OneCycle::new(0.5, STEPS);

    let mut logits = vec![0.0; POINTS * CLASSES];
    for step in 0..=STEPS {
        for ([x, y], row) in points.iter().zip(logits.chunks_mut(CLASSES)) {
            for (class, logit) in row.iter_mut().enumerate() {
                *logit = weights[2 * class] * x + weights[2 * class + 1] * y + biases[class];
            }
        }
        let loss = losses::cross_entropy(losses::in_place(&mut logits), &labels, CLASSES).mean()?;
        if step % 50 == 0 {
            println!("step {step:3}: loss {loss:.3}");
        }

        // The logits are now their own gradient, and the last step zeroed the others.
        for ([x, y], row) in points.iter().zip(logits.chunks(CLASSES)) {
            for (class, slope) in row.iter().enumerate() {
                weight_gradient[2 * class] += slope * x;
                weight_gradient[2 * class + 1] += slope * y;
                bias_gradient[class] += slope;
            }
        }
        optimizer.set_learning_rate(schedule.rate(step)?)?;
        optimizer.step([
            Parameter::new(&mut weights, &mut weight_gradient),
            Parameter::new(&mut biases, &mut bias_gradient),
        ])?;
    }
    Ok(())
}
