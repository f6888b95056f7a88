//! More silent connections than the daemon keeps open.

use super::*;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

/// The newest is still open, so none was closed for its age.
#[track_caller]
fn assert_is_open(mut newest: impl Read) {
    assert_eq!(newest.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn silent_connections_do_not_starve_a_scrape() {
    let rig = Rig::default();
    let daemon = Daemon::start(&rig, "");
    for start in ["", "GET /metrics HTTP/1.1\r\n"] {
        let mut crowd =
            Vec::from_iter((0..300).map(|_| TcpStream::connect(&daemon.address).unwrap()));
        crowd.iter_mut().for_each(|stream| drop(stream.write_all(start.as_bytes())));
        let url = format!("http://{}/metrics", daemon.address);
        // Prometheus's own time-out.
        assert_eq!(minreq::get(url).with_timeout(10).send().unwrap().status_code, 200);
        crowd[299].set_nonblocking(true).unwrap();
        assert_is_open(&crowd[299]);
    }
}

#[test]
fn a_users_silent_connections_do_not_keep_them_from_the_control_socket() {
    let rig = Rig::default();
    let _daemon = Daemon::start(&rig, "");
    let opened = Command::new("chmod").arg("a+rx").args([rig.dir(), &rig.table_dir()]).status();
    assert!(opened.unwrap().success());
    let connect = || UnixStream::connect(rig.table_dir().join("control.sock")).unwrap();
    let as_user = || {
        // Root has no limit. Unlike the C library's function, this changes one thread alone.
        // SAFETY: the call takes integers.
        unsafe { libc::syscall(libc::SYS_setresuid, -1, 54_321, -1) };
        for start in ["", "PUT /v1/grants/a HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"] {
            let mut crowd = Vec::from_iter((0..400).map(|_| connect()));
            crowd.iter_mut().for_each(|stream| drop(stream.write_all(start.as_bytes())));
            let (mut asking, mut answer) = (connect(), String::new());
            asking.write_all(b"GET /v1/grants HTTP/1.1\r\n\r\n").unwrap();
            asking.read_to_string(&mut answer).unwrap();
            assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
            crowd[399].set_nonblocking(true).unwrap();
            assert_is_open(&crowd[399]);
        }
    };
    std::thread::scope(|scope| scope.spawn(as_user).join().unwrap());
}
