//! Prometheus metrics over HTTP.

mod families;
mod labels;

use crate::log;
use crate::serve::connections::Connections;
use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use gpufrac_host::snapshot::Monitor;
use hyper::server::conn::http1;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::time::Duration;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9747);
/// Anyone may connect, so they get few of the daemon's descriptors, and not for long.
const MAX_CONNECTIONS: usize = 128;
/// Prometheus's own default time-out.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The config's `metrics.listen`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Listen {
    #[default]
    Default,
    Off,
    At(SocketAddr),
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::Off);
        }
        text.trim().parse().map(Self::At).map_err(|_| {
            let port = DEFAULT_ADDRESS.port();
            format!("expected an IP address and a port, such as \"{DEFAULT_ADDRESS}\" or \"0.0.0.0:{port}\", or \"off\"")
        })
    }
}

/// Serves `/metrics` on a thread of its own, for the life of the process, and logs where.
pub fn serve(listen: Listen, monitor: Monitor) -> Result<()> {
    let address = match listen {
        Listen::Off => return Ok(()),
        Listen::Default => DEFAULT_ADDRESS,
        Listen::At(address) => address,
    };
    let bound = TcpListener::bind(address).with_context(|| {
        format!("cannot serve metrics at {address} (set `listen` under [metrics] to another address, or to \"off\")")
    });
    let listener = match bound {
        // Nobody asked for this port, so it is no reason to leave the machine without a daemon.
        Err(error) if listen == Listen::Default => {
            log(format_args!("{error:#}"));
            return Ok(());
        }
        bound => bound?,
    };
    log(format_args!("metrics at http://{}/metrics", listener.local_addr()?));
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let router = Router::new()
        .route("/metrics", get(scrape))
        .fallback((StatusCode::NOT_FOUND, "gpufrac's metrics are at /metrics\n"))
        .with_state(monitor);
    let thread = std::thread::Builder::new().name("metrics".into());
    thread.spawn(move || runtime.block_on(accept(listener, router)))?;
    Ok(())
}

async fn accept(listener: tokio::net::TcpListener, router: Router) {
    let mut connections = Connections::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while !connections.evict_idle(MAX_CONNECTIONS) {
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
        connections.serve(stream, router.clone(), &http1::Builder::new(), CONNECTION_TIMEOUT).await;
    }
}

/// It blocks its thread, so scrapes come one at a time.
async fn scrape(State(monitor): State<Monitor>) -> Response {
    match monitor.readings().and_then(families::encode) {
        Ok(text) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")).into_response(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_explicit_address_leaves_loopback() {
        assert!(DEFAULT_ADDRESS.ip().is_loopback());
        assert_eq!(" OFF ".parse(), Ok(Listen::Off));
        assert_eq!("[::]:80".parse(), Ok(Listen::At("[::]:80".parse().unwrap())));
        for text in ["", ":9747", "9747", "127.0.0.1", "127.0.0.1:99999"] {
            assert!(text.parse::<Listen>().unwrap_err().contains("127.0.0.1:9747"), "{text:?}");
        }
    }
}
