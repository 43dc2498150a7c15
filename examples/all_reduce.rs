//! Sums a vector over all ranks of the job that a launcher has started, or over a job of one.

use ringops::{Reduction, Runtime};

fn main() -> ringops::Result<()> {
    let runtime = Runtime::from_env()?;
    let mut gradients = [1.0, 2.0, 3.0].map(|value: f32| value * (runtime.rank() + 1) as f32);
    runtime.world()?.all_reduce(&mut gradients, Reduction::Sum)?;
    println!("rank {} of {}: {gradients:?}", runtime.rank(), runtime.size());
    Ok(())
}
