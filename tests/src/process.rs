//! Child processes that can't hang a test or outlive it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

/// Far beyond what any step needs on a busy machine: reaching it means a hang.
const TIMEOUT: Duration = Duration::from_secs(180);

/// Polls until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let since = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(since.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `&` and `nohup` start the tests with signals ignored, and children would inherit that. A signal
/// that is caught has its default action again after `exec`.
fn let_children_hear_signals() {
    extern "C" fn nothing(_: libc::c_int) {}
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
        // SAFETY: all zeroes is a valid `sigaction`, and the handler does nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_IGN {
                libc::signal(signal, nothing as *const () as libc::sighandler_t);
            }
        }
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
    /// Read by its path, since a copy of the descriptor would move the offset that the child writes at.
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    /// What [`Process::line`] had not read.
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let_children_hear_signals();
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (sender, lines) = channel();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, stderr }
    }

    #[track_caller]
    pub fn run(command: &mut Command) -> Finished {
        Self::start(command).finish()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// The next line of its output.
    #[track_caller]
    pub fn line(&mut self) -> String {
        match self.lines.recv_timeout(TIMEOUT) {
            Ok(line) => line,
            Err(error) => {
                panic!("no line ({error}): {:?}\n{}", self.child.try_wait(), self.stderr())
            }
        }
    }

    /// `None` if it ends without an answer.
    pub fn try_ask(&mut self, line: &str) -> Option<String> {
        self.send(line);
        self.lines.recv_timeout(TIMEOUT).ok()
    }

    /// The next line of its output, if that has come.
    pub fn try_line(&mut self) -> Option<String> {
        self.lines.try_recv().ok()
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.send(line);
        self.line()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` takes integers, and the child is not reaped yet, so the PID is still its.
        assert_eq!(unsafe { libc::kill(self.pid().try_into().unwrap(), signal) }, 0);
    }

    /// Sends `SIGSTOP`, and waits until it has stopped or ended.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        let states = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
        // SAFETY: zeroes are a valid `siginfo_t`. With WNOWAIT the child is left for `Child`.
        unsafe { libc::waitid(libc::P_PID, self.pid(), &mut std::mem::zeroed(), states) };
    }

    /// How it ended, if it has. It can't be signalled after that.
    pub fn ending(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// All that it has written to stderr so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    /// Closes its input and waits for it to exit.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let status = eventually("a process to exit", || self.child.try_wait().unwrap());
        let lines = std::iter::from_fn(|| self.lines.recv_timeout(TIMEOUT).ok());
        let stdout = lines.map(|line| line + "\n").collect();
        Finished { status, stdout, stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn reading_stderr_while_the_child_writes_loses_nothing() {
    let script = "i=0; while [ $i -lt 20000 ]; do echo $i >&2; i=$((i + 1)); done; echo done";
    let process = Process::start(Command::new("sh").args(["-c", script]));
    while process.lines.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
        process.stderr();
    }
    let expected: String = (0..20_000).map(|number| format!("{number}\n")).collect();
    assert!(process.finish().stderr == expected, "lines were overwritten");
}
