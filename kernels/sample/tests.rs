use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::device::cuda::CudaDevice;
use crate::device::{Allocator, AllocatorKind};
use crate::kernels::arguments::random;
use crate::tensor::{Tensor, TensorSpec};

/// One call on every rank.
#[derive(Clone, Debug)]
struct Case {
    shards: Vec<usize>,
    num_samples: usize,
    labels: Vec<i64>,
    dtype: DType,
    seed: u64,
}

/// The remapped labels and the sample.
type Outputs = (Vec<i64>, Vec<i64>);

fn allocate(stream: &Stream, dtype: DType, numel: usize) -> Tensor {
    let spec = TensorSpec::sized(dtype, &[numel]).unwrap();
    Tensor::allocate(&stream.allocator(AllocatorKind::Device), spec).unwrap()
}

fn download(stream: &Stream, tensor: &Tensor) -> Vec<i64> {
    let mut host = Tensor::allocate(&Allocator::HOST, *tensor.spec()).unwrap();
    stream.copy(tensor.view(), host.view_mut()).unwrap();
    match host.dtype() {
        DType::I32 => host.as_slice::<i32>().unwrap().iter().map(|&value| value.into()).collect(),
        _ => host.as_slice().unwrap().to_vec(),
    }
}

impl Case {
    fn new(shards: &[usize], num_samples: usize, labels: &[i64]) -> Self {
        Self { shards: shards.to_vec(), num_samples, labels: labels.to_vec(), dtype: DType::I64, seed: 7 }
    }

    /// With `batch` labels scattered over all classes.
    fn scattered(shards: &[usize], num_samples: usize, batch: usize) -> Self {
        let total = shards.iter().sum::<usize>() as u64;
        let labels: Vec<_> = (0..batch).map(|index| (random::draw(total, index) % total) as i64).collect();
        Self::new(shards, num_samples, &labels)
    }

    fn shard(&self, rank: usize) -> Shard {
        Shard {
            num_classes: self.shards[rank],
            num_samples: self.num_samples,
            rank,
            nranks: self.shards.len(),
        }
    }

    fn upload_labels(&self, stream: &Stream) -> Tensor {
        let narrow: Vec<_> = self.labels.iter().map(|&label| label as i32).collect();
        let host = if self.dtype == DType::I32 { narrow[..].into() } else { self.labels[..].into() };
        let mut labels = allocate(stream, self.dtype, self.labels.len());
        stream.copy(host, labels.view_mut()).unwrap();
        labels
    }

    /// The headers of ranks that each believe in the case that `view_of` gives for them.
    fn headers<'a>(&self, stream: &Stream, view_of: impl Fn(usize) -> &'a Case) -> Result<Tensor> {
        let mut headers = allocate(stream, DType::I64, self.shards.len() * Header::WORDS);
        let mut rest = headers.view_mut();
        for rank in 0..self.shards.len() {
            let (shard, labels) = (view_of(rank).shard(rank), view_of(rank).upload_labels(stream));
            describe(stream, &shard, labels.view(), rest.take_front(Header::WORDS)?)?;
        }
        Ok(headers)
    }

    /// Hands `rank`'s sampler to `then`, and returns any fault that a GPU found.
    fn with_sampler<T>(
        &self,
        stream: &Stream,
        rank: usize,
        headers: &Tensor,
        then: impl FnOnce(Sampler<'_>) -> T,
    ) -> Result<T> {
        let (shard, labels) = (self.shard(rank), self.upload_labels(stream));
        let mut scratch =
            allocate(stream, DType::I64, shard.scratch_words(stream.place(), self.labels.len()));
        let headers = (shard.nranks > 1).then(|| headers.view());
        let result = then(Sampler::new(stream, shard, labels.view(), headers, scratch.view_mut())?);
        if let Some(device) = stream.device() {
            // A download waits for the stream.
            download(stream, &scratch);
            device.take_error()?;
        }
        Ok(result)
    }

    fn run(&self, stream: &Stream, level: Level) -> Result<Vec<Outputs>> {
        let headers = self.headers(stream, |_| self)?;
        let draw = |mut sampler: Sampler<'_>| {
            if let Tally::Cpu(_, chosen) = &mut sampler.tally {
                *chosen = level;
            }
            outputs(&sampler, self.seed)
        };
        (0..self.shards.len()).map(|rank| self.with_sampler(stream, rank, &headers, draw)).collect()
    }

    /// Checks the CPU's outputs against the definition at every SIMD level, and returns them.
    fn check(&self) -> Vec<Outputs> {
        let ranks = self.run(&Stream::cpu(), Level::Portable).unwrap();
        let (mut start, mut centers) = (0, Vec::new());
        for ((_, sampled), &classes) in ranks.iter().zip(&self.shards) {
            let own = 0..classes as i64;
            let local = self.labels.iter().map(|label| label - start);
            let positives: BTreeSet<_> = local.filter(|class| own.contains(class)).collect();
            assert_eq!(sampled.len(), positives.len().max(self.num_samples));
            assert!(positives.iter().eq(&sampled[..positives.len()]), "the positives are not first");
            assert!(sampled.iter().all(|class| own.contains(class)), "a class is outside the shard");
            assert_eq!(sampled.iter().collect::<HashSet<_>>().len(), sampled.len(), "a class repeats");
            centers.extend(sampled.iter().map(|class| class + start));
            start += own.end;
        }
        for (remapped, _) in &ranks {
            assert!(remapped.iter().map(|&index| &centers[index as usize]).eq(&self.labels), "bad remapping");
        }
        for level in Level::supported().skip(1) {
            assert!(self.run(&Stream::cpu(), level).unwrap() == ranks, "{} differs", level.name());
        }
        ranks
    }
}

