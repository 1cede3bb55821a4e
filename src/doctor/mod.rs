//! Finds out what this machine can do, and what to fix.
//!
//! A problem's text is that of the engine's own error or warning wherever there is one, so the two
//! cannot drift apart.

mod finding;
mod gpu;
mod lanes;
mod limits;
mod peer;
mod self_test;
mod ucx;

pub use finding::{Finding, Health};
pub use limits::available_memory;
pub use peer::diagnose_peer;

use kvferry_actors::Authentication;
use kvferry_actors::credentials::Credentials;

use crate::credentials::Sources;
use crate::environment::{http_address, unknown_variables};
use crate::telemetry::probe_collector;

/// Checks UCX, the lanes, this process's limits, CUDA and the collector, as `kvferry doctor` does.
///
/// It reads the same environment as an engine with the default [`Config`](crate::Config). It moves
/// a few blocks between two engines on loopback, opens the first GPU if there is one, and contacts
/// a collector only if one is configured. That takes a second, or several if something does not
/// answer.
///
/// ```
/// for finding in kvferry::diagnose() {
///     if let Some((problem, remedy)) = finding.problem.zip(finding.remedy) {
///         eprintln!("{}: {problem}; {remedy}", finding.check);
///     }
/// }
/// ```
pub fn diagnose() -> Vec<Finding> {
    let (context, of_ucx) = ucx::examine();
    let (gpu, cuda) = gpu::examine();
    let (ways, self_test) = self_test::run(context.is_some());
    let mut findings = Vec::from(of_ucx);
    findings.extend(lanes::examine(context.as_ref(), ways, gpu));
    findings.extend(limits::examine(context.as_deref()));
    findings.push(cuda);
    findings.extend(gpu.map(|_| gpu::placements()));
    findings.extend([variables(), credentials(), collector(), self_test]);
    findings
}

fn variables() -> Finding {
    let finding = Finding::new("variables", "checked").warning(unknown_variables());
    http_address().err().into_iter().fold(finding, Finding::failed)
}

fn credentials() -> Finding {
    let found = |text: &str| Finding::new("credentials", text);
    let Credentials { authentication, tls } =
        match Sources::new(None, None).and_then(|it| it.load()) {
            Ok(credentials) => credentials,
            Err(error) => return found("unusable").failed(error),
        };
    let finding = found(match (authentication, &tls) {
        (Authentication::Secrets(_), Some(_)) => "TLS, and a shared secret",
        (_, Some(_)) => "TLS",
        (Authentication::Secrets(_), None) => "a shared secret, and no encryption",
        (Authentication::Anyone, None) => "none, so anyone is admitted",
        (Authentication::Loopback, None) => "none, so only loopback",
    });
    tls.and_then(|identity| Some(identity.own_fault()?.reason))
        .into_iter()
        .fold(finding, Finding::failed)
}

fn collector() -> Finding {
    let found = |text: String| Finding::new("collector", text);
    match probe_collector() {
        Ok(Ok(endpoints)) if endpoints.is_empty() => found("none is configured".into()),
        Ok(Ok(endpoints)) => found(format!("answers at {}", endpoints.join(" and "))),
        Ok(Err((problem, detail))) => found(detail).failed(problem),
        Err(error) => found("not asked".into()).failed(error),
    }
}
