use ringops::{DType, ErrorKind, OpDesc, Place, Registry, Result, Runtime, Tensor};

use crate::blocks::Case;
use crate::on_each_device;
use crate::support::*;

fn signed(dims: &[usize]) -> Vec<i64> {
    dims.iter().map(|&dim| dim as i64).collect()
}

/// Rank 1 sends `x`, and rank 0 returns what it has received.
fn pass(
    runtime: &Runtime,
    send: OpDesc,
    recv: OpDesc,
    slots: [&str; 2],
    x: &Tensor,
) -> Result<Option<Tensor>> {
    if runtime.rank() == 1 {
        return run_op(runtime, &send, &[(slots[0], x)], []).map(|[]| None);
    }
    let recv = recv.attr("peer", 1).attr("dtype", x.dtype().name());
    run_op(runtime, &recv, &[], [slots[1]]).map(|[out]| Some(out))
}

on_each_device! {
    #[vendor]
    fn tensors_arrive_with_a_stated_or_a_sent_shape(place) {
        on_ranks(place, 2, |runtime| {
            let odd_shapes = [&[][..], &[1, 2, 1, 2, 1, 2, 1, 2, 3]].map(|dims| tensor(DType::I32, dims, |at| at as f64 + 1.0));
            let inputs = Case::all(place).into_iter().map(|case| case.input(1, 3)).chain(odd_shapes);
            for (index, x) in inputs.enumerate() {
                let older = |name| OpDesc::new(name).attr("use_calc_stream", index % 2 == 0);
                let dynamic = |desc: OpDesc| desc.attr("dynamic_shape", true);
                for (send, recv, slots) in [
                    (older("send_v2"), older("recv_v2").attr("out_shape", signed(x.dims())), ["X", "Out"]),
                    (dynamic(older("send_v2")), dynamic(older("recv_v2").attr("out_shape", vec![-1, 7])), ["X", "Out"]),
                    (dynamic(OpDesc::new("p_send")), dynamic(OpDesc::new("p_recv")), ["x", "out"]),
                ] {
                    pass(runtime, send, recv, slots, &x).unwrap().inspect(|out| assert_same(out, &x));
                }
            }
            for (index, case) in Case::all(place).into_iter().enumerate() {
                let (id, x) = (index % 3, case.input(1, 3));
                let slice = |name| OpDesc::new(name).attr("num", 3).attr("id", id as i64);
                let recv = slice("partial_recv").attr("out_shape", signed(x.dims()));
                if let Some(out) = pass(runtime, slice("partial_send"), recv, ["X", "Out"], &x).unwrap() {
                    let row = id * case.width..(id + 1) * case.width;
                    assert_eq!(out.spec(), x.spec());
                    assert_eq!(values(&out)[row.clone()], values(&x)[row]);
                }
            }
        });
    }
}

#[test]
fn a_callers_buffer_gives_the_shape_or_gets_it() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for (dynamic, room, dims) in [(false, 6, &[6][..]), (true, 9, &[2, 3])] {
            let name = ["p_recv", "p_send"][runtime.rank()];
            let desc =
                OpDesc::new(name).attr("peer", 1 - runtime.rank() as i64).attr("dynamic_shape", dynamic);
            let (op, x) =
                (Registry::builtin().create(&desc).unwrap(), tensor(DType::F32, &[2, 3], |at| at as f64));
            if runtime.rank() == 1 {
                op.call(runtime).input("x", &x).run().unwrap();
                continue;
            }
            let mut buffer = vec![-1.0_f32; room];
            let shapes = op.call(runtime).output("out", &mut buffer[..]).run().unwrap();
            assert_eq!(shapes.get("out").unwrap().dims(), dims);
            assert_eq!(buffer, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, -1.0, -1.0, -1.0][..room]);
        }
    });
}

#[test]
fn both_ends_learn_that_they_disagree() {
    let recv = || OpDesc::new("recv_v2");
    for recv in [recv().attr("out_shape", vec![5]), recv().attr("dynamic_shape", true)] {
        on_ranks(Place::Cpu, 2, |runtime| {
            let x = tensor(DType::F32, &[4], |index| index as f64);
            let error = pass(runtime, OpDesc::new("send_v2"), recv.clone(), ["X", "Out"], &x).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert_mentions(error, &["send_v2", "recv_v2"]);
        });
    }
}

#[test]
fn bad_peers_slices_and_shapes_are_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let (rank, x) = (runtime.rank() as i64, Tensor::zeros(DType::F32, &[5]).unwrap());
        let op = |name| OpDesc::new(name).attr("peer", 1 - rank);
        let send = |desc| run_op(runtime, &desc, &[("X", &x)], []).unwrap_err();
        let recv = |desc| run_op(runtime, &desc, &[], ["Out"]).unwrap_err();
        assert_mentions(send(op("send_v2").attr("peer", 2)), &["`peer` is 2", "2 ranks"]);
        assert_mentions(send(op("send_v2").attr("peer", rank)), &["own position"]);
        assert_mentions(send(op("partial_send").attr("num", 2)), &["2 equal slices"]);
        assert_mentions(send(op("partial_send").attr("num", 0)), &["`num` is 0"]);
        assert_mentions(recv(op("partial_recv").attr("num", 2).attr("id", 2)), &["`id` is 2"]);
        assert_mentions(recv(op("recv_v2").attr("out_shape", vec![-1, 4])), &["[-1, 4]", "dynamic_shape"]);
        assert_mentions(recv(op("recv_v2").attr("out_shape", vec![1_i64 << 40; 2])), &["`out_shape`"]);
        assert_mentions(recv(op("recv_v2").attr("dtype", 99)), &["`dtype`"]);
    });
}