fn outputs(sampler: &Sampler<'_>, seed: u64) -> Outputs {
    let Sampler { stream, labels, .. } = *sampler;
    let mut remapped = allocate(stream, labels.dtype(), labels.numel());
    let mut sampled = allocate(stream, labels.dtype(), sampler.sample_count().unwrap());
    sampler.draw(Some(seed), remapped.view_mut(), sampled.view_mut()).unwrap();
    (download(stream, &remapped), download(stream, &sampled))
}

fn cases() -> impl Strategy<Value = Case> {
    let classes = prop_oneof![4 => 1..12usize, 4 => 1..600usize, 1 => 1..1usize << 28, 1 => 1..1usize << 48];
    let parts = (prop::collection::vec(classes, 1..6), 0..600usize, 0..400usize, any::<bool>(), any::<u64>());
    parts.prop_map(|(shards, samples, batch, narrow, seed)| {
        let num_samples = 1 + samples % shards.iter().min().unwrap();
        let dtype = if narrow && shards.iter().sum::<usize>() < 1 << 31 { DType::I32 } else { DType::I64 };
        Case { dtype, seed, ..Case::scattered(&shards, num_samples, batch) }
    })
}

/// Sizes on both sides of every boundary in the kernels of either place.
fn edge_cases() -> Vec<Case> {
    let every_class_but_one: Vec<_> = (0..3000).filter(|&class| class != 1234).collect();
    let mut cases = vec![
        Case::new(&[1], 1, &[]),
        Case::new(&[1, 1], 1, &[1]),
        Case::new(&[20, 9], 9, &[]),
        Case::new(&[3000], 3000, &every_class_but_one),
        Case::new(&[50, 5000], 40, &[77; 9000]),
        Case::new(&[1 << 31], 300, &[i32::MAX.into(), 0]),
        Case::scattered(&[5000], 5000, 2000),
        Case::scattered(&[40, 17, 8, 300], 8, 100),
        Case::scattered(&[1_000_003], 300_000, 512),
        Case::scattered(&[200_000], 1 << 17, 40_000),
        Case::scattered(&[200_000], (1 << 17) + 1, 40_000),
        Case::scattered(&[400_000], 2, 300_000),
        Case::scattered(&[(1 << 32) + 5, 1 << 48, 1000], 1000, 700),
    ];
    let batches = [31, 33, 1023, 1024, 1025, 8192, 8193, 65_537];
    cases.extend(batches.map(|batch| Case::scattered(&[9001, 30_000], 9000, batch)));
    let fitting = cases.iter().filter(|case| case.shards.iter().sum::<usize>() <= 1 << 31);
    let narrow: Vec<_> = fitting.map(|case| Case { dtype: DType::I32, ..case.clone() }).collect();
    [cases, narrow].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn matches_the_definition_at_every_level(case in cases()) {
        case.check();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_equals_cpu_on_random_shards(case in cases()) {
        assert_gpu_equals_cpu(&case);
    }
}

#[test]
fn matches_the_definition_at_the_edges() {
    for case in edge_cases() {
        case.check();
    }
}

#[test]
fn seed_and_rank_do_not_just_add_up() {
    let samples = |seed| Case { seed, ..Case::new(&[1000, 1000], 20, &[]) }.check().into_iter();
    assert_eq!(samples(0).chain(samples(1)).collect::<HashSet<_>>().len(), 4);
}

/// Draws with consecutive seeds, and checks that `cell` of the negatives is uniform over `cells`.
fn assert_uniform(case: &Case, cells: usize, draws: u64, cell: impl Fn(&[i64]) -> (i64, i64), what: &str) {
    let stream = Stream::cpu();
    let mut counts = std::collections::HashMap::<_, f64>::new();
    let count_all = |sampler: Sampler<'_>| {
        let (mut remapped, mut sampled) = (vec![0i64; case.labels.len()], vec![0i64; case.num_samples]);
        for seed in 0..draws {
            sampler.draw(Some(seed), remapped.as_mut_slice().into(), sampled.as_mut_slice().into()).unwrap();
            *counts.entry(cell(&sampled[case.labels.len()..])).or_default() += 1.0;
        }
    };
    case.with_sampler(&stream, 0, &case.headers(&stream, |_| case).unwrap(), count_all).unwrap();
    assert_eq!(counts.len(), cells, "{what} of {:?}: the outcomes seen", case.shards);
    let (expected, freedom) = (draws as f64 / cells as f64, cells as f64 - 1.0);
    let chi_square: f64 = counts.values().map(|count| (count - expected).powi(2) / expected).sum();
    // Wilson and Hilferty's cube root is close to normal.
    let variance = 2.0 / (9.0 * freedom);
    let deviations = ((chi_square / freedom).cbrt() - 1.0 + variance) / variance.sqrt();
    assert!(deviations < 4.5, "{what} of {:?}: chi-square {chi_square} over {cells} cells", case.shards);
}

