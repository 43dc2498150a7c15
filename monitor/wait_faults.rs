//! What a long wait looks for between its naps: a mismatch, a lost rank, a passed deadline or a cycle.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::report::WaitingCall;
use super::stall::CycleSearch;
use super::stall_record::Stall;
use super::threads::{StalledThread, another_thread_may_call};
use super::{MemberWait, Monitor, RankSet, WaitKind, interrupt};
use crate::error::Result;

/// A device library that is this slow to launch a call is waiting for the peers to make theirs.
const SLOW_LAUNCH: Duration = Duration::from_secs(1);

impl Monitor {
    /// Looks for a mismatch, a lost rank or a passed deadline.
    pub(super) fn find_fault(&self, kind: WaitKind<'_>, waited: Duration) -> Result<()> {
        interrupt::check(self.table.rank).inspect_err(|cause| self.abort(cause))?;
        self.table.wake_relay();
        match kind {
            WaitKind::Call(ring) | WaitKind::Launch(ring) => {
                ring.find_fault()?;
                let timeout = self.timeout_of(ring);
                // A launched call's deadline starts at the head of its stream, and the watchdog keeps it.
                if waited > timeout && !matches!(kind, WaitKind::Launch(_)) {
                    return Err(ring.fail(self.overdue(ring, timeout)));
                }
            }
            WaitKind::Connecting(ring) => {
                ring.find_fault()?;
                let timeout = self.timeout_of(ring);
                if waited > timeout {
                    return Err(self.timed_out(timeout, &WaitingCall::to_connect(ring), None));
                }
            }
            WaitKind::Ranks { what, waiting_for, all_needed } => {
                let (members, timeout) = (self.table.others(), self.timeout);
                self.check_members(&MemberWait { what, waiting_for, members, all_needed, timeout }, waited)?;
            }
            WaitKind::Members(wait) => self.check_members(wait, waited)?,
            WaitKind::Device { for_calls: false } if waited > self.timeout => {
                let call =
                    WaitingCall { what: "for work on its device".to_owned(), ..WaitingCall::default() };
                return Err(self.timed_out(self.timeout, &call, None));
            }
            WaitKind::Work | WaitKind::WorkWithLimit | WaitKind::Device { .. } => {}
        }
        Ok(())
    }

    fn check_members(&self, wait: &MemberWait<'_>, waited: Duration) -> Result<()> {
        let &MemberWait { what, waiting_for, members, all_needed, timeout } = wait;
        self.check_is_not_aborted()?;
        self.find_lost_rank(members, what, waiting_for, all_needed)?;
        if waited > timeout {
            return Err(self.timed_out(timeout, &self.wait_outside_call(what(), waiting_for()), None));
        }
        Ok(())
    }

    /// Fails if one of `members` has died or failed, even after doing its part, or if one that is
    /// still needed has left.
    pub(crate) fn find_lost_rank(
        &self,
        members: RankSet,
        what: &dyn Fn() -> String,
        waiting_for: &dyn Fn() -> RankSet,
        all_needed: bool,
    ) -> Result<()> {
        let may_leave = !all_needed && waiting_for().iter().any(|rank| !self.table.has_left(rank));
        for rank in members.iter().filter(|&rank| rank != self.table.rank) {
            let waiter = || format!("rank {} waits {}", self.table.rank, what());
            if let Some(cause) = self.table.absence(rank, waiter)
                && (!self.table.has_left(rank) || (!may_leave && waiting_for().contains(rank)))
            {
                return Err(cause);
            }
        }
        Ok(())
    }

    /// Looks for a deadlock. `stalled` keeps this thread from counting as one that could break it.
    pub(super) fn find_cycle(
        &self,
        kind: WaitKind<'_>,
        waited: Duration,
        search: &mut CycleSearch<'_>,
        stalled: &mut Option<StalledThread>,
    ) -> Result<()> {
        self.check_in_flight();
        let mut stall = self.stall(kind, waited);
        // The rank has one stall record. It lists the calls of all threads, but any other kind of wait
        // only for the thread that writes it.
        let is_in_record = search.is_published() || matches!(kind, WaitKind::Call(_) | WaitKind::Work);
        if stall.is_some() && is_in_record {
            stalled.get_or_insert_with(StalledThread::current);
        } else {
            *stalled = None;
        }
        if let Some((stall, _)) = &mut stall {
            stall.is_only_caller = self.is_single_threaded.load(Relaxed)
                || (search.suspects_a_cycle() && !another_thread_may_call(self));
        }
        search.check(stall).map_or(Ok(()), Err)
    }

    /// What this rank is stalled on and a count of its progress, unless it can go on without help.
    fn stall(&self, kind: WaitKind<'_>, waited: Duration) -> Option<(Stall, u64)> {
        let rings = self.rings();
        let progress = rings.iter().map(|ring| ring.progress()).sum();
        let mut waits = self.pending_waits();
        match kind {
            WaitKind::Connecting(_) | WaitKind::WorkWithLimit => return None,
            WaitKind::Launch(_) if waited < SLOW_LAUNCH => return None,
            WaitKind::Device { for_calls: false } => return None,
            WaitKind::Ranks { what, waiting_for, .. }
            | WaitKind::Members(&MemberWait { what, waiting_for, .. }) => {
                let late = waiting_for().iter().filter(|&rank| !self.table.has_left(rank)).collect();
                let own = self.wait_outside_call(what(), late);
                waits.retain(|pending| pending.what != own.what);
                waits.push(own);
            }
            _ => {}
        }
        let mut is_behind_queued_calls = waits.is_empty();
        for ring in rings.iter().filter(|ring| ring.is_busy() && ring.check().is_ok()) {
            let call = ring.running_call()?;
            is_behind_queued_calls &= ring.are_all_in_calls(call.late);
            waits.push(call);
        }
        if waits.is_empty() || waits.iter().any(|wait| wait.late.is_empty()) {
            return None;
        }
        let calls: Vec<_> = waits.iter().map(|wait| format!("for {} {}", wait.late, wait.what)).collect();
        let calls = format!("waits {}", calls.join(", and "));
        let (waiting_for, site) = (waits.iter().flat_map(|wait| wait.late.iter()).collect(), waits[0].site);
        Some((Stall { waiting_for, calls, site, is_only_caller: false, is_behind_queued_calls }, progress))
    }
}
