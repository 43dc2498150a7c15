//! The calls in all ranks' scripts. Ranks repeat each other, so a call is a few numbers into shared tables.

use std::sync::Arc;

use indexmap::IndexSet;

use super::shards::Shard;
use crate::graph::site::Site;
use crate::ops::Traffic;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Call {
    site: u32,
    traffic: u32,
    detail: u32,
    /// One more than the number of the innermost block around it, or 0.
    block: u32,
}

impl Call {
    pub(super) fn block(self) -> Option<usize> {
        (self.block as usize).checked_sub(1)
    }
}

/// What else ranks must agree on, which few calls have.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Detail {
    /// Names and values.
    pub(super) settings: Vec<(&'static str, String)>,
    /// The rows of a sharded table that its input was looked up in.
    pub(super) shard: Option<Shard>,
    /// The variables in its input, if that is a fused buffer.
    pub(super) members: Vec<String>,
}

pub(super) struct Calls {
    sites: IndexSet<Arc<Site>>,
    traffic: IndexSet<Traffic>,
    /// The first is the empty one.
    details: IndexSet<Detail>,
}

impl Default for Calls {
    fn default() -> Self {
        Self { sites: IndexSet::new(), traffic: IndexSet::new(), details: [Detail::default()].into() }
    }
}

impl Calls {
    pub(super) fn add_site(&mut self, site: &Arc<Site>) -> u32 {
        self.sites.insert_full(Arc::clone(site)).0 as u32
    }

    pub(super) fn add_detail(&mut self, detail: Detail) -> u32 {
        if detail == self.details[0] { 0 } else { self.details.insert_full(detail).0 as u32 }
    }

    /// `site` and `detail` are numbers that this has given out.
    pub(super) fn add(&mut self, site: u32, traffic: Traffic, detail: u32, block: Option<usize>) -> Call {
        let traffic = self.traffic.insert_full(traffic).0 as u32;
        Call { site, traffic, detail, block: block.map_or(0, |block| block as u32 + 1) }
    }

    pub(super) fn site(&self, call: Call) -> &Site {
        &self.sites[call.site as usize]
    }

    pub(super) fn traffic(&self, call: Call) -> &Traffic {
        &self.traffic[call.traffic as usize]
    }

    pub(super) fn detail(&self, call: Call) -> &Detail {
        &self.details[call.detail as usize]
    }
}
