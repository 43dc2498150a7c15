//! Who is in which ring, from what each rank's programs declare.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::error::{Result, count_of_ranks, ensure, error, list};
use crate::graph::Program;
use crate::ops::GenerateId;

/// One group of ranks under a ring id.
pub(super) struct Ring {
    pub(super) id: u32,
    /// The rank at each position.
    pub(super) members: Vec<usize>,
}

/// How the ranks that make a ring name its members.
#[derive(Clone, PartialEq, Eq, Hash)]
enum MemberList {
    /// Ring 0, where nothing declares it.
    Everyone,
    Ranks(Vec<usize>),
    Endpoints(Vec<String>),
}

/// A ring whose members may not all have joined yet.
struct PartialRing {
    id: u32,
    listed: MemberList,
    members: Vec<Option<usize>>,
}

/// Every ring that some rank has named so far.
#[derive(Default)]
pub(super) struct Rings {
    partial: Vec<PartialRing>,
    numbers: HashMap<(u32, MemberList), usize>,
    /// The first rank that makes ring 0 itself, or any ring with `c_comm_init`.
    replaces_ring_zero: Option<usize>,
}

/// The rings that one rank is in.
pub(super) struct Memberships {
    pub(super) rank: usize,
    size: usize,
    /// By ring id: the ring's number, this rank's position, and the ring's size.
    joined: BTreeMap<u32, (usize, usize, usize)>,
    implies_ring_zero: bool,
}

impl Memberships {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, joined: BTreeMap::new(), implies_ring_zero: true }
    }

    pub(super) fn position(&self, ring_id: u32) -> Option<usize> {
        self.joined.get(&ring_id).map(|&(_, position, _)| position)
    }

    pub(super) fn spans_job(&self, ring_id: u32) -> bool {
        self.joined.get(&ring_id).is_some_and(|&(.., size)| size == self.size)
    }

    /// The ring's number and this rank's position, for a ring that [`Self::geometry`] has found.
    pub(super) fn ring_position(&self, ring_id: u32) -> (usize, usize) {
        self.joined.get(&ring_id).map(|&(ring, position, _)| (ring, position)).unwrap_or_default()
    }

    /// This rank's position in a ring, and the ring's size.
    pub(super) fn geometry(&mut self, ring_id: u32, rings: &mut Rings) -> Result<(usize, usize)> {
        if ring_id == 0 && self.implies_ring_zero && !self.joined.contains_key(&0) {
            let size = self.size;
            self.join(rings, 0, (self.rank, size), |rings| rings.number(0, MemberList::Everyone, size))?;
        }
        self.joined.get(&ring_id).map(|&(_, position, size)| (position, size)).ok_or_else(|| {
            let known = if self.joined.is_empty() { "none".to_owned() } else { list(self.joined.keys()) };
            error!(Invalid, "ring {ring_id} does not exist on this rank, whose rings so far are: {known}; a startup program or a [rings] table makes rings")
        })
    }

    pub(super) fn drop_default_ring(&mut self, rings: &mut Rings) {
        self.implies_ring_zero = false;
        rings.replaces_ring_zero.get_or_insert(self.rank);
    }

    pub(super) fn join_by_endpoints(
        &mut self,
        rings: &mut Rings,
        ring_id: u32,
        members: &GenerateId,
    ) -> Result<()> {
        let size = members.endpoints.len();
        ensure!(
            size <= self.size,
            "ring {ring_id} has {size} endpoints, but the job has {}",
            count_of_ranks(self.size)
        );
        let listed = MemberList::Endpoints(members.endpoints.clone());
        self.join(rings, ring_id, (members.position, size), |rings| rings.number(ring_id, listed, size))
    }

    fn join(
        &mut self,
        rings: &mut Rings,
        id: u32,
        (position, size): (usize, usize),
        number: impl FnOnce(&mut Rings) -> usize,
    ) -> Result<()> {
        if let Some(&(_, earlier_position, earlier_size)) = self.joined.get(&id) {
            ensure!(
                (earlier_position, earlier_size) == (position, size),
                "ring {id} is made twice, with different members"
            );
            return Ok(());
        }
        let number = number(rings);
        if let Some(other) = rings.partial[number].members[position].replace(self.rank) {
            return Err(error!(Mismatch, "rank {other} also claims position {position} in ring {id}"));
        }
        self.joined.insert(id, (number, position, size));
        Ok(())
    }
}

/// A `[rings]` table by rank, so that ranks which share one do not each search it.
#[derive(Default)]
pub(super) struct RingTable {
    program: Arc<Program>,
    /// Each rank's ring ids, with its group and its position there.
    by_rank: HashMap<usize, Vec<(u32, usize, usize)>>,
    /// The numbers of the rings that have been joined, by id and group.
    numbers: HashMap<(u32, usize), usize>,
}

impl RingTable {
    /// Joins the rings that `program` lists for this rank.
    pub(super) fn join_all(
        &mut self,
        program: &Arc<Program>,
        rank: &mut Memberships,
        rings: &mut Rings,
    ) -> Result<()> {
        if !Arc::ptr_eq(&self.program, program) && self.program.rings != program.rings {
            program.check_rings(rank.size)?;
            *self = Self::default();
            for (&id, groups) in &program.rings {
                for (group, members) in groups.iter().enumerate() {
                    for (position, &member) in members.iter().enumerate() {
                        self.by_rank.entry(member).or_default().push((id, group, position));
                    }
                }
            }
        }
        self.program = Arc::clone(program);
        for &(id, group, position) in self.by_rank.get(&rank.rank).into_iter().flatten() {
            let members = &program.rings[&id][group];
            rank.join(rings, id, (position, members.len()), |rings| {
                let number = || rings.number(id, MemberList::Ranks(members.clone()), members.len());
                *self.numbers.entry((id, group)).or_insert_with(number)
            })?;
        }
        Ok(())
    }
}

impl Rings {
    fn number(&mut self, id: u32, listed: MemberList, size: usize) -> usize {
        *self.numbers.entry((id, listed)).or_insert_with_key(|(_, listed)| {
            self.partial.push(PartialRing { id, listed: listed.clone(), members: vec![None; size] });
            self.partial.len() - 1
        })
    }

    /// Checks that every listed member joins.
    pub(super) fn complete(&self, size: usize) -> Result<Vec<Ring>> {
        let complete = |PartialRing { id, listed, members }: &PartialRing| {
            let first = members.iter().flatten().next().copied().unwrap_or(0);
            let absent = match (listed, members.iter().position(Option::is_none), self.replaces_ring_zero) {
                (MemberList::Everyone, _, Some(maker)) => {
                    return Err(error!(
                        Mismatch,
                        "rank {first} uses ring 0 without making it, but rank {maker} makes its own rings"
                    ));
                }
                (MemberList::Everyone, ..) => return Ok(Ring { id: *id, members: (0..size).collect() }),
                (_, None, _) => {
                    return Ok(Ring { id: *id, members: members.iter().flatten().copied().collect() });
                }
                (MemberList::Ranks(ranks), Some(position), _) => {
                    format!("ranks {}, but rank {}", list(ranks), ranks[position])
                }
                (MemberList::Endpoints(endpoints), Some(position), _) => {
                    format!("{}, but the rank at {}", list(endpoints), endpoints[position])
                }
            };
            Err(error!(Mismatch, "rank {first} makes ring {id} of {absent} does not make that ring"))
        };
        self.partial.iter().map(complete).collect()
    }
}
