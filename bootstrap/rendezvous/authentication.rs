//! The handshake in which both ends of a connection prove that they know the job's secret.
//!
//! The server sends a nonce. The client answers with a nonce of its own and an HMAC of both under
//! the secret, and only then does the server prove itself in the same way. So the secret never
//! crosses the wire, a recorded proof is useless, and a stranger learns nothing that depends on it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::connection::{ATTEMPT, Connection, Deadline, Message, connect_tcp, connect_unix};
use super::token_file;
use crate::bootstrap::rank_config::{TOKEN_VARIABLE, random_hex};
use crate::bootstrap::unix::{digest_of, is_same_user};
use crate::bootstrap::{Endpoint, RankConfig};
use crate::error::Result;

/// The last byte is the version of this handshake. [`Challenge`]'s fields never change.
const MAGIC: [u8; 8] = *b"ringops2";

type Tag = [u8; 32];

#[derive(Serialize, Deserialize)]
struct Challenge {
    magic: [u8; 8],
    nonce: String,
    /// Lets a client tell another job from a wrong secret.
    job: Tag,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ClientProof {
    nonce: String,
    proof: Tag,
}

/// Absent if the server refuses the client's.
#[derive(Serialize, Deserialize)]
struct ServerProof(Option<Tag>);

impl Message for Challenge {
    const LIMIT: usize = 128;
}

impl Message for ClientProof {
    const LIMIT: usize = 128;
}

impl Message for ServerProof {
    const LIMIT: usize = 128;
}

/// What both ends must know.
pub(super) struct Key {
    /// It holds nothing secret.
    pub(super) job: String,
    secret: String,
    /// What to tell a user whose secret is refused. It completes "... at HOST:PORT, where ...".
    advice: String,
}

/// Why a connection failed. Each completes "... at HOST:PORT, ...".
#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectError {
    #[error("which cannot be reached: {0}")]
    Unreachable(#[from] io::Error),
    #[error("which is held by another program, or by a rank that is stopped")]
    Silent,
    #[error("which is held by another program")]
    OtherProgram,
    #[error("which is held by another user's process")]
    OtherUser,
    #[error("which is held by another version of ringops")]
    OtherVersion,
    #[error("which is held by another job")]
    OtherJob,
    #[error("where {0}")]
    WrongSecret(String),
}

impl Key {
    /// Only the token, which may be empty. That is enough on a Unix socket, where the kernel names the user.
    pub(super) fn of_token(config: &RankConfig) -> Arc<Self> {
        let advice = format!("{TOKEN_VARIABLE} differs from this rank's");
        Arc::new(Self { job: config.job.clone(), secret: config.token.clone(), advice })
    }

    /// The token, and a fresh secret that has come through a channel that the job trusts.
    pub(super) fn of_fresh(config: &RankConfig, fresh: &str) -> Arc<Self> {
        let advice = format!("{TOKEN_VARIABLE} differs from this rank's");
        Arc::new(Self { job: digest_of(fresh), secret: format!("{}\0{fresh}", config.token), advice })
    }

    /// The token, or else the user's token file. If that cannot be had, the secret is one that nobody
    /// knows, since ranks on one host do not need it.
    pub(super) fn of_user(config: &RankConfig) -> Result<Arc<Self>> {
        if !config.token.is_empty() {
            return Ok(Self::of_token(config));
        }
        let set_token = format!("set {TOKEN_VARIABLE} to the same secret on every rank");
        let (secret, advice) = match token_file::read_or_create(config.home.as_deref()) {
            Ok((path, secret)) => {
                let path = path.display();
                (
                    secret,
                    format!("the secret differs from {path}; {set_token}, or copy that file to every host"),
                )
            }
            Err(cause) => (random_hex()?, format!("a secret is needed ({cause}); {set_token}")),
        };
        Ok(Arc::new(Self { job: config.job.clone(), secret, advice }))
    }

    fn mac(&self, secret: &str, parts: &[&str]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
        [self.job.as_str()]
            .iter()
            .chain(parts)
            .fold(mac, |mac, part| mac.chain_update((part.len() as u64).to_le_bytes()).chain_update(part))
    }

    fn job_tag(&self, nonce: &str) -> Tag {
        tag(self.mac("", &["job", nonce]))
    }

    /// The client's proof and the server's.
    fn proofs(&self, server_nonce: &str, client_nonce: &str) -> [Hmac<Sha256>; 2] {
        ["client", "server"].map(|role| self.mac(&self.secret, &[role, server_nonce, client_nonce]))
    }

    /// The server's first step. Returns its nonce.
    pub(super) fn challenge(&self, client: &Connection) -> Result<String> {
        let nonce = random_hex()?;
        client.send(&Challenge { magic: MAGIC, job: self.job_tag(&nonce), nonce: nonce.clone() });
        Ok(nonce)
    }

    /// The server's second step. Says whether the client knows the secret.
    pub(super) fn verify(&self, client: &Connection, nonce: &str, answer: &ClientProof) -> bool {
        let [theirs, ours] = self.proofs(nonce, &answer.nonce);
        let is_valid = theirs.verify_slice(&answer.proof).is_ok();
        client.send(&ServerProof(is_valid.then(|| tag(ours))));
        is_valid
    }

    /// Makes one attempt to connect over TCP.
    pub(super) fn connect(
        &self,
        endpoint: &Endpoint,
        deadline: Deadline,
    ) -> Result<Connection, ConnectError> {
        let stream = connect_tcp(endpoint, deadline.socket_timeout().min(ATTEMPT))?;
        self.authenticate(Connection::new(stream.into())?, deadline)
    }

    /// Makes one attempt to connect to this user's Unix socket of that name.
    pub(super) fn connect_local(&self, name: &str, deadline: Deadline) -> Result<Connection, ConnectError> {
        let socket = Some(connect_unix(name)?).filter(|socket| is_same_user(socket));
        self.authenticate(Connection::new(socket.ok_or(ConnectError::OtherUser)?)?, deadline)
    }

    fn authenticate(&self, mut server: Connection, deadline: Deadline) -> Result<Connection, ConnectError> {
        let timeout = deadline.socket_timeout().min(ATTEMPT);
        let explain = |cause: io::Error| match cause.kind() {
            ErrorKind::TimedOut => ConnectError::Silent,
            _ => ConnectError::OtherProgram,
        };
        let challenge: Challenge = server.receive(timeout).map_err(explain)?;
        if challenge.magic[..7] != MAGIC[..7] {
            return Err(ConnectError::OtherProgram);
        } else if challenge.magic != MAGIC {
            return Err(ConnectError::OtherVersion);
        } else if challenge.job != self.job_tag(&challenge.nonce) {
            return Err(ConnectError::OtherJob);
        }
        let nonce = random_hex().map_err(io::Error::other)?;
        let [ours, theirs] = self.proofs(&challenge.nonce, &nonce);
        server.send(&ClientProof { nonce, proof: tag(ours) });
        match server.receive(timeout).map_err(explain)? {
            ServerProof(Some(proof)) if theirs.verify_slice(&proof).is_ok() => Ok(server),
            _ => Err(ConnectError::WrongSecret(self.advice.clone())),
        }
    }
}

fn tag(mac: Hmac<Sha256>) -> Tag {
    mac.finalize().into_bytes().into()
}