#[test]
fn negatives_of_small_shards_are_uniform_alone_and_in_pairs() {
    for free in (2..=12).chain([16, 17, 40]) {
        // Of the three positives, two stand for other classes in the permutation.
        let case = Case::new(&[free + 3], free + 3, &[0, free as i64 / 2, free as i64 + 1]);
        let (pairs, last) = (free * (free - 1), free - 1);
        let draws = 30 * pairs as u64 + 1000;
        assert_uniform(&case, free, 2000, |drawn| (drawn[0], 0), "the first");
        assert_uniform(&case, free, 2000, |drawn| (drawn[last], 0), "the last");
        for other in BTreeSet::from([1, last.min(4), last]) {
            assert_uniform(&case, pairs, draws, |drawn| (drawn[0], drawn[other]), &format!("0 and {other}"));
        }
    }
}

#[test]
fn odd_and_even_orders_are_equally_likely() {
    let parity = |drawn: &[i64]| {
        let inversions = (0..drawn.len()).map(|at| drawn[..at].iter().filter(|&&x| x > drawn[at]).count());
        (inversions.sum::<usize>() as i64 % 2, 0)
    };
    for free in [3, 14, 15, 16, 64] {
        assert_uniform(&Case::new(&[free], free, &[]), 2, 4000, parity, "the parity");
    }
}

#[test]
fn negatives_of_large_shards_are_uniform_alone_and_in_pairs() {
    assert_uniform(&Case::new(&[1003], 4, &[5, 500, 1001]), 1000, 20_000, |drawn| (drawn[0], 0), "the first");
    // `apart` is the distance between two inputs that share their low digit.
    for (classes, apart) in [(4000, 32), (100_000, 256), (1 << 40, 1)] {
        let case = Case::new(&[classes], apart + 1, &[]);
        let part = |class| class * 16 / classes as i64;
        for other in BTreeSet::from([1, apart]) {
            let uniform = |cell: &dyn Fn(i64, i64) -> (i64, i64), what| {
                assert_uniform(&case, 256, 8000, |drawn| cell(drawn[0], drawn[other]), what);
            };
            uniform(&|a, b| (part(a), part(b)), "high digits");
            uniform(&|a, b| (a % 16, b % 16), "low digits");
            uniform(&|a, b| (part((a - b).rem_euclid(classes as i64)), (a ^ b) % 16), "differences");
        }
    }
}

