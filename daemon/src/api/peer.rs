//! Dropping the requests of clients that have given up.
//!
//! A daemon that was suspended finds such requests when it is continued. Their commands have
//! reported failure by then, or started their jobs with no grant and on GPUs of their own choice.

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use gpufrac_api::Code;
use std::os::fd::{AsRawFd, RawFd};

/// The connection that a request came on. Requests don't outlive their connections.
#[derive(Clone, Copy)]
pub struct Peer(RawFd);

impl Peer {
    pub fn of(stream: &impl AsRawFd) -> Self {
        Self(stream.as_raw_fd())
    }

    /// A client that has only shut down its sending side still waits for the answer.
    fn has_hung_up(self) -> bool {
        // rustix polls only a descriptor that it can borrow, and hyper owns the stream.
        let mut polled = libc::pollfd { fd: self.0, events: 0, revents: 0 };
        // SAFETY: it is given one `pollfd`, and doesn't wait.
        unsafe { libc::poll(&raw mut polled, 1, 0) };
        polled.revents & libc::POLLHUP != 0
    }
}

pub async fn unless_abandoned(request: Request, next: Next) -> Response {
    match request.extensions().get().copied().is_some_and(Peer::has_hung_up) {
        true => Code::Failed.because("the client has hung up").into_response(),
        false => next.run(request).await,
    }
}
