//! The control API's socket: who is calling, and how much of the daemon they may tie up.
//! `gpufrac_api` has its types and its client.

mod access;
mod mounts;
mod peer;
mod routes;

pub use routes::read_body;

use crate::registry::{Caller, Shared};
use crate::serve::connections::Connections;
use anyhow::{Context, Result};
use axum::Extension;
use axum::middleware::from_fn_with_state;
use gpufrac_api::{CONNECTION_TIMEOUT, SOCKET, socket_in};
use gpufrac_table::Folder;
use hyper::server::conn::http1;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

/// Each of a user's waiting jobs holds one.
const MAX_CONNECTIONS_PER_USER: usize = crate::registry::MAX_GRANTS_PER_USER + 32;
/// Enough to name every GPU by UUID in every list of a request.
const MAX_BODY_BYTES: usize = 64 << 10;
/// The smallest buffer that hyper takes.
const MAX_HEAD_BYTES: usize = 8 << 10;

/// Stops listening when dropped. The file stays, so that `run` knows that a daemon belongs here.
pub struct Server {
    path: PathBuf,
    task: JoinHandle<()>,
}

impl Server {
    /// The caller is the folder's one daemon, and is inside the runtime.
    pub fn start(folder: &Folder, registry: &Shared) -> Result<Self> {
        let path = folder.path().join(SOCKET);
        let listener = bind(folder).with_context(|| format!("cannot open {path:?}"))?;
        raise_descriptor_limit();
        Ok(Self { path, task: tokio::spawn(accept(listener, folder.clone(), registry.clone())) })
    }

    pub fn is_current(&self) -> bool {
        self.path.exists()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Open to whoever can reach the folder. It is made under another name, so that a restart never
/// leaves the real one free for someone else to take.
fn bind(folder: &Folder) -> io::Result<UnixListener> {
    let dir = fs::File::open(folder.path())?;
    let path = socket_in(&dir);
    let bound = tempfile::Builder::new().prefix(gpufrac_host::files::STAGED).make_in(
        path.with_file_name(""),
        |staged| {
            // A later `chmod` would follow a link put in the socket's place.
            let usual = umask(rustix::fs::Mode::empty());
            let listener = UnixListener::bind(staged);
            umask(usual);
            listener
        },
    )?;
    let (listener, staged) = bound.into_parts();
    fs::rename(&staged, path)?;
    Ok(listener)
}

/// So that one user's connections can't use up the daemon's descriptors.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

async fn accept(listener: UnixListener, folder: Folder, registry: Shared) {
    let router = routes::router(registry);
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD_BYTES);
    // By user. Those who may only read count as one, since root in a container can be any user.
    let mut connections: HashMap<Option<u32>, Connections> = HashMap::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, until a connection ends.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(credentials) = stream.peer_cred() else { continue };
        let pid = credentials.pid().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0);
        let caller = Caller { uid: credentials.uid(), pid };
        let access = access::Access::of(caller, &folder);
        let user = (access == access::Access::Full).then_some(caller.uid);
        let theirs = connections.entry(user).or_default();
        let max = if user == Some(0) { usize::MAX } else { MAX_CONNECTIONS_PER_USER };
        if theirs.evict_idle(max) {
            let router = (router.clone())
                .layer(from_fn_with_state(stream.as_raw_fd(), peer::unless_abandoned))
                .layer(from_fn_with_state(access, access::check))
                .layer(Extension(caller));
            theirs.serve(stream, router, &http, CONNECTION_TIMEOUT).await;
        }
    }
}
