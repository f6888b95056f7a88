//! The gRPC services that the kubelet calls: registration, and the preparing of claims.

mod authority;

use crate::args::Args;
use crate::claims::Claims;
use crate::log::say;
use crate::messages::*;
use crate::names::DRIVER;
use anyhow::{Context, Result};
use axum::extract::Request;
use axum::routing::{MethodRouter, post};
use prost::Message;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use tokio::net::UnixListener;
use tokio::sync::watch::Sender;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_prost::ProstCodec;

const REGISTRATION: &str = "pluginregistration.Registration";
const PLUGIN: &str = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";

/// The kubelet finds the socket in its registry, when it appears and whenever the kubelet starts.
pub async fn serve(args: &Args, claims: Arc<Claims>, is_registered: Sender<bool>) -> Result<()> {
    let endpoint = args.plugin_dir().join("dra.sock");
    let registry = args.kubelet_dir.join(format!("plugins_registry/{DRIVER}-reg.sock"));
    let info = PluginInfo {
        kind: "DRAPlugin".into(),
        name: DRIVER.into(),
        endpoint: endpoint.display().to_string(),
        supported_versions: vec!["v1.DRAPlugin".into()],
    };
    let plugin = [
        ("NodePrepareResources", unary(Arc::clone(&claims), prepare)),
        ("NodeUnprepareResources", unary(claims, unprepare)),
    ];
    let registration = [
        ("GetInfo", unary(info, |info, ()| std::future::ready(info))),
        ("NotifyRegistrationStatus", unary(is_registered, note_registration)),
    ];
    // In this order, so that the endpoint answers by the time that the kubelet hears of it.
    let plugin = listen(&endpoint, PLUGIN, plugin)?;
    tokio::try_join!(plugin, listen(&registry, REGISTRATION, registration)?)?;
    Ok(())
}

async fn note_registration(is_registered: Sender<bool>, status: RegistrationStatus) {
    is_registered.send_replace(status.is_registered);
    match status.is_registered {
        true => say("registered with the kubelet"),
        false => say(format_args!("the kubelet refuses this driver: {}", status.error)),
    }
}

async fn prepare(claims: Arc<Claims>, batch: Batch) -> PreparedBatch {
    let mut answer = PreparedBatch::default();
    for claim in batch.claims {
        let prepared = match claims.prepare(&claim).await {
            Ok(devices) => Prepared { devices, ..Prepared::default() },
            Err(error) => Prepared { error: report(&claim, &error), ..Prepared::default() },
        };
        answer.by_uid.insert(claim.uid, prepared);
    }
    answer
}

async fn unprepare(claims: Arc<Claims>, batch: Batch) -> UnpreparedBatch {
    let mut answer = UnpreparedBatch::default();
    for claim in batch.claims {
        let error = claims.unprepare(&claim).await.err().map(|error| report(&claim, &error));
        answer.by_uid.insert(claim.uid, Unprepared { error: error.unwrap_or_default() });
    }
    answer
}

/// Logs the error, and returns it for the pod's events.
fn report(claim: &Claim, error: &anyhow::Error) -> String {
    say(format_args!("claim {}/{}: {error:#}", claim.namespace, claim.name));
    format!("{error:#}")
}

fn unary<State, Input, Output, Work>(state: State, method: fn(State, Input) -> Work) -> MethodRouter
where
    State: Clone + Send + Sync + 'static,
    Input: Message + Default + 'static,
    Output: Message + 'static,
    Work: Future<Output = Output> + Send + 'static,
{
    post(move |request: Request| async move {
        let service = tower::service_fn(|request: tonic::Request<Input>| {
            // A task of its own, so that a caller who hangs up leaves nothing half done.
            let work = tokio::spawn(method(state.clone(), request.into_inner()));
            async {
                work.await
                    .map(tonic::Response::new)
                    .map_err(|it| tonic::Status::from_error(it.into()))
            }
        });
        Grpc::new(ProstCodec::default()).unary(service, request).await
    })
}

fn listen(
    path: &Path,
    service: &str,
    methods: [(&str, MethodRouter); 2],
) -> Result<impl Future<Output = Result<(), tonic::transport::Error>>> {
    let listener = match std::fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => UnixListener::bind(path),
    };
    let incoming =
        UnixListenerStream::new(listener.with_context(|| format!("cannot open {path:?}"))?);
    let incoming = incoming.map(|socket| socket.map(authority::rewritten));
    let mut router = Routes::default().into_axum_router();
    for (name, method) in methods {
        router = router.route(&format!("/{service}/{name}"), method);
    }
    Ok(Server::builder().serve_with_incoming(Routes::from(router), incoming))
}
