//! Times AdamW's step for the benchmarks: `step_timer ELEMENTS...`, one argument per tensor.
//!
//! Each line of standard input is a count of steps. The answer is their median, in nanoseconds.

use std::error::Error;
use std::time::Instant;
use std::{env, io};

use rift::{Optimizer, Options, Parameter};

fn main() -> Result<(), Box<dyn Error>> {
    let lengths: Vec<usize> = env::args().skip(1).map(|n| n.parse()).collect::<Result<_, _>>()?;
    let mut seed = 1_u32;
    let mut random = || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (seed >> 8) as f32 / (1 << 23) as f32 - 1.0
    };
    let mut random_tensors = || -> Vec<Vec<f32>> {
        lengths.iter().map(|&length| (0..length).map(|_| random()).collect()).collect()
    };
    let (mut values, saved) = (random_tensors(), random_tensors());
    let mut gradients = saved.clone();
    let named = values.iter().enumerate().map(|(i, value)| (i.to_string(), value));
    let mut optimizer = Optimizer::new(named, &Options::adamw())?;

    for line in io::stdin().lines() {
        let mut times = Vec::new();
        for _ in 0..line?.trim().parse::<u64>()? {
            gradients.clone_from(&saved);
            let start = Instant::now();
            let pairs = values.iter_mut().zip(&mut gradients);
            optimizer.step(pairs.map(|(value, gradient)| Parameter::new(value, gradient)))?;
            times.push(start.elapsed().as_nanos());
        }
        times.sort_unstable();
        println!("{}", times.get(times.len() / 2).ok_or("a count must be at least 1")?);
    }
    Ok(())
}
