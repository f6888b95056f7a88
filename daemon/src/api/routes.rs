//! Paths and methods, and the registry's answers as HTTP.

use super::MAX_BODY_BYTES;
use crate::registry::{Caller, Shared};
use axum::extract::{FromRequest, FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use gpufrac_api::{
    ApiError, Code, Evict, EvictionView, GpuView, GrantView, LONG_POLL_TIMEOUT, Pick, Request,
    abbreviate,
};
use gpufrac_policy::TenantName;
use gpufrac_settings::TenantSetting;
use serde::de::DeserializeOwned;

type Answer<T> = Result<Json<T>, ApiError>;

pub fn router(registry: Shared) -> Router {
    let unknown = async || Code::NotFound.because("no such path; try GET /v1/grants or /v1/gpus");
    Router::new()
        .route("/v1/gpus", get(gpus))
        .route("/v1/grants", get(grants))
        .route("/v1/grants/{name}", get(grant).put(set).patch(set).delete(remove))
        .route("/v1/jobs/{name}", put(start_job).delete(cancel))
        .route("/v1/evictions/{name}", get(eviction).put(evict))
        .route("/v1/pick", post(pick))
        .fallback(unknown)
        .with_state(registry)
}

async fn gpus(State(registry): State<Shared>) -> Json<Vec<GpuView>> {
    Json(registry.reconciled().gpus())
}

async fn grants(State(registry): State<Shared>) -> Json<Vec<GrantView>> {
    Json(registry.reconciled().views())
}

async fn grant(State(registry): State<Shared>, Name(name): Name, uri: Uri) -> Answer<GrantView> {
    if uri.query() == Some("wait=true") {
        let mut changes = registry.lock().changes.subscribe();
        let is_waiting = || registry.lock().is_waiting(&name);
        let granted = async { while is_waiting() && changes.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(LONG_POLL_TIMEOUT, granted).await;
        // The daemon's tick serves the queue. Doing so for each who waits would take quadratic time.
        return registry.lock().view(&name).map(Json);
    }
    registry.reconciled().view(&name).map(Json)
}

async fn set(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    method: Method,
    Name(name): Name,
    Body(request): Body<Request>,
) -> Answer<GrantView> {
    let amends = method == Method::PATCH;
    registry.reconciled().set(caller, &name, &request, amends).map(Json)
}

async fn remove(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
) -> Answer<Option<GrantView>> {
    registry.reconciled().remove(caller, &name).map(Json)
}

async fn start_job(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Body(request): Body<Request>,
) -> Result<(StatusCode, Json<GrantView>), ApiError> {
    let job = registry.lock().start_job(caller, &name, &request)?;
    let status = if job.queue_position.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK };
    Ok((status, Json(job)))
}

async fn cancel(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
) -> Answer<GrantView> {
    registry.reconciled().cancel(caller, &name).map(Json)
}

async fn evict(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Body(asked): Body<Evict>,
) -> Answer<EvictionView> {
    registry.reconciled().evict(caller, &name, &asked).map(Json)
}

async fn eviction(State(registry): State<Shared>, Name(name): Name) -> Json<EvictionView> {
    Json(registry.lock().eviction(&name))
}

async fn pick(
    State(registry): State<Shared>,
    Extension(caller): Extension<Caller>,
    Body(pick): Body<Pick>,
) -> Answer<GpuView> {
    registry.reconciled().pick(caller.uid, &pick).map(Json)
}

struct Name(TenantName);

impl FromRequestParts<Shared> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &Shared) -> Result<Self, ApiError> {
        let text = Path::<String>::from_request_parts(parts, state).await;
        match text.map(|Path(text)| text).unwrap_or_default().parse() {
            Ok(TenantSetting::Named(name)) => Ok(Self(name)),
            Ok(TenantSetting::Auto) => {
                Err(Code::Invalid.because("auto stands for the host name, so give that instead"))
            }
            Err(expected) => Err(Code::Invalid.because(expected)),
        }
    }
}

/// JSON, whatever the content type says, so that `curl -d` is enough.
struct Body<T>(T);

impl<T: DeserializeOwned> FromRequest<Shared> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: axum::extract::Request, _: &Shared) -> Result<Self, ApiError> {
        let too_large = || Code::TooLarge.because("a request may be 64 KiB at most");
        let body = request.into_body();
        if hyper::body::Body::size_hint(&body).lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let bytes = axum::body::to_bytes(body, MAX_BODY_BYTES).await.map_err(|_| too_large())?;
        read_body(&bytes).map(Self)
    }
}

/// An empty body asks for nothing.
pub fn read_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ApiError> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match Json::from_bytes(if json.is_empty() { b"{}" } else { json }) {
        Ok(Json(value)) => Ok(value),
        Err(rejection) => Err(Code::Invalid.because(abbreviate(rejection.body_text()))),
    }
}
