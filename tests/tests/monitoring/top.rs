//! `top` on a real pseudo-terminal. What it draws is tested beside its code.

use super::*;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

const LEAVE_SCREEN: &str = "\x1b[?1049l";
const SHOW_CURSOR: &str = "\x1b[?25h";

struct Top {
    child: Child,
    keyboard: File,
    /// Held open, so that its settings outlast `top`.
    terminal: File,
    written: Arc<Mutex<Vec<u8>>>,
}

impl Top {
    fn start(rig: &Rig) -> Self {
        let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let (mut outer, mut inner) = (0, 0);
        // SAFETY: it writes two new descriptors, which nothing else owns.
        let (keyboard, terminal) = unsafe {
            assert_eq!(libc::openpty(&mut outer, &mut inner, null_mut(), null(), &size), 0);
            (File::from_raw_fd(outer), File::from_raw_fd(inner))
        };
        let mut command = cli(rig, "top --interval-ms 100");
        command.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
        // SAFETY: `setsid` is safe after a fork. It keeps `top` off the test's own terminal.
        unsafe { command.pre_exec(|| Ok(_ = libc::setsid())) };
        let written = Arc::<Mutex<Vec<u8>>>::default();
        let (mut screen, sink) = (keyboard.try_clone().unwrap(), Arc::clone(&written));
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut chunk) {
                sink.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Self { child: command.spawn().unwrap(), keyboard, terminal, written }
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        let has = || String::from_utf8_lossy(&self.written.lock().unwrap()).contains(text);
        eventually(text, || has().then_some(()));
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn echoes(&self) -> bool {
        // SAFETY: zeroes are a valid `termios`, which the call fills in.
        unsafe {
            let mut settings = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.terminal.as_raw_fd(), &mut settings), 0);
            settings.c_lflag & libc::ECHO != 0
        }
    }

    #[track_caller]
    fn ends_tidily(mut self, code: i32) {
        assert_eq!(eventually("top to end", || self.child.try_wait().unwrap()).code(), Some(code));
        assert!(self.echoes());
        self.shows(LEAVE_SCREEN);
        self.shows(SHOW_CURSOR);
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[test]
fn it_gives_the_terminal_back_on_a_key_or_a_signal() {
    let rig = Rig::default();
    let _chat = load(&rig, "TENANT=chat FRACTION=0.2");
    let start = || {
        let top = Top::start(&rig);
        top.shows("chat");
        assert!(!top.echoes());
        top
    };
    for key in ["q", "\x03"] {
        let mut top = start();
        top.press(key);
        top.ends_tidily(0);
    }
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT] {
        let top = start();
        // SAFETY: it takes integers, and the child is not reaped, so the PID is still its own.
        unsafe { libc::kill(top.child.id().cast_signed(), signal) };
        top.ends_tidily(128 + signal);
    }
}

#[test]
fn it_sees_newcomers_and_answers_keys_while_the_driver_hangs() {
    let rig = Rig::default();
    let mut top = Top::start(&rig);
    top.shows("H100");
    let _late = load(&rig, "TENANT=ZZZZZZZZ FRACTION=0.2");
    top.shows("ZZZZZZZZ");
    rig.machine.frozen(|| {
        std::thread::sleep(std::time::Duration::from_millis(500));
        top.press("?");
        top.shows("THROTTLED");
        top.press("q");
        top.ends_tidily(0);
    });
}

#[test]
fn in_a_pipe_it_points_to_status() {
    let finished = Process::run(&mut cli(&Rig::default(), "top"));
    assert!(!finished.status.success() && finished.stderr.contains("gpufrac status"));
    assert_eq!(finished.stdout, "");
}
