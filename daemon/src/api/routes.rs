//! Paths and methods, and the ledger's answers as HTTP.

use super::MAX_BODY_BYTES;
use crate::ledger::{Caller, Change, Shared};
use axum::extract::{FromRequest, FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::routing::{get, post, put};
use axum::{Extension, Json, Router};
use gpufrac_api::{Code, GpuView, GrantView, LONG_POLL_TIMEOUT, Pick, Refusal, Request, quoting};
use gpufrac_policy::TenantName;
use gpufrac_settings::TenantSetting;
use serde::de::DeserializeOwned;

type Answer<T> = Result<Json<T>, Refusal>;

pub fn router(ledger: Shared) -> Router {
    let unknown = async || Code::NotFound.because("no such path; try GET /v1/grants or /v1/gpus");
    Router::new()
        .route("/v1/gpus", get(gpus))
        .route("/v1/grants", get(grants))
        .route("/v1/grants/{name}", get(grant).put(replace).patch(amend).delete(remove))
        .route("/v1/jobs/{name}", put(start_job))
        .route("/v1/pick", post(pick))
        .fallback(unknown)
        .layer(axum::middleware::from_fn(super::peer::unless_abandoned))
        .with_state(ledger)
}

async fn gpus(State(ledger): State<Shared>) -> Json<Vec<GpuView>> {
    Json(ledger.settled().gpus())
}

async fn grants(State(ledger): State<Shared>) -> Json<Vec<GrantView>> {
    Json(ledger.settled().views())
}

async fn grant(State(ledger): State<Shared>, Name(name): Name, uri: Uri) -> Answer<GrantView> {
    if uri.query() == Some("wait=true") {
        let mut changes = ledger.lock().changes();
        let is_waiting = || ledger.lock().is_waiting(&name);
        let turn = async { while is_waiting() && changes.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(LONG_POLL_TIMEOUT, turn).await;
        // Upkeep serves the queue. Doing so for each who waits would take quadratic time.
        return ledger.lock().view(&name).map(Json);
    }
    ledger.settled().view(&name).map(Json)
}

async fn replace(
    State(ledger): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Body(request): Body<Request>,
) -> Answer<GrantView> {
    ledger.settled().set(caller, &name, &request, Change::Replace).map(Json)
}

async fn amend(
    State(ledger): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Body(request): Body<Request>,
) -> Answer<GrantView> {
    ledger.settled().set(caller, &name, &request, Change::Amend).map(Json)
}

async fn remove(
    State(ledger): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
) -> Answer<Option<GrantView>> {
    ledger.settled().remove(caller, &name).map(Json)
}

async fn start_job(
    State(ledger): State<Shared>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Body(request): Body<Request>,
) -> Result<(StatusCode, Json<GrantView>), Refusal> {
    let job = ledger.lock().start_job(caller, &name, &request)?;
    let status = if job.queue_position.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK };
    Ok((status, Json(job)))
}

async fn pick(
    State(ledger): State<Shared>,
    Extension(caller): Extension<Caller>,
    Body(pick): Body<Pick>,
) -> Answer<GpuView> {
    ledger.settled().pick(caller.uid, &pick).map(Json)
}

struct Name(TenantName);

impl FromRequestParts<Shared> for Name {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &Shared) -> Result<Self, Refusal> {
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
    type Rejection = Refusal;

    async fn from_request(request: axum::extract::Request, _: &Shared) -> Result<Self, Refusal> {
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
pub fn read_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match Json::from_bytes(if json.is_empty() { b"{}" } else { json }) {
        Ok(Json(value)) => Ok(value),
        Err(rejection) => Err(Code::Invalid.because(quoting(rejection.body_text()))),
    }
}
