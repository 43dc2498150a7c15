//! The rendezvous through a ring's id, which carries the address and a fresh secret.
//!
//! The server is whichever rank on the host that made the id comes first.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::authentication::{ConnectError, Key};
use super::listener::Listener;
use super::{Attempt, Rendezvous, Topology};
use crate::bootstrap::host::host_id;
use crate::bootstrap::{Endpoint, RingId};
use crate::error::{Error, Result};

/// Nothing says whether a rank is on another host, so the port opens if one is still missing by then.
const OPEN_PORT_AFTER: Duration = Duration::from_millis(200);

impl Rendezvous<'_> {
    pub(super) fn via_ring_id(&self, id: &RingId) -> Result<Topology> {
        let key = Key::of_fresh(self.config, &format!("{:032x}", id.0.secret));
        let (endpoint, mut listener) = (Endpoint::from(id.0.address), Listener::default());
        let is_makers_host = id.0.host == host_id(&self.config.host_label);
        let topology = match is_makers_host.then(|| listener.listen_local(&key.job, &key)) {
            Some(Ok(())) => {
                let mut closed_since = Some(Instant::now());
                self.run_server(listener, &mut |listener| {
                    let is_due = closed_since.take_if(|since| since.elapsed() >= OPEN_PORT_AFTER).is_some();
                    if is_due { listener.open_port(&endpoint, &key).map(drop) } else { Ok(()) }
                })
            }
            Some(Err(cause)) if cause.kind() != ErrorKind::AddrInUse => {
                Err(Error::io("listen for the ring's members", cause))
            }
            _ => self.find_server(|| {
                let outcome = match key.connect_local(&key.job, self.deadline) {
                    Err(ConnectError::Unreachable(_)) if !is_makers_host => {
                        key.connect(&endpoint, self.deadline)
                    }
                    outcome => outcome,
                };
                Ok(Attempt::new(format_args!("at {endpoint}"), outcome))
            }),
        };
        id.release_port();
        topology
    }
}
