//! Finding rank 0 through torchrun's store, played here by a table behind the same protocol.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::rig::{BRIEF, Rank, assert_linked, by_hand};
use crate::support::{TIMEOUT, assert_mentions};

type Table = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

fn take(mut client: &TcpStream, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn serve(mut client: &TcpStream, table: &Table, reads: &Sender<()>) -> io::Result<()> {
    let number = move || take(client, 8).map(|bytes| usize::from_ne_bytes(bytes.try_into().unwrap()));
    let text = move || take(client, number()?);
    assert_eq!(take(client, 5)?, [0, 0xce, 0xf7, 0x85, 0x3c]);
    loop {
        match take(client, 1)?[0] {
            1 => {
                let (key, value) = (text()?, text()?);
                table.lock().unwrap().insert(key, value);
            }
            3 => {
                let key = text()?;
                let value = table.lock().unwrap()[&key].clone();
                client.write_all(&[&value.len().to_ne_bytes(), &value[..]].concat())?;
                let _ = reads.send(());
            }
            5 => {
                let (count, key) = (number()?, text()?);
                assert_eq!(count, 1);
                client.write_all(&[u8::from(!table.lock().unwrap().contains_key(&key))])?;
            }
            other => panic!("unknown request {other}"),
        }
    }
}

/// Returns the store's port, and a message for each value that is read.
pub fn start_store(address: &str) -> (u16, Receiver<()>) {
    let (listener, (reads, heard)) = (TcpListener::bind(address).unwrap(), mpsc::channel());
    let (port, table) = (listener.local_addr().unwrap().port(), Arc::new(Table::default()));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (table, reads) = (Arc::clone(&table), reads.clone());
            thread::spawn(move || serve(&client, &table, &reads));
        }
    });
    (port, heard)
}

fn under_torchrun(rank: usize, port: u16) -> String {
    let torchrun = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True LOCAL_WORLD_SIZE=1";
    format!("{} {torchrun} RINGOPS_HOST={rank}", by_hand(rank, 2, port))
}

#[test]
fn a_stale_secret_is_named_or_outwaited() {
    let (port, reads) = start_store("127.0.0.1:0");
    let too_early = Rank::within(BRIEF, &under_torchrun(1, port));
    assert_mentions(too_early.failure(), &["waits for rank 0 to start the job through torchrun's store"]);
    assert_linked(&[0, 1].map(|rank| Rank::start(&under_torchrun(rank, port))).map(Rank::met), &[0, 1]);

    let alone = Rank::within(BRIEF, &under_torchrun(1, port));
    assert_mentions(alone.failure(), &["rank 1 waits for rank 0 to start the job", "stale after a restart"]);
    reads.try_iter().for_each(drop);
    let second = Rank::start(&under_torchrun(1, port));
    reads.recv_timeout(TIMEOUT).unwrap();
    assert_linked(&[Rank::start(&under_torchrun(0, port)), second].map(Rank::met), &[0, 1]);
}

#[test]
fn a_store_that_is_silent_or_is_none_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let replies =
        [(&b""[..], "does not answer"), (b"HTTP/1.1 400", "another program"), (b"\0 2 GiB  ", "offers")];
    for (reply, expected) in replies {
        let rank = Rank::within(if reply.is_empty() { BRIEF } else { TIMEOUT }, &under_torchrun(1, port));
        let mut client = listener.accept().unwrap().0;
        client.write_all(reply).unwrap();
        assert_mentions(rank.failure(), &[&format!("torchrun's store at 127.0.0.1:{port}"), expected]);
    }
}
