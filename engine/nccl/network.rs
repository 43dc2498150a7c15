//! Keeps NCCL's sockets on the job's network.
//!
//! Left to itself, NCCL takes the first interface that is not loopback, whether or not the other
//! hosts can reach it. Only its environment can name another, and it reads that once in a process.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Once;
use std::{env, fs};

/// With either of these, the user has chosen NCCL's network.
const CHOICES: [&str; 2] = ["NCCL_SOCKET_IFNAME", "NCCL_COMM_ID"];

/// Points NCCL at the interface that has `address`, unless the user has chosen.
pub(super) fn prefer(address: IpAddr) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let files = configuration_files();
        let is_set = |name: &str| env::var_os(name).is_some_and(|it| !it.is_empty()) || sets(&files, name);
        for (name, value) in settings(address, is_set) {
            // SAFETY: it races only with C code that reads the environment on another thread. That
            // cannot be ruled out, but NCCL is about to do the same for its configuration files.
            unsafe { env::set_var(name, value) };
        }
    });
}

fn settings(address: IpAddr, is_set: impl Fn(&str) -> bool) -> Vec<(&'static str, String)> {
    let address = address.to_canonical();
    let interface = if_addrs::get_if_addrs()
        .unwrap_or_default()
        .into_iter()
        .find(|interface| interface.ip() == address || (address.is_loopback() && interface.is_loopback()));
    let Some(interface) = interface.filter(|_| !CHOICES.into_iter().any(&is_set)) else { return Vec::new() };
    let family = if address.is_ipv4() { "AF_INET" } else { "AF_INET6" };
    // Without the `=`, NCCL takes the name for a prefix.
    let all = [("NCCL_SOCKET_IFNAME", format!("={}", interface.name)), ("NCCL_SOCKET_FAMILY", family.into())];
    all.into_iter().filter(|(name, _)| !is_set(name)).collect()
}

/// The text of the files in which NCCL looks for variables that the environment lacks.
fn configuration_files() -> String {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let own = named.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let files = own.into_iter().chain(["/etc/nccl.conf".into()]).filter_map(|path| fs::read(path).ok());
    files.map(|bytes| format!("{}\n", String::from_utf8_lossy(&bytes))).collect()
}

fn sets(configuration: &str, name: &str) -> bool {
    configuration.lines().any(|line| line.split_once('=').is_some_and(|(key, _)| key == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(address: &str, configuration: &str) -> String {
        let settings = settings(address.parse().unwrap(), |name| sets(configuration, name));
        settings.iter().map(|(name, value)| format!("{name}={value};")).collect()
    }

    #[test]
    fn nccl_gets_the_interface_of_the_jobs_address() {
        for address in ["127.0.0.1", "127.0.1.1", "::ffff:127.0.0.1"] {
            let comment = "#NCCL_SOCKET_IFNAME=ib0\nNCCL_DEBUG=WARN";
            assert_eq!(chosen(address, comment), "NCCL_SOCKET_IFNAME==lo;NCCL_SOCKET_FAMILY=AF_INET;");
        }
        for interface in if_addrs::get_if_addrs().unwrap() {
            let expected = format!("NCCL_SOCKET_IFNAME=={};", interface.name);
            assert!(chosen(&interface.ip().to_string(), "").starts_with(&expected));
        }
        assert_eq!(chosen("2001:db8::7", ""), "");
    }

    #[test]
    fn the_users_choice_of_network_stands() {
        assert_eq!(chosen("127.0.0.1", "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=^docker"), "");
        assert_eq!(chosen("127.0.0.1", "NCCL_COMM_ID=localhost:1"), "");
        assert_eq!(chosen("127.0.0.1", "NCCL_SOCKET_FAMILY=AF_INET6"), "NCCL_SOCKET_IFNAME==lo;");
    }
}
