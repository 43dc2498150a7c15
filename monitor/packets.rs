//! Reading a Unix `SEQPACKET` socket without losing its last message.

use rustix::io::Result;

/// Makes a non-blocking read, which gives a packet's length, or 0 at the end.
///
/// Linux looks at the queue before it looks whether the peer has closed. If the peer sends and closes
/// in between, the read reports the end while the packet is queued. So only a second end is believed.
pub(crate) fn read_packet(mut read: impl FnMut() -> Result<usize>) -> Result<usize> {
    match read()? {
        0 => read(),
        length => Ok(length),
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_packet_behind_an_early_end_is_read() {
        let mut answers = [Ok(3), Err(Errno::AGAIN), Ok(0), Ok(5), Ok(0), Ok(0)].into_iter();
        let reads = [(); 4].map(|()| read_packet(|| answers.next().unwrap()));
        assert_eq!(reads, [Ok(3), Err(Errno::AGAIN), Ok(5), Ok(0)]);
    }
}
