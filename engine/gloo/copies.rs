//! The collectives that only move data.

use super::GlooEngine;
use crate::engine::pairwise::Pairwise;
use crate::engine::{Buffers, Call, Transfer};
use crate::error::Result;

fn copy_input(buffers: &Buffers) {
    if buffers.input != buffers.output && buffers.count > 0 {
        // SAFETY: the ring layer has checked the buffers, which are the same or apart.
        unsafe { (buffers.output as *mut u8).copy_from_nonoverlapping(buffers.input as _, buffers.bytes()) }
    }
}

/// Each block goes to its gateways, which pass it on within their hosts.
pub(super) fn all_gather(engine: &mut GlooEngine, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
    let GlooEngine { layout, transport, .. } = engine;
    let &Buffers { input, dtype, count, .. } = buffers;
    let block = |member| buffers.output + buffers.block(member);
    let share_locally = |transport: &mut super::Transport, members: &[usize]| {
        let adjacent = members[members.len() - 1] - members[0] < members.len();
        transport.locally(|local| {
            if adjacent && members.len() == layout.local_members().len() {
                let (input, output) = (block(members[layout.own.index]), block(members[0]));
                return local.all_gather(call, &Buffers { input, output, ..*buffers });
            }
            members.iter().try_for_each(|&member| {
                let in_place = Buffers { input: block(member), output: block(member), ..*buffers };
                local.broadcast(call, &in_place, layout.local_gateway(member))
            })
        })
    };
    copy_input(&Buffers { output: block(layout.position), ..*buffers });
    share_locally(transport, layout.local_members())?;
    let transfers = layout.gateway_pairs().map(|(peer, is_gateway)| {
        Transfer::new(!is_gateway, peer, if is_gateway { block(peer) } else { input }, dtype, count)
    });
    transport.exchange(call, layout, &Vec::from_iter(transfers))?;
    let mut others = layout.hosts.iter().filter(|members| *members != layout.local_members());
    others.try_for_each(|members| share_locally(transport, members))
}

/// The root's gateways get the data, and pass it on within their hosts.
pub(super) fn broadcast(
    engine: &mut GlooEngine,
    call: &Call<'_>,
    buffers: &Buffers,
    root: usize,
) -> Result<()> {
    let GlooEngine { layout, transport, .. } = engine;
    if layout.position == root {
        copy_input(buffers);
    }
    let in_place = Buffers { input: buffers.output, ..*buffers };
    transport.locally(|local| local.barrier(call))?;
    if layout.local_gateway(root) == layout.own.index {
        let gateways = layout.gateways(root);
        let exchange = &mut |transfers: &[Transfer]| transport.exchange(call, layout, transfers);
        spread(
            Pairwise::new(call, &gateways, layout.own.host, exchange),
            &in_place,
            layout.locations[root].host,
        )?;
    }
    transport.locally(|local| local.broadcast(call, &in_place, layout.local_gateway(root)))
}

/// Copies the root's output to all. Much data leaves the root only once: it sends each peer a
/// share, which that one sends to the rest.
fn spread(mut pairwise: Pairwise<'_>, buffers: &Buffers, root: usize) -> Result<()> {
    let (own, sends_all) = (pairwise.own, pairwise.sends_all(buffers));
    let stride = buffers.count.div_ceil((pairwise.size() - 1).max(1));
    let share = |owner: usize| {
        let index = owner - usize::from(owner > root);
        if sends_all { *buffers } else { buffers.piece(index * stride, stride) }
    };
    let span = |owner, moves: bool| (share(owner).output, if moves { share(owner).count } else { 0 });
    pairwise.add(buffers.dtype, |peer| [span(peer, own == root), span(own, peer == root)]);
    pairwise.run()?;
    if sends_all || own == root {
        return Ok(());
    }
    pairwise.add(buffers.dtype, |peer| [span(own, peer != root), span(peer, peer != root)]);
    pairwise.run()
}
