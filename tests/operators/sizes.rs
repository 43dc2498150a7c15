//! Messages on both sides of every size at which the shm engine changes its method.

use ringops::{OpDesc, Place, Registry, Runtime};

use crate::support::*;

/// A cache line's room beside a stamp, and every power of two until a message wraps the slots.
fn block_sizes() -> impl Iterator<Item = usize> {
    let edges = [48].into_iter().chain((5..=19).map(|power| 1 << power));
    edges.flat_map(|edge| [edge, edge + 1]).chain([1, 47, 700_001])
}

fn input(rank: usize, bytes: usize) -> Vec<u8> {
    let byte = |index: u32| ((index ^ (rank as u32) << 24).wrapping_mul(0x9e37_79b9) >> 24) as u8;
    (0..bytes as u32).map(byte).collect()
}

fn check_block_size(runtime: &Runtime, inputs: &[Vec<u8>], sum: &[u8], block: usize) {
    let (rank, size, root) = (runtime.rank(), runtime.size(), block % runtime.size());
    let (x, own) = (&inputs[rank][..size * block], rank * block..(rank + 1) * block);
    let create = |desc| Registry::builtin().create(&desc).unwrap();
    let run = |desc, x: &[u8], bytes| {
        let mut out = vec![0xa5_u8; bytes];
        create(desc).call(runtime).input("X", x).output("Out", &mut out[..]).run().unwrap();
        out
    };
    let check = |name: &str, root_attr: Option<&str>, x, expected: &[u8]| {
        let desc = root_attr.into_iter().fold(OpDesc::new(name), |desc, attr| desc.attr(attr, root as i64));
        let matters = name != "c_reduce_sum" || rank == root;
        assert!(
            run(desc, x, expected.len()) == expected || !matters,
            "{name} of {block} bytes on {size} ranks"
        );
    };
    let joined = |range: std::ops::Range<usize>| {
        inputs.iter().map(|input| &input[range.clone()]).collect::<Vec<_>>().concat()
    };
    check("c_allreduce_sum", None, &x[..block], &sum[..block]);
    check("c_reduce_sum", Some("root_id"), &x[..block], &sum[..block]);
    check("c_broadcast", Some("root"), &x[..block], &inputs[root][..block]);
    check("c_allgather", None, &x[..block], &joined(0..block));
    check("alltoall", None, x, &joined(own.clone()));
    check("c_reducescatter", None, x, &sum[own.clone()]);
    check("c_scatter", Some("root"), x, &inputs[root][own]);

    let mut data = x[..block].to_vec();
    create(OpDesc::new("c_allreduce_sum")).call(runtime).in_place(&mut data[..]).run().unwrap();
    assert!(data == sum[..block], "all-reduce in place of {block} bytes on {size} ranks");
    if rank == 0 {
        create(OpDesc::new("send_v2").attr("peer", 1)).call(runtime).input("X", &x[..block]).run().unwrap();
    } else if rank == 1 {
        let recv = OpDesc::new("recv_v2").attr("dtype", "uint8").attr("out_shape", vec![block as i64]);
        create(recv).call(runtime).output("Out", &mut data[..]).run().unwrap();
        assert!(data == inputs[0][..block], "a send of {block} bytes on {size} ranks");
    }
}

#[test]
fn every_collective_is_right_at_every_threshold() {
    for size in [2, 3, 5] {
        let bytes = size * block_sizes().max().unwrap();
        let inputs: Vec<_> = (0..size).map(|rank| input(rank, bytes)).collect();
        let total = |index: usize| inputs.iter().fold(0_u8, |sum, input| sum.wrapping_add(input[index]));
        let sum: Vec<_> = (0..bytes).map(total).collect();
        on_ranks(Place::Cpu, size, |runtime| {
            block_sizes().for_each(|block| check_block_size(runtime, &inputs, &sum, block));
        });
    }
}
