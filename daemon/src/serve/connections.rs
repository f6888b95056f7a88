//! Serving HTTP on a bounded number of connections, so that silent clients keep nobody out.

use axum::Router;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

/// Oldest first.
#[derive(Default)]
pub struct Connections(Vec<Connection>);

struct Connection {
    task: JoinHandle<()>,
    /// Its client waits for us. A request with a body never does: it is answered as the body ends.
    is_waiting: Arc<AtomicBool>,
}

impl Connections {
    /// If `max` are open, closes the one that has been silent longest. False if none is silent.
    pub fn evict_idle(&mut self, max: usize) -> bool {
        self.0.retain(|connection| !connection.task.is_finished());
        if self.0.len() < max {
            return true;
        }
        let silent = self.0.iter().position(|connection| !connection.is_waiting.load(Relaxed));
        silent.map(|index| self.0.remove(index).task.abort()).is_some()
    }

    /// Starts to answer one request on `stream`, which is closed after `timeout` at the latest.
    pub async fn serve(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        router: Router,
        http: &http1::Builder,
        timeout: Duration,
    ) {
        let is_waiting = Arc::new(AtomicBool::new(false));
        let (flag, service) = (Arc::clone(&is_waiting), TowerToHyperService::new(router));
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            flag.store(request.body().is_end_stream(), Relaxed);
            service.call(request)
        });
        let served = http.clone().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(async move { drop(tokio::time::timeout(timeout, served).await) });
        self.0.push(Connection { task, is_waiting });
        // A request that has arrived is read before a crowd behind it can push it out.
        tokio::task::yield_now().await;
    }
}
