//! `class_center_sample`: the classes that a PartialFC step trains.

use super::{Args, Attr, Attrs, Inference, Membership, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::{Result, ensure};
use crate::kernels::sample::{Header, Sampler, Shard, describe};
use crate::monitor::CallKind;
use crate::tensor::{DType, Shape, TensorSpec};

const LABEL: usize = 0;
const REMAPPED: usize = 0;
const SAMPLED: usize = 1;

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "This shard's positive classes, then random others; labels become indices into the samples";
    let def = OpDef::new("class_center_sample", summary, ClassCenterSample::new)
        .inputs(&["Label"])
        .outputs(&["RemappedLabel", "SampledLocalClassCenter"])
        .required_attr("num_classes")
        .required_attr("num_samples")
        .attr("ring_id", 0)
        .ring_attr("rank", Some(0))
        .ring_attr("nranks", Some(1))
        .attr("fix_seed", false)
        .attr("seed", 0)
        .with_cuda_kernel();
    vec![def]
}

struct ClassCenterSample {
    num_classes: usize,
    num_samples: usize,
    membership: Membership,
    /// None if `nranks` is 1.
    ring_id: Option<u32>,
    fixed_seed: Option<u64>,
}

impl ClassCenterSample {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let membership = attrs.membership()?;
        Ok(Self {
            num_classes: attrs.size("num_classes")?,
            num_samples: attrs.size("num_samples")?,
            membership,
            ring_id: (membership.nranks != Some(1)).then(|| attrs.ring_id()).transpose()?,
            fixed_seed: attrs.bool("fix_seed")?.then_some(attrs.int("seed")? as u64),
        })
    }

    fn shard(&self, rank: usize, nranks: usize) -> Shard {
        Shard { num_classes: self.num_classes, num_samples: self.num_samples, rank, nranks }
    }
}

impl Operator for ClassCenterSample {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.membership.check(cx)?;
        let labels = cx.input_of(LABEL, &[DType::I32, DType::I64])?;
        ensure!(labels.shape.dims().len() == 1, "input Label is {labels}, but must have one dimension");
        let shard = self.shard(cx.ring_rank(), cx.ring_size());
        shard.check(labels.dtype)?;
        let is_known = shard.holds_all_positives(labels.shape.numel().unwrap_or(usize::MAX));
        let sampled = if is_known { Shape::flat(self.num_samples) } else { Shape::from_signed(&[-1])? };
        cx.set_output(REMAPPED, labels)?;
        cx.set_output(SAMPLED, TensorSpec::new(labels.dtype, sampled))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (stream, labels) = (cx.stream(), args.input(LABEL)?);
        let ring = self.ring_id.map(|id| cx.ring(id)).transpose()?.filter(|ring| ring.size() > 1);
        let (shard, headers) = match ring {
            None => (self.shard(0, 1), None),
            Some(ring) => {
                let shard = self.shard(ring.rank(), ring.size());
                let mut headers = args.scratch(DType::I64, shard.nranks * Header::WORDS)?;
                let own = headers.reborrow().partial(shard.rank * Header::WORDS, Header::WORDS)?;
                describe(stream, &shard, labels, own)?;
                ring.all_gather(headers.reborrow())?;
                (shard, Some(headers.into_view()))
            }
        };
        let scratch = args.scratch(DType::I64, shard.scratch_words(cx.place(), labels.numel()))?;
        let sampler = Sampler::new(stream, shard, labels, headers, scratch)?;
        if !shard.holds_all_positives(labels.numel()) {
            cx.synchronize()?;
        }
        let sampled = TensorSpec::sized(labels.dtype(), &[sampler.sample_count()?])?;
        sampler.draw(self.fixed_seed, args.output(REMAPPED)?, args.sized_output(SAMPLED, sampled)?)
    }

    fn ring(&self) -> Option<RingUse> {
        self.ring_id.map(RingUse::Calc)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        let header = TensorSpec::new(DType::I64, Shape::flat(Header::WORDS));
        let gather =
            Traffic::new(CallKind::AllGather, header).setting("num_samples", self.num_samples as i64);
        Ok(if cx.ring_size() > 1 { vec![gather] } else { Vec::new() })
    }

    /// Each rank has its own classes and may have its own seed, but all need the whole batch's labels.
    fn settings(&self, cx: &Inference<'_>) -> Vec<(&'static str, Attr)> {
        let labels = cx.optional_input(LABEL).and_then(|labels| labels.shape.numel());
        Vec::from_iter(labels.map(|count| ("number of labels", Attr::Int(count as i64))))
    }
}
