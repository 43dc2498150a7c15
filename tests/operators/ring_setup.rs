use ringops::{DType, OpDesc, Place, Result, Runtime, Tensor};

use crate::blocks::Unary;
use crate::on_each_device;
use crate::support::*;

/// The two operators with which this rank joins a ring of `members`.
fn pair(runtime: &Runtime, ring_id: i32, members: &[usize]) -> [OpDesc; 2] {
    let position = members.iter().position(|&member| member == runtime.rank()).unwrap();
    let mut others: Vec<_> = members.iter().map(|member| format!("trainer-{member}")).collect();
    let own = others.remove(position);
    let op = |name| OpDesc::new(name).attr("ring_id", ring_id).attr("rank", position as i64);
    [
        op("c_gen_nccl_id").attr("endpoint", own).attr("other_endpoints", others),
        op("c_comm_init").attr("nranks", members.len() as i64),
    ]
}

fn join(runtime: &Runtime, [generate, init]: [OpDesc; 2]) -> Result<()> {
    let [id] = run_op(runtime, &generate, &[], ["Out"])?;
    run_op(runtime, &init, &[("X", &id)], []).map(|[]| ())
}

/// The ranks of a ring, as an all-gather on it finds them.
fn gathered(runtime: &Runtime, ring_id: i32) -> Vec<usize> {
    let own = tensor(DType::I32, &[], |_| runtime.rank() as f64);
    let all = Unary::older("c_allgather").attr("ring_id", ring_id).apply(runtime, &own);
    values(&all).into_iter().map(|rank| rank as usize).collect()
}

on_each_device! {
    #[vendor]
    fn the_pair_makes_a_ring_where_the_flag_points(place) {
        on_bare_ranks(place, 2, |runtime| {
            join(runtime, pair(runtime, 3, &[1, 0])).unwrap();
            assert_eq!(gathered(runtime, 3), [1, 0]);
            assert_eq!(runtime.context_manager().has("3"), runtime.flag(UNIFIED));
            assert_eq!(runtime.legacy_table().has(3), !runtime.flag(UNIFIED));
        });
    }
}

#[test]
fn disjoint_groups_share_an_id_and_a_second_run_changes_nothing() {
    on_bare_ranks(Place::Cpu, 4, |runtime| {
        let members = [[2, 0], [1, 3]][runtime.rank() % 2];
        for _ in 0..2 {
            join(runtime, pair(runtime, 0, &members)).unwrap();
            assert_eq!(gathered(runtime, 0), members);
        }
    });
}

/// Paddle's transpiler leaves `ring_id` out of `c_gen_nccl_id`.
#[test]
fn the_ring_gets_the_id_that_c_comm_init_states() {
    on_bare_ranks(Place::Cpu, 3, |runtime| {
        for (ring_id, members) in [(0, &[0, 1][..]), (1, &[0, 1]), (2, &[1, 2, 0])] {
            if members.contains(&runtime.rank()) {
                let [generate, init] = pair(runtime, ring_id, members);
                join(runtime, [generate.attr("ring_id", 0), init]).unwrap();
                assert_eq!(gathered(runtime, ring_id), members);
            }
        }
    });
}

#[test]
fn a_ring_cannot_be_made_again_in_another_form() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for members in [&[1, 0][..], &[runtime.rank()]] {
            assert_mentions(
                join(runtime, pair(runtime, 0, members)).unwrap_err(),
                &["ring 0 already exists"],
            );
        }
        assert_eq!(gathered(runtime, 0), [0, 1]);
    });
}

#[test]
fn a_pair_that_contradicts_itself_or_the_job_is_refused() {
    on_bare_ranks(Place::Cpu, 1, |runtime| {
        let [generate, init] = pair(runtime, 0, &[0]);
        let error = |generate: &OpDesc, init: OpDesc| join(runtime, [generate.clone(), init]).unwrap_err();
        assert_mentions(error(&generate.clone().attr("rank", 1), init.clone()), &["`rank` is 1"]);
        assert_mentions(error(&OpDesc::new("c_gen_nccl_id"), init.clone()), &["`endpoint` is required"]);
        assert_mentions(error(&generate, init.clone().attr("nranks", 2)), &["rank 0 of 2", "rank 0 of 1"]);
        assert_mentions(error(&generate, init.clone().attr("endpoints", "other")), &["other", "trainer-0"]);
        assert_mentions(join(runtime, pair(runtime, 0, &[0, 1])).unwrap_err(), &["cannot have a ring of 2"]);
        let junk = Tensor::from_slice(b"junk", &[4]).unwrap();
        assert_mentions(run_op(runtime, &init, &[("X", &junk)], []).unwrap_err(), &["not the output of"]);
    });
}
