//! Routing rows to a mixture of experts and back.

use super::spelling::Spelling::Legacy;
use super::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
use crate::error::{Result, ensure, error};
use crate::monitor::{CallKind, LANE_DEPTH};
use crate::tensor::{DType, Shape, TensorSpec, TensorView};

const X: usize = 0;
const LOCAL_COUNT: usize = 1;
const GLOBAL_COUNT: usize = 2;
const SLOTS: [&str; 3] = ["X", "local_count", "global_count"];

pub(super) fn defs() -> Vec<OpDef> {
    let def = |name, summary, to_experts| {
        let build = move |attrs: &Attrs<'_>| Ok(Route { ring: attrs.ring_use()?, to_experts });
        OpDef::new(name, summary, build).inputs(&SLOTS).outputs(Legacy.output()).communicates(Legacy)
    };
    vec![
        def(
            "global_scatter",
            "Sends rows to experts by local_count; Out is ordered by expert, then by source",
            true,
        ),
        def("global_gather", "The inverse of global_scatter", false),
    ]
}

struct Route {
    ring: RingUse,
    to_experts: bool,
}

/// The rows that go to, or come from, one expert of one rank.
struct Piece {
    peer: usize,
    expert: usize,
    rows: usize,
}

/// The pieces that the counts in `slot` describe, in the order that they lie in memory.
fn pieces(cx: &OpContext<'_>, counts: TensorView<'_>, slot: usize, experts: usize) -> Result<Vec<Piece>> {
    let mut values = vec![0_i64; counts.numel()];
    cx.copy(counts, &mut values[..])?;
    let piece = |(index, &count): (usize, &i64)| {
        let rows = usize::try_from(count)
            .map_err(|_| error!(Invalid, "{}[{index}] is {count}, which is negative", SLOTS[slot]))?;
        Ok(Piece { peer: index / experts, expert: index % experts, rows })
    };
    let mut pieces: Vec<_> = values.iter().enumerate().map(piece).collect::<Result<_>>()?;
    if slot == GLOBAL_COUNT {
        pieces.sort_by_key(|piece| piece.expert);
    }
    Ok(pieces)
}

fn total_rows(pieces: &[Piece]) -> usize {
    pieces.iter().fold(0, |total: usize, piece| total.saturating_add(piece.rows)).min(i64::MAX as usize)
}

impl Operator for Route {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
        let (x, size) = (cx.input(X)?, cx.ring_size());
        ensure!(x.shape.dims().len() == 2, "input X must be a matrix, not {x}");
        let (local, global) =
            (cx.input_of(LOCAL_COUNT, &[DType::I64])?, cx.input_of(GLOBAL_COUNT, &[DType::I64])?);
        ensure!(
            local.shape.agrees_with(&global.shape),
            "local_count is {local}, but global_count is {global}"
        );
        let counts = local.shape.numel().unwrap_or(size);
        ensure!(
            counts > 0 && counts.is_multiple_of(size),
            "local_count has {counts} entries, which is not some for each of {size} ranks"
        );
        cx.set_output(0, TensorSpec::new(x.dtype, x.shape.with_dim(0, Shape::UNKNOWN)?))
    }

    fn run(&self, cx: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
        let (ring, x) = (cx.ring(self.ring.id())?, args.input(X)?);
        let (rows, width) = (x.dims()[0], x.dims()[1]);
        let experts = args.input(LOCAL_COUNT)?.numel() / ring.size();
        let (sent_by, received_by) =
            if self.to_experts { (LOCAL_COUNT, GLOBAL_COUNT) } else { (GLOBAL_COUNT, LOCAL_COUNT) };
        let sends = pieces(cx, args.input(sent_by)?, sent_by, experts)?;
        let receives = pieces(cx, args.input(received_by)?, received_by, experts)?;
        ensure!(
            total_rows(&sends) <= rows,
            "{} adds up to {}, but X has {rows} rows",
            SLOTS[sent_by],
            total_rows(&sends)
        );
        let own = |pieces: &[Piece]| {
            pieces
                .iter()
                .filter(|piece| piece.peer == ring.rank())
                .map(|piece| piece.rows)
                .collect::<Vec<_>>()
        };
        let (kept, expected) = (own(&sends), own(&receives));
        ensure!(
            kept == expected,
            "for this rank's own experts, {} has {kept:?} but {} has {expected:?}",
            SLOTS[sent_by],
            SLOTS[received_by]
        );

        let mut out = args.sized_output(0, TensorSpec::sized(x.dtype(), &[total_rows(&receives), width])?)?;
        // Empty pieces are posted too, so that ranks whose counts disagree are told.
        let mut exchanges: Vec<_> = (0..experts.div_ceil(LANE_DEPTH)).map(|_| ring.exchange()).collect();
        let mut offset = 0;
        for Piece { peer, expert, rows } in sends {
            exchanges[expert / LANE_DEPTH].send(x.partial(offset, rows * width)?, peer)?;
            offset += rows * width;
        }
        for Piece { peer, expert, rows } in receives {
            exchanges[expert / LANE_DEPTH].recv(out.take_front(rows * width)?, peer)?;
        }
        exchanges.iter_mut().try_for_each(|exchange| exchange.run_as(CallKind::AllToAll, None))
    }

    fn ring(&self) -> Option<RingUse> {
        Some(self.ring)
    }

    fn traffic(&self, cx: &Inference<'_>) -> Result<Vec<Traffic>> {
        let traffic = Traffic::new(
            CallKind::AllToAll,
            TensorSpec::new(cx.input(X)?.dtype, Shape::new(&[Shape::UNKNOWN])?),
        );
        let counts = cx.input(LOCAL_COUNT)?.shape.numel();
        Ok(vec![counts.map_or(traffic, |counts| traffic.setting("number of experts", counts as i64))])
    }
}
