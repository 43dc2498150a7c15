//! Ranks that have nothing in common but a ring's id.

use std::net::Ipv4Addr;
use std::thread::{self, JoinHandle};

use ringops::{ErrorKind, Reduction, Result, Ring, RingId, RuntimeOptions};

use crate::rig::BRIEF;
use crate::support::{TIMEOUT, assert_mentions, with_flag};

fn local_id() -> RingId {
    RingId::at(Ipv4Addr::LOCALHOST.into()).unwrap()
}

/// Starts a member, which returns the sum of `value` over the ring.
fn member(id: &RingId, rank: usize, size: usize, value: i64, unified: bool) -> JoinHandle<Result<i64>> {
    let bytes = id.to_bytes();
    thread::spawn(move || {
        let options = RuntimeOptions::from_id(&RingId::from_bytes(&bytes)?, rank, size)?;
        let (runtime, mut sum) = (with_flag(options, unified).timeout(TIMEOUT).start()?, [value]);
        runtime.world()?.all_reduce(&mut sum, Reduction::Sum)?;
        runtime.finish().map(|()| sum[0])
    })
}

#[test]
fn rings_of_different_ids_form_side_by_side_in_any_order() {
    let mut members = Vec::new();
    for (ring, order) in [&[0][..], &[1, 0], &[2, 0, 1], &[0, 3, 1, 2]].into_iter().enumerate() {
        let (id, size) = (local_id(), order.len());
        let expected = (((1 << size) - 1) << (8 * ring)) as i64;
        let start =
            |&rank: &usize| (member(&id, rank, size, 1 << (8 * ring + rank), ring % 2 == 0), expected);
        members.extend(order.iter().map(start));
    }
    members.into_iter().for_each(|(member, expected)| assert_eq!(member.join().unwrap().unwrap(), expected));
}

#[test]
fn a_ring_from_an_id_needs_no_runtime() {
    let id = local_id();
    let rings = [0, 1]
        .map(|rank| (rank, id.clone()))
        .map(|(rank, id)| thread::spawn(move || Ring::from_id(&id, rank, 2)));
    let gather = |ring: Ring<'static>| {
        let mut all = [0_i64; 2];
        ring.all_gather((&[10 + ring.rank() as i64], &mut all)).map(|()| all)
    };
    let rings = rings.map(|ring| ring.join().unwrap().unwrap());
    for member in rings.map(|ring| thread::spawn(move || gather(ring))) {
        assert_eq!(member.join().unwrap().unwrap(), [10, 11]);
    }
}

#[test]
fn a_damaged_id_is_refused_and_an_id_does_not_print_its_secret() {
    let id = local_id();
    assert_eq!(RingId::from_bytes(&id.to_bytes()).unwrap(), id);
    assert_ne!(id, local_id());
    assert!(format!("{id:?}").starts_with("RingId { address: 127.0.0.1:") && format!("{id:?}").len() < 45);
    for index in 0..RingId::BYTES {
        let mut bytes = id.to_bytes();
        bytes[index] ^= 1 << (index % 8);
        assert_eq!(RingId::from_bytes(&bytes).unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(RingId::from_bytes(&[0; 128]).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn members_that_are_missing_or_disagree_are_named() {
    let alone = RuntimeOptions::from_id(&local_id(), 1, 3).unwrap().timeout(BRIEF).start();
    assert_mentions(alone.err().unwrap(), &["rank 1 waits for ranks 0, 2 to start the job"]);
    assert_mentions(RuntimeOptions::from_id(&local_id(), 2, 2).err().unwrap(), &["no rank 2"]);
    for (members, expected) in
        [([(0, 2), (1, 3)], "the rank count"), ([(1, 2), (1, 2)], "two processes are rank 1")]
    {
        let id = local_id();
        for member in members.map(|(rank, size)| member(&id, rank, size, 0, true)) {
            assert_mentions(member.join().unwrap().unwrap_err(), &[expected]);
        }
    }
}

#[test]
#[cfg(feature = "gloo")]
#[ignore = "needs root, for network namespaces"]
fn root_any_member_on_any_host_can_make_the_id() {
    use crate::rig::{open_ports, wait_until};

    let networks = crate::namespaces::three_hosts();
    networks[1].ip("link delete spare");
    // Rank 3 comes first, and so is the server. In the second layout, it is not its host's first rank.
    for layout in [[0, 2, 0, 1, 1], [0, 1, 2, 1, 2]] {
        let id = networks[1].run(|| RingId::new().unwrap());
        assert_eq!(networks[1].run(open_ports), [""; 0]);
        let start =
            |rank: usize| networks[layout[rank]].run(|| member(&id, rank, 5, 1 << rank, layout[1] == 1));
        let server = start(3);
        networks[1]
            .run(|| wait_until(|| matches!(&open_ports()[..], [open] if open.starts_with("10.0.0.2:"))));
        for member in [0, 1, 2, 4].map(start).into_iter().chain([server]) {
            assert_eq!(member.join().unwrap().unwrap(), 31);
        }
        networks[1].run(|| wait_until(|| open_ports().is_empty()));
    }
}
