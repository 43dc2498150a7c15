//! Sending a tensor, or a slice of one, to one peer.

use super::def::Coverage;
use super::spelling::Spelling::{self, Legacy, Phi};
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::{Result, ensure, error};
use crate::monitor::CallKind;
use crate::tensor::{DType, Shape, TensorSpec};

/// With `dynamic_shape`, the data follows its number of dimensions and their sizes.
type Header = [i64; 1 + Shape::MAX_DIMS];

pub(super) fn defs() -> Vec<OpDef> {
    let send = |name, summary, spelling: Spelling| {
        let build = |attrs: &Attrs<'_>| Route::new(attrs).map(Send);
        OpDef::new(name, summary, build).inputs(spelling.input()).communicates(spelling).attr("peer", 0)
    };
    let recv = |name, summary, spelling: Spelling| {
        let def = OpDef::new(name, summary, move |attrs| Recv::new(attrs, spelling))
            .outputs(spelling.output())
            .communicates(spelling);
        def.attr("peer", 0).attr("dtype", "float32").attr("out_shape", Vec::<i64>::new())
    };
    let whole = |def: OpDef| def.attr("dynamic_shape", false);
    let sliced = |def: OpDef| def.attr("num", 1).attr("id", 0);
    vec![
        whole(send("send_v2", "Sends X to the peer; with dynamic_shape, its shape too", Legacy)),
        whole(recv(
            "recv_v2",
            "Receives out_shape from the peer; with dynamic_shape, the sender's shape",
            Legacy,
        )),
        whole(send("p_send", "As send_v2", Phi)),
        whole(recv("p_recv", "As recv_v2; without out_shape, the shape that out is declared with", Phi)),
        sliced(send("partial_send", "Sends slice id of num equal slices of the flattened X", Legacy)),
        sliced(recv("partial_recv", "Receives slice id of num; the rest of Out stays as it was", Legacy))
            .covering(Coverage::Part),
    ]
}

/// What both ends state.
struct Route {
    ring: RingUse,
    peer: usize,
    dynamic_shape: bool,
    /// The slice that moves, and the number of slices.
    slice: (usize, usize),
}

impl Route {
    fn new(attrs: &Attrs<'_>) -> Result<Self> {
        let sliced = attrs.defines("num");
        let (id, num) = if sliced { (attrs.size("id")?, attrs.size("num")?) } else { (0, 1) };
        ensure!(id < num, "attribute `id` is {id}, but `num` is {num}");
        let dynamic_shape = !sliced && attrs.bool("dynamic_shape")?;
        Ok(Self { ring: attrs.ring_use()?, peer: attrs.size("peer")?, dynamic_shape, slice: (id, num) })
    }

    fn check(&self, cx: &Inference<'_>, data: TensorSpec) -> Result<()> {
        cx.check_member("peer", self.peer)?;
        ensure!(
            self.peer != cx.ring_rank(),
            "attribute `peer` is {}, which is this rank's own position",
            self.peer
        );
        data.flat_slice(self.slice.1).map(drop)
    }

    /// The offset and length of the slice, in a tensor of `numel` elements.
    fn range(&self, numel: usize) -> (usize, usize) {
        let (id, num) = self.slice;
        (numel / num * id, numel / num)
    }

    fn traffic(&self, kind: CallKind, data: TensorSpec) -> Result<Vec<Traffic>> {
        let data = if self.slice.1 == 1 { data } else { data.flat_slice(self.slice.1)? };
        let traffic = Traffic::new(kind, data).member(self.peer);
        Ok(vec![traffic.setting("dynamic_shape", self.dynamic_shape.into())])
    }
}

struct Send(Route);

impl Operator for Send {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        self.0.check(cx, cx.input(0)?)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (Self(route), x) = (self, args.input(0)?);
        let ring = cx.ring(route.ring.id())?;
        if route.dynamic_shape {
            let mut header = Header::default();
            header
                .iter_mut()
                .zip([x.dims().len()].iter().chain(x.dims()))
                .for_each(|(to, &from)| *to = from as i64);
            // Sent from the operator's place, so that the host does not wait for the peer.
            let mut staged = args.scratch(DType::I64, header.len())?;
            cx.copy(&header[..], staged.reborrow())?;
            ring.send(staged.into_view(), route.peer)?;
        }
        let (offset, numel) = route.range(x.numel());
        ring.send(if route.slice.1 == 1 { x } else { x.partial(offset, numel)? }, route.peer)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.0.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        self.0.traffic(CallKind::Send, cx.input(0)?)
    }
}

struct Recv {
    route: Route,
    dtype: DType,
    /// Absent to use the declared shape.
    shape: Option<Shape>,
}

impl Recv {
    fn new(attrs: &Attrs<'_>, spelling: Spelling) -> Result<Self> {
        let mut route = Route::new(attrs)?;
        if route.dynamic_shape {
            // The host needs the shape, so it waits whichever stream is named.
            route.ring = RingUse::Calc(route.ring.id());
        }
        let shape = Shape::from_signed(&attrs.ints("out_shape")?)
            .map_err(|cause| cause.within("attribute `out_shape`"))?;
        let stated = matches!(spelling, Legacy) || !shape.dims().is_empty();
        Ok(Self { route, dtype: attrs.dtype("dtype")?, shape: stated.then_some(shape) })
    }

    fn output(&self, cx: &Inference<'_>) -> Result<TensorSpec> {
        let shape = self.shape.or(cx.declared_output.map(|declared| declared.shape));
        if self.route.dynamic_shape {
            let rank = shape.map_or(0, |shape| shape.dims().len()).max(1);
            return Ok(TensorSpec::new(self.dtype, Shape::new(&[Shape::UNKNOWN; Shape::MAX_DIMS][..rank])?));
        }
        let shape = shape.ok_or_else(|| error!(Invalid, "it needs `out_shape` or `dynamic_shape`"))?;
        ensure!(shape.is_known(), "it cannot receive the shape {shape} without `dynamic_shape`");
        Ok(TensorSpec::new(self.dtype, shape))
    }
}

impl Operator for Recv {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let output = self.output(cx)?;
        self.route.check(cx, output)?;
        cx.guessed = self.route.dynamic_shape;
        cx.set_output(0, output)
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (ring, peer) = (cx.ring(self.route.ring.id())?, self.route.peer);
        let out = if self.route.dynamic_shape {
            let mut header = Header::default();
            ring.recv(&mut header[..], peer)?;
            let dims = usize::try_from(header[0]).ok().and_then(|rank| header[1..].get(..rank));
            let dims = dims.ok_or_else(|| {
                error!(Mismatch, "the peer sent no shape; set `dynamic_shape` on both sides")
            })?;
            args.sized_output(0, TensorSpec::new(self.dtype, Shape::from_signed(dims)?))?
        } else {
            args.output(0)?
        };
        let (offset, numel) = self.route.range(out.view().numel());
        ring.recv(if self.route.slice.1 == 1 { out } else { out.partial(offset, numel)? }, peer)
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.route.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        self.route.traffic(CallKind::Recv, self.output(cx)?)
    }
}
