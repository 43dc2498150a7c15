//! `cargo bench`. For whole jobs of processes, there is `ringops bench`.

mod dispatch;
mod families;
mod kernels;

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};

fn brief() -> Criterion {
    let time = Duration::from_millis;
    Criterion::default()
        .warm_up_time(time(100))
        .measurement_time(time(500))
        .sample_size(30)
        .nresamples(10_000)
}

criterion_group!(name = all; config = brief(); targets = families::run, kernels::run, dispatch::run);
criterion_main!(all);
