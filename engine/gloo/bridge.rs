//! Owning types for what `bridge.cc` offers. Errors are Gloo's own words.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr;
use std::sync::Arc;

/// -1 for a failure, 0 for "not yet" and 1 for "done".
type Status = c_int;
type Handle = *mut c_void;
pub(super) type Outcome<T> = Result<T, String>;

/// The most that an address takes.
pub(super) const ADDRESS_BYTES: usize = 192;

/// A send or a receive. It meets only the peer's opposite one with the same `slot`.
#[repr(C)]
pub(super) struct Request {
    pub(super) address: usize,
    pub(super) bytes: usize,
    pub(super) slot: u64,
    pub(super) peer: c_int,
    pub(super) sends: bool,
}

unsafe extern "C" {
    safe fn ringops_gloo_last_error() -> *const c_char;
    fn ringops_gloo_open_device(address: *const c_char, device: &mut Handle) -> Status;
    fn ringops_gloo_free_device(device: Handle);
    fn ringops_gloo_open_context(device: Handle, rank: c_int, size: c_int, context: &mut Handle) -> Status;
    fn ringops_gloo_free_context(context: Handle);
    fn ringops_gloo_listen(context: Handle, peer: c_int, address: *mut u8, length: &mut usize) -> Status;
    fn ringops_gloo_connect(context: Handle, peer: c_int, address: *const u8, length: usize) -> Status;
    fn ringops_gloo_start(context: Handle, requests: *const Request, count: usize) -> Status;
    fn ringops_gloo_wait(context: Handle, index: usize) -> Status;
    fn ringops_gloo_bytes_moved(context: Handle) -> u64;
    fn ringops_gloo_close(context: Handle);
}

fn is_done(status: Status) -> Outcome<bool> {
    if status >= 0 {
        return Ok(status > 0);
    }
    // SAFETY: the string lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr(ringops_gloo_last_error()) }.to_string_lossy();
    // Gloo starts with a place in its own source, in brackets.
    Err(message.split_once("] ").map_or(&*message, |(_, cause)| cause).to_owned())
}

/// A local address, and the thread that serves all contexts on it.
pub(super) struct Device(Handle);

// SAFETY: Gloo's device and the bridge's part of it lock what they share.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub(super) fn open(address: IpAddr) -> Outcome<Arc<Self>> {
        let address = CString::new(address.to_canonical().to_string()).unwrap_or_default();
        let mut device = ptr::null_mut();
        // SAFETY: the string outlives the call.
        is_done(unsafe { ringops_gloo_open_device(address.as_ptr(), &mut device) })?;
        Ok(Arc::new(Self(device)))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every context holds its device, so none is left.
        unsafe { ringops_gloo_free_device(self.0) }
    }
}

/// One rank's connections to some members of a ring, and the exchange that runs on them.
pub(super) struct Context {
    handle: Handle,
    _device: Arc<Device>,
}

// SAFETY: nothing in it belongs to a thread.
unsafe impl Send for Context {}
// SAFETY: `connect` and `close` lock what they use, and the other methods take `&mut self`.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn open(device: Arc<Device>, rank: usize, size: usize) -> Outcome<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the device lives as long as the context.
        is_done(unsafe { ringops_gloo_open_context(device.0, rank as c_int, size as c_int, &mut handle) })?;
        Ok(Self { handle, _device: device })
    }

    /// Opens a port for one peer, and returns the address that it connects to.
    ///
    /// # Safety
    /// `peer` is below the context's size.
    pub(super) unsafe fn listen(&mut self, peer: usize) -> Outcome<Vec<u8>> {
        let (mut address, mut length) = ([0; ADDRESS_BYTES], ADDRESS_BYTES);
        // SAFETY: it writes at most `length` bytes.
        is_done(unsafe {
            ringops_gloo_listen(self.handle, peer as c_int, address.as_mut_ptr(), &mut length)
        })?;
        Ok(address[..length].to_vec())
    }

    /// Blocks until the peer has done the same, or [`Self::close`] is called.
    ///
    /// # Safety
    /// [`Self::listen`] has succeeded for `peer`.
    pub(super) unsafe fn connect(&self, peer: usize, address: &[u8]) -> Outcome<()> {
        // SAFETY: Gloo copies the address and checks its length.
        is_done(unsafe { ringops_gloo_connect(self.handle, peer as c_int, address.as_ptr(), address.len()) })
            .map(drop)
    }

    /// Starts an exchange.
    ///
    /// # Safety
    /// The last one is done, and the peers are connected. The data stays valid until this one is
    /// done or the context is closed.
    pub(super) unsafe fn start(&mut self, requests: &[Request]) -> Outcome<()> {
        // SAFETY: the caller's; the requests are copied.
        is_done(unsafe { ringops_gloo_start(self.handle, requests.as_ptr(), requests.len()) }).map(drop)
    }

    /// Waits up to 10 ms for one request, and says whether it is done.
    pub(super) fn wait(&mut self, index: usize) -> Outcome<bool> {
        // SAFETY: the context lives, and the index is checked.
        is_done(unsafe { ringops_gloo_wait(self.handle, index) })
    }

    /// Grows with the bytes that cross the connections of the current exchange.
    pub(super) fn bytes_moved(&mut self) -> u64 {
        // SAFETY: the context lives.
        unsafe { ringops_gloo_bytes_moved(self.handle) }
    }

    /// Resets the connections. Once it returns, Gloo touches no request's data.
    pub(super) fn close(&self) {
        // SAFETY: the context lives.
        unsafe { ringops_gloo_close(self.handle) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: made in `open`, and not used again.
        unsafe { ringops_gloo_free_context(self.handle) }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpStream};
    use std::time::Duration;

    use super::*;

    /// Gloo's I/O thread throws if the reset comes before it has accepted the connection.
    #[test]
    fn a_connection_that_is_reset_while_it_is_accepted_is_an_error() {
        let device = Device::open(Ipv4Addr::LOCALHOST.into()).unwrap();
        let error = || {
            let mut context = Context::open(Arc::clone(&device), 0, 2).unwrap();
            // SAFETY: 1 is below the size.
            let address = unsafe { context.listen(1) }.unwrap();
            // It starts with a `sockaddr_in`.
            let port = u16::from_be_bytes([address[2], address[3]]);
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
            drop(stream);
            std::thread::sleep(Duration::from_millis(2));
            let receive = Request { address: 0, bytes: 0, slot: 0, peer: 1, sends: false };
            // SAFETY: there is no data, and the context has a pair for that peer.
            unsafe { context.start(&[receive]) }.unwrap();
            std::iter::repeat_with(|| context.wait(0)).take(3000).find_map(Result::err).unwrap()
        };
        assert!(std::iter::repeat_with(error).take(1000).any(|cause| cause.contains("getpeername")));
    }
}
