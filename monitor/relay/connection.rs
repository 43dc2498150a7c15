//! Checksummed frames on the TCP connection between two hosts. Nothing here blocks.
//!
//! A frame is COBS-encoded between two zero bytes. So a reader finds the next frame wherever it starts
//! to read, and after a writer that stopped halfway.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

/// Bytes without a delimiter are dropped beyond this.
const MAX_FRAME_BYTES: usize = 128 << 20;
const READ_BYTES: usize = 64 << 10;
/// An outage of up to this long is survived, if the timeout allows.
const LONGEST_OUTAGE: Duration = Duration::from_secs(20);

pub(super) struct Connection<'a> {
    socket: BorrowedFd<'a>,
    inbox: Vec<u8>,
    /// At most one frame, and how much of it has been written.
    outbox: Vec<u8>,
    written: usize,
    /// TCP's unanswered attempts when the silence passed [`LONGEST_OUTAGE`], and at the last check.
    attempts: Option<[u32; 2]>,
}

impl<'a> Connection<'a> {
    pub(super) fn new(socket: BorrowedFd<'a>) -> Self {
        Self { socket, inbox: Vec::new(), outbox: Vec::new(), written: 0, attempts: None }
    }

    pub(super) fn interest(&self) -> PollFd<'a> {
        let events = if self.can_send() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        PollFd::from_borrowed_fd(self.socket, events)
    }

    /// Whether the last frame has all been written.
    pub(super) fn can_send(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Starts to write a frame, once [`Self::can_send`].
    pub(super) fn send(&mut self, mut frame: Vec<u8>) {
        frame.extend(crc32fast::hash(&frame).to_le_bytes());
        self.outbox = vec![0; cobs::max_encoding_length(frame.len()) + 2];
        let length = cobs::encode(&frame, &mut self.outbox[1..]);
        self.outbox[1 + length] = 0;
        self.outbox.truncate(length + 2);
        self.flush();
    }

    /// Writes what the socket takes. A failure shows at the next read, after what the peer has sent.
    pub(super) fn flush(&mut self) {
        if self.can_send() {
            return;
        }
        match send(self.socket, &self.outbox[self.written..], SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(bytes) if self.written + bytes < self.outbox.len() => self.written += bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => (self.outbox, self.written) = (Vec::new(), 0),
        }
    }

    /// The intact frames that have arrived, or `None` once the connection has closed.
    pub(super) fn receive(&mut self) -> Option<Vec<Vec<u8>>> {
        let before = self.inbox.len();
        self.inbox.reserve(READ_BYTES);
        match recv(self.socket, spare_capacity(&mut self.inbox), RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => return None,
        }
        let complete = match self.inbox[before..].iter().rposition(|&byte| byte == 0) {
            Some(last) => before + last + 1,
            None if self.inbox.len() > MAX_FRAME_BYTES => self.inbox.len(),
            None => 0,
        };
        let frames = self.inbox[..complete].split_mut(|&byte| byte == 0).filter_map(decode).collect();
        self.inbox.drain(..complete);
        Some(frames)
    }

    /// Ends the connection for both hosts.
    pub(super) fn close(&self) {
        let _ = shutdown(self.socket, Shutdown::Both);
    }

    /// Whether the other host's kernel has stopped answering. Call it at each heartbeat.
    ///
    /// TCP doubles its pauses, so a silence does not show that the outage still lasts. That takes an
    /// attempt that is made after [`LONGEST_OUTAGE`], and is unanswered a heartbeat later. A silence of
    /// `limit` is enough by itself.
    pub(super) fn is_cut(&mut self, limit: Duration) -> bool {
        let (attempts, silence) = self.unanswered();
        if attempts == 0 || silence < LONGEST_OUTAGE.min(limit) {
            self.attempts = None;
            return false;
        }
        let [first, last] = self.attempts.unwrap_or([attempts; 2]);
        self.attempts = Some([first, attempts]);
        last > first || (attempts > 1 && silence >= limit)
    }

    /// TCP's retransmissions and probes since the last acknowledgement, and that one's age.
    fn unanswered(&self) -> (u32, Duration) {
        // SAFETY: the struct holds only integers, and the kernel writes at most `length` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, mut length) = (self.socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
            info
        };
        let attempts = u32::from(info.tcpi_retransmits) + u32::from(info.tcpi_probes);
        (attempts, Duration::from_millis(info.tcpi_last_ack_recv.into()))
    }
}

fn decode(encoded: &mut [u8]) -> Option<Vec<u8>> {
    let length = cobs::decode_in_place(encoded).ok()?;
    let (frame, checksum) = encoded[..length].split_last_chunk()?;
    (crc32fast::hash(frame) == u32::from_le_bytes(*checksum)).then(|| frame.to_vec())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_frame_is_found_after_any_part_of_another_and_no_part_passes_for_a_frame() {
        let frames = [Vec::from_iter((0..600).map(|index| (index % 290) as u8)), vec![0, 7, 0]];
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let encoded = frames.clone().map(|frame| {
            Connection::new(near.as_fd()).send(frame);
            let mut bytes = [0; 1024];
            let length = far.read(&mut bytes).unwrap();
            bytes[..length].to_vec()
        });
        for cut in 2..encoded[0].len() - 1 {
            for part in [&encoded[0][..cut], &encoded[0][cut..]] {
                near.write_all(&[part, &encoded[1], &encoded[0]].concat()).unwrap();
                let received = Connection::new(far.as_fd()).receive().unwrap();
                assert_eq!(received, [frames[1].clone(), frames[0].clone()], "cut at {cut}");
            }
        }
    }
}
