//! Where a ring's members are, and which of them act for a host.

/// A member's host, and its index among the ring's members there.
#[derive(Clone, Copy, Default)]
pub(super) struct Seat {
    pub(super) host: usize,
    pub(super) index: usize,
}

pub(super) struct Layout {
    /// The positions on each host, in order.
    pub(super) hosts: Vec<Vec<usize>>,
    /// By position.
    pub(super) seats: Vec<Seat>,
    pub(super) position: usize,
    pub(super) own: Seat,
    /// Whether all hosts have equally many members.
    pub(super) is_even: bool,
}

impl Layout {
    pub(super) fn new(hosts: Vec<Vec<usize>>, position: usize, size: usize) -> Self {
        let mut seats = vec![Seat::default(); size];
        for (host, members) in hosts.iter().enumerate() {
            members.iter().enumerate().for_each(|(index, &member)| seats[member] = Seat { host, index });
        }
        let is_even = hosts.iter().all(|members| members.len() == hosts[0].len());
        Self { own: seats[position], hosts, seats, position, is_even }
    }

    pub(super) fn size(&self) -> usize {
        self.seats.len()
    }

    /// The members on this host.
    pub(super) fn neighbours(&self) -> &[usize] {
        &self.hosts[self.own.host]
    }

    /// The member on `host` that handles the data of `member` there. On its own host, itself.
    pub(super) fn agent(&self, member: usize, host: usize) -> usize {
        self.hosts[host][self.seats[member].index % self.hosts[host].len()]
    }

    /// The index among its neighbours of this host's agent of `member`.
    pub(super) fn near_agent(&self, member: usize) -> usize {
        self.seats[self.agent(member, self.own.host)].index
    }

    /// The agents of `member`, by host.
    pub(super) fn agents(&self, member: usize) -> Vec<usize> {
        (0..self.hosts.len()).map(|host| self.agent(member, host)).collect()
    }

    /// Each pair of this rank and a member elsewhere in which one is the other's agent: the member,
    /// and whether this rank is the agent. Two that are each other's agents come twice.
    pub(super) fn agencies(&self) -> impl Iterator<Item = (usize, bool)> {
        let elsewhere = (0..self.size()).filter(|&member| self.seats[member].host != self.own.host);
        elsewhere.flat_map(|member| {
            let serves = self.agent(member, self.own.host) == self.position;
            let is_served = self.agent(self.position, self.seats[member].host) == member;
            [serves.then_some((member, true)), is_served.then_some((member, false))].into_iter().flatten()
        })
    }
}
