//! The rendezvous through a launcher's or a framework's store, which carries a fresh secret.
//!
//! Rank 0 sets the secret. A rank that cannot reach it over the Unix socket asks in the store for a
//! port, so a job on one machine opens none. The store outlives a restart, old keys and all: a stale
//! secret leads to no server, and is read again.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use super::authentication::{ConnectError, Key};
use super::listener::Listener;
use super::{Attempt, Rendezvous, Topology};
use crate::bootstrap::host::{host_name, is_own_address, source_address};
use crate::bootstrap::rank_config::random_hex;
use crate::bootstrap::{Endpoint, Store};
use crate::error::{Error, Result};

fn read(store: &dyn Store, key: &str) -> Result<Option<String>> {
    Ok(store.get(key, Duration::ZERO)?.map(|value| String::from_utf8_lossy(&value).into_owned()))
}

/// A client sets this to its name for the store's host.
fn request_key(key: &Key) -> String {
    format!("ringops/{}/request", key.job)
}

/// Rank 0 sets this to where such a client reaches it.
fn address_key(key: &Key, store_host: &str) -> String {
    format!("ringops/{}/address/{store_host}", key.job)
}

/// Where rank 0 listens for a client that calls the store's host `theirs`, when rank 0 calls it `ours`.
fn address_for(ours: Option<&str>, theirs: &str) -> Endpoint {
    let Some(ours) = ours else { return Endpoint::new(&host_name(), 0) };
    let addresses = Endpoint::new(ours, 0).resolve().unwrap_or_default();
    let is_here = addresses.iter().any(|address| is_own_address(address.ip()));
    match addresses.iter().filter(|_| !is_here).find_map(|address| source_address(address.ip())) {
        Some(own) => SocketAddr::new(own, 0).into(),
        None => Endpoint::new(if theirs.is_empty() { ours } else { theirs }, 0),
    }
}

impl Rendezvous<'_> {
    /// `name` is for messages, and `host` serves the store. With `master`, rank 0's port is that one.
    pub(super) fn via_store(
        &self,
        store: &dyn Store,
        name: &str,
        host: Option<&str>,
        master: Option<&Endpoint>,
    ) -> Result<Topology> {
        let secret_key = format!("ringops/secret/{}", self.config.job);
        if self.config.rank == 0 {
            return self.serve_store(store, &secret_key, host, master);
        }
        let host = host.unwrap_or_default();
        self.find_server(|| {
            let Some(secret) = read(store, &secret_key)? else {
                return Ok(Attempt::Retry(format!("to start the job through {name}")));
            };
            let key = Key::of_fresh(self.config, &secret);
            let attempt = match key.connect_local(&key.job, self.deadline) {
                Err(ConnectError::Unreachable(_)) => match read(store, &address_key(&key, host))? {
                    Some(address) => {
                        let endpoint = master.cloned().map_or_else(|| address.parse(), Ok)?;
                        Attempt::new(format_args!("at {endpoint}"), key.connect(&endpoint, self.deadline))
                    }
                    None => {
                        store.set(&request_key(&key), host.as_bytes())?;
                        Attempt::Retry("to start the job".to_owned())
                    }
                },
                outcome => Attempt::new("on this host", outcome),
            };
            Ok(match attempt {
                Attempt::Retry(detail) => {
                    Attempt::Retry(format!("{detail}; what {name} holds may be stale after a restart"))
                }
                settled => settled,
            })
        })
    }

    fn serve_store(
        &self,
        store: &dyn Store,
        secret_key: &str,
        host: Option<&str>,
        master: Option<&Endpoint>,
    ) -> Result<Topology> {
        let (secret, mut listener) = (random_hex()?, Listener::default());
        let key = Key::of_fresh(self.config, &secret);
        listener
            .listen_local(&key.job, &key)
            .map_err(|cause| Error::io("listen for the job's ranks", cause))?;
        store.set(secret_key, secret.as_bytes())?;
        let mut answered = BTreeSet::new();
        self.run_server(listener, &mut |listener| {
            let request = read(store, &request_key(&key))?;
            let Some(theirs) = request.filter(|theirs| answered.insert(theirs.clone())) else {
                return Ok(());
            };
            let endpoint = match master {
                Some(master) if answered.len() > 1 => master.clone(),
                Some(master) => listener.open_port(master, &key)?,
                None => listener.open_port(&address_for(host, &theirs), &key)?,
            };
            store.set(&address_key(&key, &theirs), endpoint.to_string().as_bytes())
        })
    }
}
