//! A container that has the table read-only gets the API read-only, whatever its user.
//!
//! A read-only mount doesn't stop `connect`, and root in a container is user 0 to the socket. So the
//! caller's mounts decide. One that can write the folder, as the cluster driver can, could replace
//! the grants anyway. One that has the host's root is no container, however its service is confined.

use super::mounts::Mounts;
use crate::api::{MAX_BODY_BYTES, read_body};
use crate::registry::Caller;
use axum::extract::State;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use gpufrac_api::{Code, Request};
use gpufrac_table::Folder;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Whatever its user may do.
    Full,
    Container,
    /// It may be in a container, for all that the daemon can tell.
    Unseen,
}

impl Access {
    pub fn of(caller: Caller, folder: &Folder) -> Self {
        let Some(theirs) = caller.pid.and_then(Mounts::of) else { return Self::Unseen };
        let Some(ours) = Mounts::of("self") else { return Self::Unseen };
        let can_write = || {
            let place = folder.path().canonicalize().ok().and_then(|path| ours.locate(&path));
            place.is_some_and(|place| theirs.can_write(&place))
        };
        // The daemon may be in a container itself, and then the host's root is that of process 1.
        let is_on_host = || Mounts::of(1).is_some_and(|host| theirs.has_root_of(&host));
        if theirs.has_root_of(&ours) || can_write() || is_on_host() {
            Self::Full
        } else {
            Self::Container
        }
    }
}

pub async fn check(
    State(access): State<Access>,
    request: axum::extract::Request,
    next: Next,
) -> Response {
    let why = match access {
        Access::Full => return next.run(request).await,
        Access::Container => {
            "a container that has the table read-only can't change grants; do that on the host"
        }
        Access::Unseen => {
            "the daemon can't see your processes, so it can't tell you from a container, which \
             can't change grants; run the daemon in the host's PID namespace"
        }
    };
    let path = request.uri().path();
    if request.method().is_safe() || path == "/v1/pick" {
        return next.run(request).await;
    }
    // A job that asks for nothing only joins a tenant, as `gpufrac run` does in a container.
    if request.method() == Method::PUT && path.starts_with("/v1/jobs/") {
        let (head, body) = request.into_parts();
        if let Ok(body) = axum::body::to_bytes(body, MAX_BODY_BYTES).await
            && read_body(&body).is_ok_and(|asked: Request| asked.asks_for_nothing())
        {
            return next.run(axum::extract::Request::from_parts(head, body.into())).await;
        }
    }
    Code::Forbidden.because(why).into_response()
}
