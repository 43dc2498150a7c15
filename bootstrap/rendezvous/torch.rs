//! Enough of a client for torchrun's store to pass on where rank 0 listens.
//!
//! The protocol is private to PyTorch and has no authentication, so nothing read here is trusted.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use super::connection::{Deadline, connect};
use crate::bootstrap::Endpoint;
use crate::error::{Error, Result, error};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
const LONGEST_VALUE: u64 = 256;

/// One key of the store.
pub(super) struct Slot<'a> {
    endpoint: &'a Endpoint,
    stream: TcpStream,
    key: Vec<u8>,
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn failure(endpoint: &Endpoint, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::WouldBlock => error!(Timeout, "timed out: torchrun's store at {endpoint} does not answer"),
        _ => Error::io(format_args!("use torchrun's store at {endpoint}"), cause),
    }
}

impl<'a> Slot<'a> {
    pub(super) fn open(endpoint: &'a Endpoint, job: &str, deadline: Deadline) -> Result<Self> {
        let greet = |mut stream: TcpStream| {
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(deadline.patience()))?;
            stream.write_all(&[&[VALIDATE], &MAGIC.to_ne_bytes()[..]].concat()).map(|()| stream)
        };
        let stream = connect(endpoint, deadline.patience()).and_then(greet);
        let key = counted(&format!("/ringops/{job}"));
        Ok(Self { endpoint, stream: stream.map_err(|cause| failure(endpoint, cause))?, key })
    }

    /// Returns once the store has taken the value.
    pub(super) fn set(&mut self, value: &str) -> Result<()> {
        let sent = self.stream.write_all(&[&[SET], &self.key[..], &counted(value)].concat());
        sent.and_then(|()| self.is_set()).map(drop).map_err(|cause| failure(self.endpoint, cause))
    }

    pub(super) fn get(&mut self) -> Result<Option<String>> {
        let value = self.is_set().and_then(|is_set| is_set.then(|| self.value()).transpose());
        value.map_err(|cause| failure(self.endpoint, cause))
    }

    fn ask<const N: usize>(&mut self, request: &[u8]) -> io::Result<[u8; N]> {
        let mut reply = [0; N];
        self.stream.write_all(&[request, &self.key].concat())?;
        self.stream.read_exact(&mut reply).map(|()| reply)
    }

    fn is_set(&mut self) -> io::Result<bool> {
        match self.ask(&[&[CHECK], &1_u64.to_ne_bytes()[..]].concat())? {
            [status @ (0 | 1)] => Ok(status == 0),
            _ => Err(io::Error::other("another program holds the port")),
        }
    }

    fn value(&mut self) -> io::Result<String> {
        let len = u64::from_ne_bytes(self.ask(&[GET])?);
        if len > LONGEST_VALUE {
            return Err(io::Error::other(format!("it offers an address of {len} bytes")));
        }
        io::read_to_string((&self.stream).take(len))
    }
}
