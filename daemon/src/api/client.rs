//! Asking the daemon. Every call blocks, and makes a connection of its own.

use super::server::LONGEST_CONNECTION;
use super::{GpuView, GrantView, Pick, Refusal, Request, SOCKET, at_socket};
use crate::presence::may_grant;
use anyhow::{Context, Result, ensure};
use gpufrac_policy::TenantName;
use gpufrac_table::Folder;
use http_body_util::{BodyExt, Full};
use hyper::Method;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;

/// Errors are a [`Refusal`] if the daemon said no, and [`Unreachable`] if it said nothing.
pub struct Client {
    folder: Folder,
}

#[derive(Debug)]
pub struct Unreachable(Folder);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no daemon answers in {:?} (`gpufrac daemon` starts one)", self.0.path())
    }
}

fn path(collection: &str, name: &TenantName) -> String {
    format!("/v1/{collection}/{}", utf8_percent_encode(name.as_str(), NON_ALPHANUMERIC))
}

impl Client {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone() }
    }

    /// `None` if no daemon has served `folder`. One that has may be restarting, or gone.
    pub fn find(folder: &Folder) -> Option<Self> {
        let found = folder.path().join(SOCKET).symlink_metadata().ok()?;
        (found.file_type().is_socket() && may_grant(folder, found.uid())).then(|| Self::new(folder))
    }

    pub fn gpus(&self) -> Result<Vec<GpuView>> {
        self.call(Method::GET, "/v1/gpus", &())
    }

    pub fn grants(&self) -> Result<Vec<GrantView>> {
        self.call(Method::GET, "/v1/grants", &())
    }

    /// Returns when the job has left the queue, or after a while.
    pub fn await_grant(&self, name: &TenantName) -> Result<GrantView> {
        self.call(Method::GET, &format!("{}?wait=true", path("grants", name)), &())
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
        crate::tree::mark_this_process();
        self.call(Method::PUT, &path("jobs", name), request)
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
        let (is_success, answer) = runtime
            .block_on(async {
                tokio::time::timeout(LONGEST_CONNECTION, self.exchange(request)).await?
            })
            .context(Unreachable(self.folder.clone()))?;
        const STRANGE: &str = "the daemon's answer makes no sense; is it of another version?";
        if !is_success {
            return Err(serde_json::from_slice::<Refusal>(&answer).context(STRANGE)?.into());
        }
        serde_json::from_slice(&answer).context(STRANGE)
    }

    async fn exchange(&self, request: hyper::Request<Full<Bytes>>) -> Result<(bool, Bytes)> {
        Self::find(&self.folder).context("it has no socket there")?;
        let stream = at_socket(&self.folder, |path| UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(stream)?;
        let uid = stream.peer_cred()?.uid();
        ensure!(may_grant(&self.folder, uid), "user {uid} listens there, and may not grant");
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status.is_success(), body.collect().await?.to_bytes()))
    }
}
