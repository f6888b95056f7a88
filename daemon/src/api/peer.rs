//! Dropping the requests of clients that have given up.
//!
//! A daemon that was suspended finds such requests when it is continued. Their commands have
//! reported failure by then, or started their jobs with no grant and on GPUs of their own choice.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use gpufrac_api::Code;
use std::os::fd::RawFd;

/// `stream` is the connection that the request came on. Requests don't outlive their connections.
pub async fn unless_abandoned(
    State(stream): State<RawFd>,
    request: Request,
    next: Next,
) -> Response {
    // rustix polls only a descriptor that it can borrow, and hyper owns the stream.
    let mut polled = libc::pollfd { fd: stream, events: 0, revents: 0 };
    // SAFETY: it is given one `pollfd`, and doesn't wait.
    unsafe { libc::poll(&raw mut polled, 1, 0) };
    // A client that has only shut down its sending side still waits for the answer.
    if polled.revents & libc::POLLHUP != 0 {
        return Code::Failed.because("the client has hung up").into_response();
    }
    next.run(request).await
}
