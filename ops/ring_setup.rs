//! The pair of operators with which a startup program makes a ring.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Args, Attrs, Inference, OpContext, OpDef, Operator};
use crate::comm::RingSpec;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Shape, TensorSpec};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        OpDef::new(
            "c_gen_nccl_id",
            "Names a ring's members; on the legacy path, passes its id round",
            GenerateId::new,
        )
        .outputs(&["Out"])
        .required_attr("endpoint")
        .attr("other_endpoints", Vec::<&str>::new())
        .attr("rank", 0)
        .attr("ring_id", 0),
        OpDef::new("c_comm_init", "Makes the ring that X names, on the runtime's place", CommInit::new)
            .inputs(&["X"])
            .required_attr("nranks")
            .required_attr("rank")
            .attr("ring_id", 0)
            .attr("device_id", -1)
            .attr("endpoints", ""),
    ]
}

/// The endpoints are only labels. Their list tells apart the groups that share a ring id.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GenerateId {
    ring_id: u32,
    pub(crate) position: usize,
    pub(crate) endpoints: Vec<String>,
}

/// What passes from one operator to the other, as bytes.
#[derive(Serialize, Deserialize)]
struct IdMessage {
    members: GenerateId,
    id: Vec<u8>,
}

fn ring_spec(ring_id: u32, position: usize, size: usize) -> RingSpec<'static> {
    RingSpec::unlisted(format!("ring {ring_id}"), position, size)
}

impl GenerateId {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let (position, mut endpoints) = (attrs.size("rank")?, attrs.strings("other_endpoints")?);
        ensure!(
            position <= endpoints.len(),
            "attribute `rank` is {position}, but there are {} endpoints",
            endpoints.len() + 1
        );
        endpoints.insert(position, attrs.string("endpoint")?);
        Ok(Self {
            ring_id: attrs.ring_id()?,
            position,
            endpoints: endpoints.into_iter().map(str::to_owned).collect(),
        })
    }

    pub(crate) fn group(&self) -> String {
        self.endpoints.join(",")
    }
}

impl Operator for GenerateId {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.set_output(0, TensorSpec::new(DType::U8, Shape::new(&[Shape::UNKNOWN])?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let spec = ring_spec(self.ring_id, self.position, self.endpoints.len());
        let id = cx.runtime()?.prepare_ring(self.ring_id, &self.group(), &spec)?;
        let bytes = serde_json::to_vec(&IdMessage { members: self.clone(), id }).unwrap_or_default();
        cx.copy(&bytes[..], args.sized_output(0, TensorSpec::sized(DType::U8, &[bytes.len()])?)?)
    }
}

pub(crate) struct CommInit {
    pub(crate) ring_id: u32,
    position: usize,
    size: usize,
    group: String,
}

impl CommInit {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        Ok(Self {
            ring_id: attrs.ring_id()?,
            position: attrs.size("rank")?,
            size: attrs.size("nranks")?,
            group: attrs.string("endpoints")?.to_owned(),
        })
    }

    /// Compares its attributes with those of the operator that made its input, if one did.
    pub(crate) fn check<'a>(&self, members: Option<&'a GenerateId>) -> Result<&'a GenerateId> {
        let members =
            members.ok_or_else(|| error!(Invalid, "input X is not the output of a c_gen_nccl_id"))?;
        let (position, size) = (members.position, members.endpoints.len());
        ensure!(
            (self.position, self.size) == (position, size),
            "it is rank {} of {}, but its c_gen_nccl_id is rank {position} of {size}",
            self.position,
            self.size
        );
        ensure!(
            self.group.is_empty() || self.group == members.group(),
            "its endpoints are {}, but its c_gen_nccl_id has {}",
            self.group,
            members.group()
        );
        Ok(members)
    }
}

impl Operator for CommInit {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.input_of(0, &[DType::U8]).map(drop)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (members, id) = serde_json::from_slice(args.input(0)?.as_bytes()?)
            .ok()
            .map(|IdMessage { members, id }| (members, id))
            .unzip();
        let (group, runtime) = (self.check(members.as_ref())?.group(), cx.runtime()?);
        runtime.ran_startup.store(true, Relaxed);
        runtime.init_ring(
            self.ring_id,
            &group,
            &id.unwrap_or_default(),
            &ring_spec(self.ring_id, self.position, self.size),
        )
    }
}