fn assert_names_faults(stream: &Stream) {
    let assert_names = |outcome: Result<()>, words: &str| {
        let message = outcome.expect_err(words).to_string();
        assert!(message.contains(words), "`{message}` lacks `{words}`");
    };
    let run = |case: Case| case.run(stream, Level::Portable).map(drop);
    let narrow = |case| Case { dtype: DType::I32, ..case };
    assert_names(run(Case::new(&[10, 7], 3, &[1, 17])), "label 17 is out of range: there are 17 classes");
    assert_names(run(Case::new(&[10], 3, &[1, 2, 3, i64::MAX])), "label 9223372036854775807 is out");
    assert_names(run(narrow(Case::new(&[10], 3, &[4, -2]))), "label -2 is out of range: there are 10");
    assert_names(run(Case::new(&[12], 19, &[])), "num_samples (19) is more than num_classes (12)");
    assert_names(run(Case::new(&[12], 0, &[])), "num_samples is 0");
    assert_names(run(Case::new(&[(1 << 48) + 1], 1, &[])), "past the limit of 2^48");
    assert_names(run(narrow(Case::new(&[(1 << 31) + 1], 1, &[]))), "class 2147483648 of num_classes");

    let ours = Case::new(&[10, 10, 10], 3, &[1, 25]);
    let others = [
        (Case { num_samples: 4, ..ours.clone() }, "num_samples is 3 on rank 0 of the ring and 4 on rank 2"),
        (Case { labels: vec![1], ..ours.clone() }, "2 labels on rank 0 of the ring and 1 on rank 2"),
        (Case { labels: vec![25, 1], ..ours.clone() }, "ranks 0 and 2 of the ring have different labels"),
        (
            Case { shards: vec![10, 10, 11], ..ours.clone() },
            "num_classes of rank 2 of the ring arrived as 11",
        ),
    ];
    for (theirs, words) in &others {
        let headers = ours.headers(stream, |rank| if rank == 2 { theirs } else { &ours }).unwrap();
        assert_names(ours.with_sampler(stream, 2, &headers, |sampler| drop(outputs(&sampler, 0))), words);
    }
}

#[test]
fn names_faults() {
    assert_names_faults(&Stream::cpu());
}

fn gpu() -> Stream {
    thread_local!(static GPU: Stream = Stream::calc(Place::Cuda(0), Arc::new(CudaDevice::open(0).unwrap())));
    GPU.with(Stream::clone)
}

fn assert_gpu_equals_cpu(case: &Case) {
    let Case { shards, num_samples, dtype, .. } = case;
    let name = format!("{shards:?} classes, {num_samples} samples, {} {dtype} labels", case.labels.len());
    let (gpu, cpu) = (gpu(), Stream::cpu());
    let assert_same = |what: &str, found: &[i64], wanted: &[i64]| {
        assert_eq!(found.len(), wanted.len(), "{name}: the size of {what}");
        let difference = found.iter().zip(wanted).enumerate().find(|(_, (found, wanted))| found != wanted);
        assert_eq!(difference, None, "{name}: {what}, as (index, (GPU, CPU))");
    };
    let headers = |stream| download(stream, &case.headers(stream, |_| case).unwrap());
    assert_same("the headers", &headers(&gpu), &headers(&cpu));
    let run = |stream| case.run(stream, Level::detect()).unwrap_or_else(|error| panic!("{name}: {error}"));
    for (rank, (found, wanted)) in run(&gpu).iter().zip(run(&cpu)).enumerate() {
        assert_same(&format!("rank {rank}'s remapped labels"), &found.0, &wanted.0);
        assert_same(&format!("rank {rank}'s sample"), &found.1, &wanted.1);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_equals_cpu_at_the_edges() {
    edge_cases().iter().for_each(assert_gpu_equals_cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_names_faults() {
    assert_names_faults(&gpu());
}
