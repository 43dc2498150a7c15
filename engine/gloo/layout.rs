//! Where a ring's members are, and which of them are gateways.

/// A member's host, and its index among the ring's members there.
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub(super) host: usize,
    pub(super) index: usize,
}

pub(super) struct Layout {
    /// The positions on each host, in order.
    pub(super) hosts: Vec<Vec<usize>>,
    /// By position.
    pub(super) locations: Vec<Location>,
    pub(super) position: usize,
    pub(super) own: Location,
    /// Whether all hosts have equally many members.
    pub(super) is_even: bool,
}

impl Layout {
    pub(super) fn new(hosts: Vec<Vec<usize>>, position: usize, size: usize) -> Self {
        let mut locations = vec![Location::default(); size];
        for (host, members) in hosts.iter().enumerate() {
            members
                .iter()
                .enumerate()
                .for_each(|(index, &member)| locations[member] = Location { host, index });
        }
        let is_even = hosts.iter().all(|members| members.len() == hosts[0].len());
        Self { own: locations[position], hosts, locations, position, is_even }
    }

    pub(super) fn size(&self) -> usize {
        self.locations.len()
    }

    /// The members on this host.
    pub(super) fn local_members(&self) -> &[usize] {
        &self.hosts[self.own.host]
    }

    /// The member on `host` that handles the data of `member` there. On its own host, itself.
    pub(super) fn gateway(&self, member: usize, host: usize) -> usize {
        self.hosts[host][self.locations[member].index % self.hosts[host].len()]
    }

    /// The index among the local members of this host's gateway of `member`.
    pub(super) fn local_gateway(&self, member: usize) -> usize {
        self.locations[self.gateway(member, self.own.host)].index
    }

    /// The gateways of `member`, by host.
    pub(super) fn gateways(&self, member: usize) -> Vec<usize> {
        (0..self.hosts.len()).map(|host| self.gateway(member, host)).collect()
    }

    /// Each pair of this rank and a member elsewhere in which one is the other's gateway: the member,
    /// and whether this rank is the gateway. Two that are each other's gateways come twice.
    pub(super) fn gateway_pairs(&self) -> impl Iterator<Item = (usize, bool)> {
        let elsewhere = (0..self.size()).filter(|&member| self.locations[member].host != self.own.host);
        elsewhere.flat_map(|member| {
            let is_gateway = self.gateway(member, self.own.host) == self.position;
            let is_our_gateway = self.gateway(self.position, self.locations[member].host) == member;
            [is_gateway.then_some((member, true)), is_our_gateway.then_some((member, false))]
                .into_iter()
                .flatten()
        })
    }
}
