//! Asking the daemon. Every call blocks, and makes a connection of its own.

use crate::{
    ApiError, CONNECTION_TIMEOUT, Evict, EvictionView, GpuView, GrantView, LONG_POLL_TIMEOUT, Pick,
    Request, SOCKET, daemon_pid, socket_in,
};
use anyhow::{Context, Result, ensure};
use gpufrac_policy::TenantName;
use gpufrac_table::Folder;
use http_body_util::{BodyExt, Full};
use hyper::Method;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use procfs::process::Process;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};
use tokio::net::UnixStream;

/// How long a daemon may be silent, unless it can be seen to be at work.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// A busy daemon may still be asleep when it is polled, but not this many times in a row.
const MAX_IDLE_POLLS: u32 = 5;
const RETRY_PERIOD: Duration = Duration::from_millis(50);

/// Errors are an [`ApiError`] if the daemon said no, and [`Unreachable`] if it said nothing.
pub struct Client {
    folder: Folder,
    silence_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("no daemon answers in {:?}{advice}", .folder.path())]
pub struct Unreachable {
    folder: Folder,
    advice: &'static str,
}

/// The cause of an [`Unreachable`] whose daemon is there, but silent.
///
/// The client has hung up by then, and the server drops a request whose client has. So a daemon that
/// is continued later doesn't carry it out.
#[derive(Debug, thiserror::Error)]
pub enum Unresponsive {
    #[error("the daemon is suspended (`kill -CONT {pid}` continues it)")]
    Suspended { pid: u32 },
    #[error("the daemon does not answer; it may be suspended or stuck")]
    Silent,
}

fn path(collection: &str, name: &TenantName) -> String {
    format!("/v1/{collection}/{}", utf8_percent_encode(name.as_str(), NON_ALPHANUMERIC))
}

impl Client {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), silence_timeout: SILENCE_TIMEOUT }
    }

    /// `None` if no daemon has served `folder`. One that has may be restarting, or gone.
    pub fn find(folder: &Folder) -> Option<Self> {
        let found = folder.path().join(SOCKET).symlink_metadata().ok()?;
        (found.file_type().is_socket() && folder.may_grant(found.uid())).then(|| Self::new(folder))
    }

    pub fn gpus(&self) -> Result<Vec<GpuView>> {
        self.call(Method::GET, "/v1/gpus", &())
    }

    pub fn grants(&self) -> Result<Vec<GrantView>> {
        self.call(Method::GET, "/v1/grants", &())
    }

    /// Returns when the job has left the queue, or after a while.
    pub fn await_grant(&self, name: &TenantName) -> Result<GrantView> {
        let silence_timeout = LONG_POLL_TIMEOUT + SILENCE_TIMEOUT;
        let client = Self { folder: self.folder.clone(), silence_timeout };
        client.call(Method::GET, &format!("{}?wait=true", path("grants", name)), &())
    }

    /// Makes the grant what `request` says.
    pub fn put(&self, name: &TenantName, request: &Request) -> Result<GrantView> {
        self.call(Method::PUT, &path("grants", name), request)
    }

    /// The same, except that what `request` leaves out stays as it is.
    pub fn patch(&self, name: &TenantName, request: &Request) -> Result<GrantView> {
        self.call(Method::PATCH, &path("grants", name), request)
    }

    /// Returns the grant that was dropped, if there was one.
    pub fn remove(&self, name: &TenantName) -> Result<Option<GrantView>> {
        self.call(Method::DELETE, &path("grants", name), &())
    }

    /// A grant that lasts as long as the calling process and its descendants.
    pub fn start_job(&self, name: &TenantName, request: &Request) -> Result<GrantView> {
        gpufrac_settings::tag_as_job();
        self.call(Method::PUT, &path("jobs", name), request)
    }

    /// Takes a waiting job out of the queue, and returns it.
    pub fn cancel(&self, name: &TenantName) -> Result<GrantView> {
        self.call(Method::DELETE, &path("jobs", name), &())
    }

    /// Starts to end the tenant's processes. The daemon finishes that by itself.
    pub fn evict(&self, name: &TenantName, terms: &Evict) -> Result<EvictionView> {
        self.call(Method::PUT, &path("evictions", name), terms)
    }

    pub fn eviction(&self, name: &TenantName) -> Result<EvictionView> {
        self.call(Method::GET, &path("evictions", name), &())
    }

    pub fn pick(&self, pick: &Pick) -> Result<GpuView> {
        self.call(Method::POST, "/v1/pick", pick)
    }

    fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let has_body = method != Method::GET && method != Method::DELETE;
        let body = if has_body { serde_json::to_vec(body)? } else { Vec::new() };
        let request = (hyper::Request::builder().method(method).uri(path))
            .header("host", "gpufrac")
            .body(Full::from(body))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            tokio::select! {
                biased;
                outcome = self.exchange(request) => outcome,
                silence = self.await_silence() => Err(silence.into()),
            }
        });
        let (is_success, answer) = outcome.map_err(|error| {
            let is_running = error.is::<Unresponsive>();
            let advice = if is_running { "" } else { " (`gpufrac daemon` starts one)" };
            error.context(Unreachable { folder: self.folder.clone(), advice })
        })?;
        const UNREADABLE: &str = "the daemon's answer makes no sense; is it of another version?";
        if !is_success {
            return Err(serde_json::from_slice::<ApiError>(&answer).context(UNREADABLE)?.into());
        }
        serde_json::from_slice(&answer).context(UNREADABLE)
    }

    /// A daemon that is running or waiting for its disk may have a long backlog of requests, so it
    /// gets as long as a connection may last.
    async fn await_silence(&self) -> Unresponsive {
        let since = Instant::now();
        tokio::time::sleep(self.silence_timeout).await;
        let mut idle_polls = 0;
        loop {
            let pid = daemon_pid(&self.folder);
            let state =
                pid.and_then(|pid| Some(Process::new(pid.cast_signed()).ok()?.stat().ok()?.state));
            idle_polls = if matches!(state, Some('R' | 'D')) { 0 } else { idle_polls + 1 };
            if idle_polls == MAX_IDLE_POLLS || since.elapsed() > CONNECTION_TIMEOUT {
                let suspended = pid.filter(|_| state == Some('T'));
                return suspended
                    .map_or(Unresponsive::Silent, |pid| Unresponsive::Suspended { pid });
            }
            tokio::time::sleep(RETRY_PERIOD).await;
        }
    }

    /// The backlog of connections that a daemon has yet to accept may be full.
    async fn connect(&self) -> io::Result<UnixStream> {
        let dir = File::open(self.folder.path())?;
        loop {
            match UnixStream::connect(socket_in(&dir)).await {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    tokio::time::sleep(RETRY_PERIOD).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn exchange(&self, request: hyper::Request<Full<Bytes>>) -> Result<(bool, Bytes)> {
        Self::find(&self.folder).context("it has no socket there")?;
        let stream = self.connect().await?;
        let uid = stream.peer_cred()?.uid();
        ensure!(self.folder.may_grant(uid), "user {uid} listens there, and may not grant");
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status.is_success(), body.collect().await?.to_bytes()))
    }
}
