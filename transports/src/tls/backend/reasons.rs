//! Puts rustls's errors in an operator's words, with their remedies.

use rustls::{AlertDescription as Alert, CertificateError as Fault, Error, InvalidMessage};

use crate::tls::error::TlsError;

pub(super) const OUT_OF_DATE: &str =
    "has expired, or is not valid yet; renew it, and check both clocks";
const UNTRUSTED: &str = "is not from a trusted authority; have one that is in both ends' \
                         authority files issue it";
pub(super) const WRONG_USE: &str =
    "may not be used for this; issue it for both serverAuth and clientAuth";

pub(super) fn of_handshake(error: &Error) -> TlsError {
    let ours = |fault| format!("the peer says that this end's certificate {fault}");
    let reason = match error {
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => return TlsError::NotTls,
        Error::AlertReceived(Alert::CertificateExpired) => Some(ours(OUT_OF_DATE)),
        Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => Some(ours(UNTRUSTED)),
        Error::AlertReceived(Alert::UnsupportedCertificate) => Some(ours(WRONG_USE)),
        Error::AlertReceived(Alert::BadCertificate | Alert::CertificateUnknown) => {
            Some(ours("lacks the name that it requires, or is malformed; see the peer's log"))
        }
        _ => of_certificate("the peer's", error),
    };
    reason.map_or_else(|| TlsError::Protocol(error.to_string()), TlsError::Certificate)
}

pub(super) fn of_certificate(whose: &str, error: &Error) -> Option<String> {
    let fault = match error {
        Error::NoCertificatesPresented => "is missing; give it one".into(),
        Error::InvalidCertificate(fault) => match fault {
            Fault::Expired
            | Fault::ExpiredContext { .. }
            | Fault::NotValidYet
            | Fault::NotValidYetContext { .. } => OUT_OF_DATE.into(),
            Fault::UnknownIssuer | Fault::BadSignature => UNTRUSTED.into(),
            Fault::InvalidPurpose | Fault::InvalidPurposeContext { .. } => WRONG_USE.into(),
            Fault::NotValidForNameContext { expected, .. } => {
                format!("lacks the name {}; issue it with that name", expected.to_str())
            }
            other => format!("is not valid ({other}); issue another, which is not an authority's"),
        },
        _ => return None,
    };
    Some(format!("{whose} certificate {fault}"))
}
