use std::collections::{BTreeSet, HashSet};

use ringops::{DType, ErrorKind, OpDesc, Registry, Result, Runtime, Tensor};

use crate::on_each_device;
use crate::support::*;

const OUTPUTS: [&str; 2] = ["RemappedLabel", "SampledLocalClassCenter"];

fn sampler(num_classes: usize, num_samples: usize) -> OpDesc {
    let desc = OpDesc::new("class_center_sample");
    desc.attr("num_classes", num_classes as i64).attr("num_samples", num_samples as i64)
}

fn seeded(desc: OpDesc, seed: i64) -> OpDesc {
    desc.attr("fix_seed", true).attr("seed", seed)
}

/// The remapped labels and the sample.
fn sample(runtime: &Runtime, desc: &OpDesc, dtype: DType, labels: &[usize]) -> Result<[Vec<usize>; 2]> {
    let labels = tensor(dtype, &[labels.len()], |index| labels[index] as f64);
    Ok(run_op(runtime, desc, &[("Label", &labels)], OUTPUTS)?.map(|output| {
        assert_eq!((output.dtype(), output.dims().len()), (dtype, 1));
        values(&output).into_iter().map(|value| value as usize).collect()
    }))
}

/// Samples this rank's shard with a fixed seed, and checks the outputs against the definition.
fn checked_sample(
    runtime: &Runtime,
    shards: &[usize],
    num_samples: usize,
    dtype: DType,
    labels: &[usize],
) -> Vec<usize> {
    let (rank, case) =
        (runtime.rank(), format!("{shards:?}, {num_samples} samples, {} labels", labels.len()));
    let desc = seeded(sampler(shards[rank], num_samples), -3);
    let [remapped, sampled] = sample(runtime, &desc, dtype, labels).unwrap();

    // The label at each index of all ranks' samples, where a positive lies there.
    let (mut start, mut centers) = (0, Vec::new());
    for (owner, classes) in shards.iter().enumerate() {
        let own = start..start + classes;
        let positives: BTreeSet<_> = labels.iter().copied().filter(|label| own.contains(label)).collect();
        let count = positives.len().max(num_samples);
        if owner == rank {
            assert_eq!(sampled.len(), count, "{case}");
            assert!(positives.iter().zip(&sampled).all(|(label, class)| label - start == *class), "{case}");
            let distinct: HashSet<_> = sampled.iter().filter(|&class| class < classes).collect();
            assert_eq!(distinct.len(), count, "{case}: a class repeats or is outside the shard");
        }
        centers.extend(positives.into_iter().map(Some).chain(std::iter::repeat(None)).take(count));
        start = own.end;
    }
    assert!(remapped.iter().map(|&index| centers[index]).eq(labels.iter().copied().map(Some)), "{case}");
    sampled
}

/// Runs seeded random cases, some with more positives than samples, and returns the samples.
fn random_cases(runtime: &Runtime, size: usize) -> Vec<Vec<usize>> {
    let case = |round: usize| {
        let below = |bound: usize, index| (noise(round, index) * bound as f64) as usize;
        let (dtype, most_classes) =
            [(DType::I32, 12), (DType::I64, 200), (DType::I32, 9000), (DType::I64, 1 << 40)][round % 4];
        let shards: Vec<_> = (0..size).map(|rank| 1 + below(most_classes, rank)).collect();
        let num_samples = 1 + below(*shards.iter().min().unwrap().min(&2000), size);
        let batch = [0, 9, 150, 3000, 1][round % 5];
        let labels: Vec<_> = (0..batch).map(|index| below(shards.iter().sum(), 100 + index)).collect();
        checked_sample(runtime, &shards, num_samples, dtype, &labels)
    };
    (0..20).map(case).collect()
}

