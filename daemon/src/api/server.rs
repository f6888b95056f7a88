//! The socket: who is calling, and how much of the daemon they may tie up.

use super::{SOCKET, at_socket, routes};
use crate::ledger::{Caller, Shared};
use anyhow::{Context, Result};
use gpufrac_table::Folder;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

pub const LONGEST_CONNECTION: Duration = Duration::from_secs(30);
/// Each of a user's waiting jobs holds one.
const MAX_CONNECTIONS_PER_USER: usize = crate::ledger::MAX_GRANTS_PER_USER + 32;
/// The least that hyper takes.
const MAX_HEAD_BYTES: usize = 8 << 10;

/// Stops listening when dropped. The file stays, so that `run` knows that a daemon belongs here.
pub struct Server {
    path: PathBuf,
    task: JoinHandle<()>,
}

impl Server {
    /// The caller is the folder's one daemon, and is inside the runtime.
    pub fn start(folder: &Folder, ledger: &Shared) -> Result<Self> {
        let path = folder.path().join(SOCKET);
        let listener = at_socket(folder, bind).with_context(|| format!("cannot open {path:?}"))?;
        raise_descriptor_limit();
        Ok(Self { path, task: tokio::spawn(accept(listener, ledger.clone())) })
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
fn bind(path: &std::path::Path) -> io::Result<UnixListener> {
    let bound = tempfile::Builder::new().prefix(crate::state::STAGED).make_in(
        path.with_file_name(""),
        |staged| {
            // A later `chmod` would follow a link put in the socket's place.
            // SAFETY: `umask` takes an integer and can't fail.
            let umask = |mask| unsafe { libc::umask(mask) };
            let usual = umask(0);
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
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take one `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

async fn accept(listener: UnixListener, ledger: Shared) {
    let service = TowerToHyperService::new(routes::router(ledger));
    let mut connections: HashMap<u32, Arc<()>> = HashMap::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, until a connection ends.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(peer) = stream.peer_cred() else { continue };
        let pid = peer.pid().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0);
        let caller = Caller { uid: peer.uid(), pid };
        let ticket = Arc::clone(connections.entry(caller.uid).or_default());
        if caller.uid != 0 && Arc::strong_count(&ticket) > MAX_CONNECTIONS_PER_USER + 1 {
            continue;
        }
        let (service, peer) = (service.clone(), super::peer::Peer::of(&stream));
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(caller);
            request.extensions_mut().insert(peer);
            service.call(request)
        });
        tokio::spawn(async move {
            let connection = hyper::server::conn::http1::Builder::new()
                .max_buf_size(MAX_HEAD_BYTES)
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(LONGEST_CONNECTION, connection).await;
            drop(ticket);
        });
    }
}
