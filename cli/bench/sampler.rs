//! Times `class_center_sample`, called by name.

use std::collections::HashSet;

use clap::Args;
use serde_json::json;

use super::{Row, median_time_of};
use crate::error::ensure;
use crate::{DType, OpDesc, Registry, Result, Runtime, Tensor};

#[derive(Args)]
#[command(next_help_heading = "class_center_sample")]
pub(super) struct Sizes {
    /// The classes that each rank samples
    #[arg(long, value_name = "K", default_value_t = 100_000)]
    num_samples: i64,
    /// The number of labels
    #[arg(long, value_name = "B", default_value_t = 4096)]
    batch: usize,
}

impl Sizes {
    pub(super) fn measure(&self, runtime: &Runtime, num_classes: i64) -> Result<Row> {
        let Self { num_samples, batch } = *self;
        let classes = num_classes as u128 * runtime.world()?.size() as u128;
        let mut labels = Tensor::zeros(DType::I64, &[batch])?;
        let mut state = 1_u64;
        labels.view_mut().into_slice()?.fill_with(|| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            ((u128::from(state) * classes) >> 64) as i64
        });
        let desc = OpDesc::new("class_center_sample")
            .attr("num_classes", num_classes)
            .attr("num_samples", num_samples);
        let (op, input) = (Registry::builtin().create(&desc)?, runtime.upload(&labels)?);
        let (mut remapped, mut sampled) = (runtime.upload(&labels)?, runtime.upload(&labels)?);
        let call = |remapped: &mut Tensor, sampled: &mut Tensor| {
            op.call(runtime)
                .input("Label", &input)
                .output("RemappedLabel", remapped)
                .output("SampledLocalClassCenter", sampled)
                .run()
                .map(drop)
        };
        call(&mut remapped, &mut sampled)?;
        self.check(num_classes, runtime.rank(), labels.as_slice()?, runtime.download(&sampled)?.as_slice()?)?;
        let time_us = median_time_of(runtime, || call(&mut remapped, &mut sampled))?;
        let fields = json!({"num_classes": num_classes, "num_samples": num_samples, "batch": batch});
        Ok(Row { title: format!("{num_samples} of {num_classes} classes, batch {batch}"), fields, time_us })
    }

    fn check(&self, num_classes: i64, rank: usize, labels: &[i64], sampled: &[i64]) -> Result<()> {
        let shard = 0..num_classes;
        let own = labels
            .iter()
            .map(|label| label - rank as i64 * num_classes)
            .filter(|class| shard.contains(class));
        let (positives, distinct): (HashSet<_>, HashSet<_>) =
            (own.collect(), sampled.iter().copied().collect());
        let count = positives.len().max(self.num_samples as usize);
        let right = sampled.len() == count
            && distinct.len() == count
            && positives.is_subset(&distinct)
            && sampled.iter().all(|class| shard.contains(class));
        ensure!(right, "wrong result: the sample is not {count} distinct classes that include the positives");
        Ok(())
    }
}