on_each_device! {
    fn matches_the_definition_and_the_cpu_sample_for_a_seed(place) {
        for size in [1, 2, 4] {
            on_ranks(place, size, |runtime| {
                let on_cpu = on_threads(size, |options| {
                    let runtime = with_flag(options, true).start().unwrap();
                    runtime.world().unwrap();
                    random_cases(&runtime, size)
                });
                let samples = random_cases(runtime, size);
                for (round, (found, wanted)) in samples.iter().zip(&on_cpu[runtime.rank()]).enumerate() {
                    assert!(found == wanted, "case {round} on {size} ranks differs from the CPU's");
                }
            });
        }
    }

    fn draws_differ_by_rank_seed_and_unseeded_call(place) {
        on_ranks(place, 2, |runtime| {
            let unseeded = sampler(1 << 20, 8).attr("seed", 5);
            let fixed = |seed| seeded(sampler(1 << 20, 8), seed);
            let descs = [fixed(0), fixed(1), unseeded.clone(), unseeded];
            let draw = |desc| sample(runtime, desc, DType::I64, &[]).unwrap()[1].clone();
            let own: Vec<_> = descs.iter().flat_map(draw).map(|class| class as i64).collect();
            let mut all = vec![0_i64; 2 * own.len()];
            runtime.world().unwrap().all_gather((&own[..], &mut all[..])).unwrap();
            assert_eq!(all.chunks(8).collect::<HashSet<_>>().len(), 8, "{all:?}");
        });
    }

    fn one_rank_needs_no_ring(place) {
        on_bare_ranks(place, 1, |runtime| {
            let desc = sampler(20, 2).attr("nranks", 1).attr("ring_id", 9);
            let outputs = sample(runtime, &desc, DType::I32, &[11, 5, 11, 19]).unwrap();
            assert_eq!(outputs, [vec![1, 0, 1, 2], vec![5, 11, 19]]);
        });
    }

    fn a_fixed_buffer_gets_the_sample_and_its_size(place) {
        on_bare_ranks(place, 1, |runtime| {
            let op = Registry::builtin().create(&sampler(20, 2).attr("nranks", 1)).unwrap();
            let labels = runtime.upload(&[7_i64, 3, 7, 9][..]).unwrap();
            let run = |sampled: &mut Tensor| {
                let mut remapped = runtime.upload(&[0_i64; 4][..]).unwrap();
                let call = op.call(runtime).input("Label", &labels).output(OUTPUTS[0], &mut remapped);
                call.output(OUTPUTS[1], sampled.view_mut()).run()
            };
            let mut roomy = runtime.upload(&[-1_i64; 4][..]).unwrap();
            assert_eq!(run(&mut roomy).unwrap().get(OUTPUTS[1]).unwrap().dims(), [3]);
            assert_eq!(values(&runtime.download(&roomy).unwrap()), [3.0, 7.0, 9.0, -1.0]);
            let mut cramped = runtime.upload(&[0_i64; 2][..]).unwrap();
            assert_mentions(run(&mut cramped).unwrap_err(), &["cannot hold", "[3]"]);
        });
    }

    fn bad_input_is_named(place) {
        on_ranks(place, 1, |runtime| {
            let refuses = |desc: OpDesc, dtype, dims: &[usize], label: f64, words: &str| {
                let labels = tensor(dtype, dims, |index| if index == 0 { label } else { 1.0 });
                let error = run_op(runtime, &desc, &[("Label", &labels)], OUTPUTS).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
                assert_mentions(error, &["class_center_sample", words]);
            };
            refuses(sampler(12, 4), DType::I64, &[3], 12.0, "label 12 is out of range: there are 12 classes");
            refuses(sampler(12, 4), DType::I32, &[30], -1.0, "label -1 is out of range");
            refuses(sampler(12, 19), DType::I64, &[3], 0.0, "num_samples (19) is more than num_classes (12)");
            refuses(sampler(12, 0), DType::I64, &[3], 0.0, "num_samples is 0");
            refuses(sampler(1 << 32, 4), DType::I32, &[3], 0.0, "does not fit int32");
            refuses(sampler(12, 4), DType::F32, &[3], 0.0, "float32");
            refuses(sampler(12, 4), DType::I64, &[3, 2], 0.0, "one dimension");
            refuses(sampler(12, 4).attr("nranks", 2), DType::I64, &[3], 0.0, "`nranks` is 2");
            refuses(sampler(12, 4).attr("rank", 1), DType::I64, &[3], 0.0, "`rank` is 1");
        });
    }

    fn every_rank_learns_how_the_ranks_differ(place) {
        on_ranks(place, 2, |runtime| {
            let rank = runtime.rank();
            let error = |num_samples, labels: &[usize]| {
                sample(runtime, &sampler(10 + rank, num_samples), DType::I64, labels).unwrap_err()
            };
            assert_mentions(error(3 + rank, &[1]), &["num_samples is 3 on rank 0", "4 on rank 1"]);
            assert_mentions(error(3, &[1, 2][rank..]), &["2 labels on rank 0", "1 on rank 1"]);
            assert_mentions(error(3, &[1, 2, 3, 4, rank]), &["ranks 0 and 1", "different labels"]);
            assert_mentions(error(3, &[20, 21]), &["label 21", "21 classes"]);
        });
    }
}
