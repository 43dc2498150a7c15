//! Enough of a client for torchrun's store, c10d's `TCPStore`, for the rendezvous.
//!
//! The protocol is private to PyTorch and has no authentication, so the token never goes through it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::connection::{Deadline, connect_tcp};
use crate::bootstrap::{Endpoint, Store};
use crate::error::{Error, Result, error};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 512;

pub(super) struct TorchrunStore<'a> {
    endpoint: &'a Endpoint,
    stream: TcpStream,
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn failure(endpoint: &Endpoint, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::WouldBlock => error!(Timeout, "timed out: torchrun's store at {endpoint} does not answer"),
        _ => Error::io(format_args!("use torchrun's store at {endpoint}"), cause),
    }
}

impl<'a> TorchrunStore<'a> {
    pub(super) fn connect(endpoint: &'a Endpoint, deadline: Deadline) -> Result<Self> {
        let validate = |mut stream: TcpStream| {
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(deadline.socket_timeout()))?;
            stream.write_all(&[&[VALIDATE], &MAGIC.to_ne_bytes()[..]].concat()).map(|()| stream)
        };
        let stream = connect_tcp(endpoint, deadline.socket_timeout()).and_then(validate);
        Ok(Self { endpoint, stream: stream.map_err(|cause| failure(endpoint, cause))? })
    }

    /// Sends `head`, the key and `tail`, and returns the reply's first bytes.
    fn request<const N: usize>(&self, head: &[u8], key: &str, tail: &[u8]) -> io::Result<[u8; N]> {
        let mut reply = [0; N];
        (&self.stream).write_all(&[head, &with_length(format!("/{key}").as_bytes()), tail].concat())?;
        (&self.stream).read_exact(&mut reply).map(|()| reply)
    }

    fn value(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        match self.request(&[&[CHECK], &1_u64.to_ne_bytes()[..]].concat(), key, &[])? {
            [0] => {}
            [1] => return Ok(None),
            _ => return Err(io::Error::other("another program holds the port")),
        }
        let len = u64::from_ne_bytes(self.request(&[GET], key, &[])?);
        if len > LONGEST_VALUE {
            return Err(io::Error::other(format!("it offers a value of {len} bytes")));
        }
        let mut value = vec![0; len as usize];
        (&self.stream).read_exact(&mut value).map(|()| Some(value))
    }
}

impl Store for TorchrunStore<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request(&[SET], key, &with_length(value))
            .map(|[]| ())
            .map_err(|cause| failure(self.endpoint, cause))
    }

    fn get(&self, key: &str, _timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.value(key).map_err(|cause| failure(self.endpoint, cause))
    }
}
