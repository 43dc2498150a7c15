//! The rendezvous at a host and port that every rank is given.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::authentication::{ConnectError, Key};
use super::connection::{Connection, Deadline};
use super::listener::Listener;
use super::{Attempt, GRACE, Rendezvous, Topology};
use crate::bootstrap::Endpoint;
use crate::bootstrap::rank_config::TOKEN_VARIABLE;
use crate::error::{Error, Result, error};

struct Master<'a> {
    endpoint: &'a Endpoint,
    local_key: Arc<Key>,
    /// Absent on loopback without a token. Only the same user may join there, which needs no port.
    tcp_key: Option<Arc<Key>>,
}

impl Master<'_> {
    /// The Unix sockets that stand for the endpoint, one for each address.
    fn local_names(&self) -> Vec<String> {
        let mut addresses =
            Vec::from_iter(self.endpoint.resolve().iter().flatten().map(|address| address.ip()));
        // Debian makes a host's own name 127.0.1.1, and a rank may still call that host `localhost`.
        if !self.endpoint.is_loopback() && addresses.iter().any(IpAddr::is_loopback) {
            addresses.extend::<[IpAddr; 2]>([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        }
        addresses.sort();
        addresses.dedup();
        let (port, job) = (self.endpoint.port, &self.local_key.job);
        addresses.iter().map(|address| format!("{address} {port} {job}")).collect()
    }

    fn listen(&self) -> io::Result<Listener> {
        let mut listener = Listener::default();
        // The port comes first. If it is taken, no rank may reach a socket that is about to close.
        self.tcp_key.iter().try_for_each(|key| listener.listen(self.endpoint, key).map(drop))?;
        self.local_names().iter().try_for_each(|name| listener.listen_local(name, &self.local_key))?;
        Ok(listener)
    }

    fn connect(&self, deadline: Deadline) -> Result<Connection, ConnectError> {
        let local = || {
            let mut attempts =
                self.local_names().into_iter().map(|name| self.local_key.connect_local(&name, deadline));
            attempts.find(|outcome| !matches!(outcome, Err(ConnectError::Unreachable(_))))
        };
        local().unwrap_or_else(|| match self.tcp_key.as_ref().map(|key| key.connect(self.endpoint, deadline)) {
            // The server may have started between the two attempts.
            Some(refused @ Err(ConnectError::WrongSecret(_))) => local().unwrap_or(refused),
            Some(outcome) => outcome,
            None => Err(io::Error::other(format!(
                "this user has no rank 0 of this job there; another user's, or one behind a tunnel, needs \
                 {TOKEN_VARIABLE} on every rank"
            )))?,
        })
    }
}

impl Rendezvous<'_> {
    pub(super) fn via_endpoint(&self, endpoint: &Endpoint) -> Result<Topology> {
        let needs_port = !endpoint.is_loopback() || !self.config.token.is_empty();
        let tcp_key = needs_port.then(|| Key::of_user(self.config)).transpose()?;
        let master = Master { endpoint, local_key: Key::of_token(self.config), tcp_key };
        if self.config.rank > 0 {
            let place = format!("at {endpoint}");
            return self.find_server(|| Ok(Attempt::new(&place, master.connect(self.deadline))));
        }
        let grace = Deadline::new(GRACE.min(self.deadline.remaining()));
        loop {
            match master.listen() {
                Ok(listener) => return self.run_server(listener, &mut |_| Ok(())),
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Error::io(format_args!("listen at {endpoint}"), cause)),
            }
            let holder = match master.connect(grace) {
                // The job has another rank 0, which will tell every rank so.
                Ok(server) => return self.run_client(server),
                Err(ConnectError::Unreachable(_)) => ConnectError::OtherProgram,
                Err(ConnectError::WrongSecret(_)) => ConnectError::OtherJob,
                Err(cause) => cause,
            };
            if grace.has_passed() {
                return Err(error!(Io, "rank 0 cannot listen at {endpoint}, {holder}"));
            }
            grace.back_off();
        }
    }
}
