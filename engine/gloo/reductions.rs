//! Reductions in two levels: within each host to a *partial* result, and then across hosts.

#![forbid(unsafe_code)]

use super::{GlooEngine, Transport};
use crate::engine::pairwise::Pairwise;
use crate::engine::{Buffers, Call, Engine, Transfer};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::tensor::DType;

/// From this size on, all local members carry a stripe of an all-reduce across the network.
const STRIPES_FROM_BYTES: usize = 128 << 10;
/// The most that a rank carries across the network in one round.
const STRIPE_BYTES: usize = 512 << 10;

/// An average of the hosts' averages is right only if they have equally many ranks.
pub(super) fn has_two_levels(engine: &GlooEngine, dtype: DType, reduction: Reduction) -> bool {
    !engine.reduces_in_rank_order()
        && !reduction.needs_wider_partials(dtype)
        && (reduction != Reduction::Avg || engine.layout.is_even)
}

fn in_one_level(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    collective: impl FnOnce(Pairwise<'_>, &mut super::Staging) -> Result<()>,
) -> Result<()> {
    let GlooEngine { layout, transport, blocks, .. } = engine;
    let exchange = &mut |transfers: &[Transfer]| transport.exchange(call, layout, transfers);
    collective(Pairwise::new(call, &Vec::from_iter(0..layout.size()), layout.position, exchange), blocks)
}

/// Reduces the local members' inputs to the output of the one at `gateway`, and returns where that one
/// finds the result.
fn combine(
    transport: &mut Transport,
    call: &Call<'_>,
    piece: &Buffers,
    reduction: Reduction,
    gateway: usize,
) -> Result<u64> {
    transport.locally(|local| local.reduce(call, piece, reduction, Some(gateway)))?;
    Ok(if transport.local.is_some() { piece.output } else { piece.input })
}

pub(super) fn reduce(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
    root: Option<usize>,
) -> Result<()> {
    if !has_two_levels(engine, buffers.dtype, reduction) {
        return in_one_level(engine, call, |pairwise, blocks| {
            pairwise.reduce(blocks, buffers, reduction, root)
        });
    }
    if root.is_some() || !engine.layout.is_even || buffers.bytes() < STRIPES_FROM_BYTES {
        return reduce_by_gateways(engine, call, buffers, reduction, root);
    }
    let left_over = buffers.count % engine.layout.local_members().len();
    all_reduce_in_stripes(engine, call, &buffers.piece(0, buffers.count - left_over), reduction)?;
    if left_over == 0 {
        return Ok(());
    }
    reduce_by_gateways(engine, call, &buffers.piece(buffers.count - left_over, left_over), reduction, None)
}

/// One rank on each host carries all the data.
fn reduce_by_gateways(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
    root: Option<usize>,
) -> Result<()> {
    let GlooEngine { layout, transport, blocks, partials } = engine;
    let (gateways, gateway) = (layout.gateways(root.unwrap_or(0)), layout.local_gateway(root.unwrap_or(0)));
    let partial = partials.slots(call.stream, 2, buffers.dtype)?;
    for piece in buffers.pieces(partial.capacity) {
        let input =
            combine(transport, call, &Buffers { output: partial.at(0), ..piece }, reduction, gateway)?;
        if gateway == layout.own.index {
            let exchange = &mut |transfers: &[Transfer]| transport.exchange(call, layout, transfers);
            let pairwise = Pairwise::new(call, &gateways, layout.own.host, exchange);
            pairwise.reduce(
                blocks,
                &Buffers { input, ..piece },
                reduction,
                root.map(|root| layout.locations[root].host),
            )?;
        }
        transport.locally(|local| match root {
            None => local.broadcast(call, &Buffers { input: piece.output, ..piece }, gateway),
            Some(_) => local.barrier(call),
        })?;
    }
    Ok(())
}

/// Each round has a stripe for each local member. While one round crosses the network, they
/// combine the next and hand round the results of the one before.
fn all_reduce_in_stripes(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
) -> Result<()> {
    let GlooEngine { layout, transport: Transport { mesh, local: Some(local) }, blocks, partials } = engine
    else {
        unreachable!("on even hosts with two levels, every rank has a local engine");
    };
    let (gateways, width) = (layout.gateways(layout.position), layout.local_members().len());
    let partial = partials.slots(call.stream, 2, buffers.dtype)?;
    let stride = width * STRIPE_BYTES / buffers.dtype.size();
    let rounds = buffers.count.div_ceil(stride);
    // A round's buffers, with the count of one stripe, and this rank's stripe from partial to output.
    let parts = |round: usize| {
        let mut whole = buffers.piece(round * stride, stride);
        whole.count /= width;
        let output = whole.output + whole.block(layout.own.index);
        (whole, Buffers { input: partial.at(round % 2), output, ..whole })
    };
    let combine = |local: &mut dyn Engine, round| {
        let (whole, stripe) = parts(round);
        local.reduce_scatter(call, &Buffers { output: stripe.input, ..whole }, reduction)
    };
    let hand_round = |local: &mut dyn Engine, round| {
        let (whole, stripe) = parts(round);
        local.all_gather(call, &Buffers { input: stripe.output, ..whole })
    };
    combine(&mut **local, 0)?;
    for round in 0..rounds {
        let mut before = round.checked_sub(1);
        let mut next = Some(round + 1).filter(|&next| next < rounds);
        let exchange = &mut |transfers: &[Transfer]| {
            mesh.exchange(call, transfers, || {
                before.take().map_or(Ok(()), |round| hand_round(&mut **local, round))?;
                next.take().map_or(Ok(()), |round| combine(&mut **local, round))
            })
        };
        Pairwise::new(call, &gateways, layout.own.host, exchange).reduce(
            blocks,
            &parts(round).1,
            reduction,
            None,
        )?;
    }
    hand_round(&mut **local, rounds - 1)
}

/// The gateways of each block send their partial results to its owner.
pub(super) fn reduce_scatter(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    reduction: Reduction,
) -> Result<()> {
    if !has_two_levels(engine, buffers.dtype, reduction) {
        return in_one_level(engine, call, |pairwise, blocks| {
            pairwise.reduce_scatter(blocks, buffers, reduction)
        });
    }
    let GlooEngine { layout, transport, blocks, partials } = engine;
    let outgoing = partials.slots(call.stream, layout.size(), buffers.dtype)?;
    let incoming = blocks.slots(call.stream, layout.hosts.len(), buffers.dtype)?;
    for piece in buffers.pieces(outgoing.capacity) {
        let combined = (0..layout.size()).map(|owner| {
            let block =
                Buffers { input: piece.input + buffers.block(owner), output: outgoing.at(owner), ..piece };
            combine(transport, call, &block, reduction, layout.local_gateway(owner))
        });
        let combined = combined.collect::<Result<Vec<_>>>()?;
        let transfers = layout.gateway_pairs().map(|(peer, sends)| {
            let address = if sends { combined[peer] } else { incoming.at(layout.locations[peer].host) };
            Transfer::new(sends, peer, address, piece.dtype, piece.count)
        });
        transport.exchange(call, layout, &Vec::from_iter(transfers))?;
        let own = Buffers { input: combined[layout.position], ..piece };
        incoming.reduce(call, &own, reduction, layout.own.host, layout.hosts.len())?;
    }
    Ok(())
}
