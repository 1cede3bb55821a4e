//! Turns an OTLP/HTTP call into the gRPC call with the same message, and its answer back.

use hyper::body::Bytes;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, TE};
use hyper::{HeaderMap, Request, Response, StatusCode};

/// Before each message come whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// The codes after which OTLP has a client try again.
const RETRYABLE: [&str; 6] = ["1", "4", "10", "11", "14", "15"];

/// A call's own status and message, which no HTTP status can hold.
#[derive(Clone)]
pub(super) struct Failure(pub(super) String);

pub(super) fn request(request: Request<Bytes>) -> Request<Bytes> {
    let (mut head, message) = request.into_parts();
    let encoding = head.headers.remove(CONTENT_ENCODING);
    let (is_compressed, len) = (u8::from(encoding.is_some()), message.len() as u32);
    encoding.map(|encoding| head.headers.insert("grpc-encoding", encoding));
    head.headers.insert("grpc-accept-encoding", HeaderValue::from_static("identity"));
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head.headers.insert(TE, HeaderValue::from_static("trailers"));
    Request::from_parts(head, [&[is_compressed][..], &len.to_be_bytes(), &message].concat().into())
}

pub(super) fn response(response: Response<Bytes>, trailers: Option<HeaderMap>) -> Response<Bytes> {
    let (mut head, body) = response.into_parts();
    // A call that fails at once has its status among the headers.
    let field = |name| trailers.as_ref().unwrap_or(&head.headers).get(name)?.to_str().ok();
    let (code, message) = (field("grpc-status"), field("grpc-message").unwrap_or_default());
    let failure = code.map(|code| Failure(format!("gRPC status {code} {message:.200}")));
    head.status = match code {
        _ if !head.status.is_success() => head.status,
        Some("0") => StatusCode::OK,
        Some(code) if RETRYABLE.contains(&code) => StatusCode::SERVICE_UNAVAILABLE,
        Some("7" | "16") => StatusCode::FORBIDDEN,
        _ => StatusCode::BAD_REQUEST,
    };
    failure.map(|failure| head.extensions.insert(failure));
    Response::from_parts(head, body.slice(PREFIX_BYTES.min(body.len())..))
}
