//! Whatever else calls rank 0's port neither gets in nor disturbs the job.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::rig::{BRIEF, Rank, assert_linked, by_hand, connect, free_port, tap};
use crate::support::{TIMEOUT, assert_mentions, noise};

const TOKEN: &str = "correct-horse-battery";

fn with_token(rank: usize, port: u16, token: &str) -> String {
    format!("{} RINGOPS_TOKEN={token}", by_hand(rank, 2, port))
}

/// Waits until rank 0 hangs up, which it does long before its deadline.
fn assert_dropped(mut client: TcpStream) {
    client.set_read_timeout(Some(TIMEOUT / 2)).unwrap();
    if let Err(cause) = client.read_to_end(&mut Vec::new()) {
        assert_eq!(cause.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_wrong_or_missing_token_is_refused_and_the_job_goes_on() {
    for (right, wrong) in [(TOKEN, "guess"), (TOKEN, ""), ("", TOKEN)] {
        let port = free_port();
        let first = Rank::start(&with_token(0, port, right));
        assert_mentions(Rank::start(&with_token(1, port, wrong)).failure(), &["RINGOPS_TOKEN differs"]);
        assert_linked(&[first, Rank::start(&with_token(1, port, right))].map(Rank::met), &[0, 0]);
    }
}

#[test]
fn rank_0_mentions_wrong_tokens_when_it_times_out() {
    let port = free_port();
    let first = Rank::start(&format!("{} RINGOPS_TOKEN={TOKEN}", by_hand(0, 3, port)));
    Rank::start(&by_hand(1, 3, port)).failure();
    Rank::within(BRIEF, &format!("{} RINGOPS_TOKEN={TOKEN}", by_hand(2, 3, port))).failure();
    assert_mentions(
        first.failure(),
        &["waits for rank 1", "refused for a wrong secret: 1; set RINGOPS_TOKEN"],
    );
}

#[test]
fn the_token_never_crosses_the_wire_and_a_recording_admits_nobody() {
    let port = free_port();
    let (tapped_port, recording) = tap(port);
    drop(
        [(0, port), (1, tapped_port)]
            .map(|(rank, port)| Rank::start(&with_token(rank, port, TOKEN)))
            .map(Rank::met),
    );
    let [sent, received] = recording.join().unwrap();
    for bytes in [&sent, &received] {
        assert!(bytes.len() > 100 && !String::from_utf8_lossy(bytes).contains(TOKEN));
    }

    let port = free_port();
    let first = Rank::start(&with_token(0, port, TOKEN));
    let mut replay = connect(port);
    replay.write_all(&sent).unwrap();
    assert_dropped(replay);
    assert_linked(&[first, Rank::start(&with_token(1, port, TOKEN))].map(Rank::met), &[0, 0]);
}

#[test]
fn garbage_and_overlong_messages_are_dropped() {
    let port = free_port();
    let first = Rank::start(&with_token(0, port, TOKEN));
    let framed = |len: usize| {
        (len as u32).to_le_bytes().into_iter().chain((0..len).map(move |at| (256.0 * noise(len, at)) as u8))
    };
    let fixed = [b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0xff; 4], 129_u32.to_le_bytes().to_vec()];
    for garbage in fixed.into_iter().chain((0..=128).map(|len| framed(len).collect())) {
        let mut client = connect(port);
        client.write_all(&garbage).unwrap();
        assert_dropped(client);
    }
    assert_linked(&[first, Rank::start(&with_token(1, port, TOKEN))].map(Rank::met), &[0, 0]);
}

#[test]
fn silent_clients_are_bounded_and_keep_no_rank_out() {
    let port = free_port();
    let first = Rank::start(&with_token(0, port, TOKEN));
    let mut clients: Vec<_> = (0..100).map(|_| connect(port)).collect();
    // Half a message.
    clients[99].write_all(&[60, 0, 0, 0, 1]).unwrap();
    clients.drain(..100 - 65).for_each(assert_dropped);
    assert_linked(&[first, Rank::start(&with_token(1, port, TOKEN))].map(Rank::met), &[0, 0]);
}
