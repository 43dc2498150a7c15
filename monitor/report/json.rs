//! A job's status for programs. cli/help/status.txt lists the fields.

use serde_json::{Value, json};

use super::status::{JobStatus, State};
use crate::monitor::{RankSet, SiteId};

fn numbers(ranks: RankSet) -> Value {
    ranks.iter().collect()
}

impl JobStatus<'_> {
    pub(crate) fn to_json(&self) -> Value {
        let partings = self.partings().into_iter().map(|parting| {
            let side = |&(site, ranks): &(SiteId, RankSet)| {
                json!({"ranks": numbers(ranks), "at": ranks.iter().next().map(|rank| self.table.site(rank, site))})
            };
            json!({
                "group": parting.ring,
                "call": parting.number + 1,
                "has_own_branches": parting.has_own_branches,
                "sides": Value::from_iter(parting.sides.iter().map(side)),
            })
        });
        let stragglers = self.stragglers().into_iter().map(|found| {
            json!({
                "rank": found.rank,
                "group": found.ring,
                "times_last": found.times,
                "calls": found.calls,
                "cost_seconds": found.cost.as_secs_f64(),
            })
        });
        json!({
            "verdict": self.verdict(),
            "size": self.table.size,
            "waiting": numbers(self.waiters),
            "waiting_for": numbers(self.waiting_for),
            "holding_up": numbers(self.holding_up()),
            "ranks": Value::from_iter((0..self.table.size).map(|rank| self.rank_to_json(rank))),
            "partings": Value::from_iter(partings),
            "stragglers": Value::from_iter(stragglers),
        })
    }

    fn rank_to_json(&self, rank: usize) -> Value {
        let (report, at) = (self.reports[rank].as_ref(), |site| self.table.site(rank, site));
        let waits = self.waits_of(rank).iter().map(|wait| {
            json!({
                "call": wait.call.what,
                "at": at(wait.call.site),
                "waiting_for": numbers(self.blamed(wait)),
                "seconds": wait.waited.as_secs_f64(),
            })
        });
        json!({
            "rank": rank,
            "pid": report.map(|report| report.pid).or(self.table.visible_pid(rank)),
            "host": report.map(|report| &report.host),
            "state": match self.states[rank] {
                State::Running => "running",
                State::Waiting => "waiting",
                State::Stopped => "stopped",
                State::Silent => "silent",
                State::NotStarted => "not_started",
                State::Failed => "failed",
                State::Left => "left",
                State::Died => "died",
            },
            "failure": self.table.record(rank).failure.get().map(|cause| cause.to_string()),
            "waits": Value::from_iter(waits),
            "last_call": self.last_call_of(rank).map(|last| json!({"call": last.text, "at": at(last.site)})),
            "stacks": report.map_or(&[][..], |report| &report.stacks),
        })
    }
}
