//! A UCX endpoint.

use std::cell::Cell;
use std::ptr;
use std::rc::Rc;

use kvferry_ucx_sys as sys;
use tokio::sync::watch;

use super::context::PUTS_ON_DEVICES;
use super::library::printed;
use super::requests::Operation;
use super::worker::on_endpoint_failure;
use super::{Envelope, Worker};
use crate::TransportError;

pub(super) struct Endpoint {
    pub(super) worker: Rc<Worker>,
    pub(super) handle: sys::ucp_ep_h,
    pub(super) route: Route,
    /// Whether UCX may be copying a put in the background. Only polling detects that such a put has
    /// ended.
    pub(super) puts_in_background: Cell<bool>,
}

/// The transports that UCX has chosen for an endpoint.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Route {
    /// The transport and device of the active-message lane.
    pub(super) name: String,
    /// How many lanes a put may be striped over, each with a pair of adapters. It is 0 unless puts take RDMA.
    pub(super) rails: usize,
    /// Only a reliable connection is known to take no more puts once its endpoint has closed (S3).
    pub(super) is_reliable: bool,
    /// EFA's transport cannot wake a sleeping worker.
    pub(super) raises_events: bool,
}

impl Route {
    pub(super) fn puts_take_rdma(&self) -> bool {
        self.rails > 0
    }

    pub(super) fn is_over_tcp(&self) -> bool {
        self.name.starts_with("tcp/")
    }

    pub(super) fn is_shared_memory(&self) -> bool {
        self.name.ends_with("/memory")
    }
}

impl Endpoint {
    pub(super) fn connect(worker: &Rc<Worker>, peer: &Envelope) -> Result<Self, TransportError> {
        let params = sys::ucp_ep_params_t {
            field_mask: u64::from(
                sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
            ),
            address: peer.open()?.as_ptr().cast(),
            // In any other mode a lost peer can abort the process, and closing waits for the peer.
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_endpoint_failure),
                arg: Rc::as_ptr(&worker.handlers).cast_mut().cast(),
            },
            ..Default::default()
        };
        let (library, mut handle) = (worker.library(), ptr::null_mut());
        // SAFETY: `params` follows U1, the address's checksum matched (U5), and `arg` outlives us
        // (U3).
        let status =
            unsafe { library.api().ucp_ep_create(worker.handle, &params, &raw mut handle) };
        library.check("connect to the peer", status)?;
        // SAFETY: the endpoint is live (U3), and the stream is open during the call.
        let report = printed(|stream| unsafe { library.api().ucp_ep_print_info(handle, stream) });
        let route = read_report(&report, library.version >= PUTS_ON_DEVICES);
        worker.has_rdma.update(|has| has || route.puts_take_rdma());
        worker.raises_events.update(|raises| raises && route.raises_events);
        let puts_in_background = Cell::new(route.puts_take_rdma());
        Ok(Self { worker: Rc::clone(worker), handle, route, puts_in_background })
    }

    /// Returns a channel that tells when the first message may be sent, or why none can be.
    ///
    /// A message sent while UCX's TCP socket is still connecting queues UCX's own handshake, and
    /// UCX 1.13 aborts if sending that from the queue fails. A flush ends once the socket is open.
    pub(super) fn readiness(&self) -> watch::Receiver<sys::ucs_status_t> {
        if !self.route.is_over_tcp() {
            return watch::channel(sys::UCS_OK).1;
        }
        let (status, readiness) = watch::channel(sys::UCS_INPROGRESS);
        let api = self.worker.library().api();
        // SAFETY: the endpoint is live (U3), and a flush reads no memory of ours (U4).
        let finished = unsafe {
            let flush = |_, params| api.ucp_ep_flush_nbx(self.handle, &params);
            self.worker.requests.post(FirstFlush(status), flush)
        };
        finished.into_iter().for_each(|(flush, status)| flush.complete(status));
        readiness
    }
}

struct FirstFlush(watch::Sender<sys::ucs_status_t>);

impl Operation for FirstFlush {
    fn complete(self, status: sys::ucs_status_t) {
        self.0.send_replace(status);
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.worker.close_later(self.handle);
        // Only real puts need the close to finish (S3). A closed link ignores frames.
        if !self.worker.is_shared && !self.puts_in_background.get() {
            self.worker.stop();
        }
    }
}

/// Parses `ucp_ep_print_info`, the only place where UCX 1.13 reports an endpoint's transports.
/// With its `new_protocols`, UCX emulates long puts unless it has a lane for bandwidth.
fn read_report(report: &str, new_protocols: bool) -> Route {
    let role_of_puts = if new_protocols { "rma_bw#" } else { "rma#" };
    let route = lanes_for(report, |role| role == "am").next().unwrap_or("unknown");
    let is_one_of =
        |lane: &str, transports: &[&str]| transports.iter().any(|it| lane.starts_with(it));
    // On one host, shared memory beats a trip through the adapter.
    let for_puts: Vec<_> = lanes_for(report, |role| role.starts_with(role_of_puts))
        .filter(|lane| {
            is_one_of(lane, &["rc_", "dc_", "gga_", "srd/"]) && !route.ends_with("/memory")
        })
        .collect();
    Route {
        name: route.into(),
        rails: for_puts.len(),
        is_reliable: !for_puts.is_empty() && for_puts.iter().all(|lane| is_one_of(lane, &["rc_"])),
        raises_events: lanes_for(report, |_| true).all(|lane| !is_one_of(lane, &["srd/"])),
    }
}

fn lanes_for(report: &str, role: impl Fn(&str) -> bool) -> impl Iterator<Item = &str> {
    let lanes = report.lines().filter(|line| line.contains("lane["));
    lanes.filter(move |line| line.split_whitespace().any(&role)).filter_map(|line| {
        let resource = line.split_once("]:")?.1.split_whitespace().next()?;
        Some(resource.split_once(':')?.1.rsplit_once('.')?.0)
    })
}

#[cfg(test)]
mod tests {
    fn read_report(report: &str) -> (String, bool) {
        let route = super::read_report(report, true);
        (route.name, route.is_reliable)
    }

    const TCP: &str = "# lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#1";
    const VERBS: &str = "# lane[1]: 12:rc_verbs/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[0] rma_bw#0";
    const SHARED: &str = "# lane[2]:  3:sysv/memory.0 md[2] -> md[2]/sysv/sysdev[255]";

    #[test]
    fn the_message_lane_and_rdma_are_found_among_others() {
        assert_eq!(read_report(&format!("{TCP}\n{VERBS} am")), ("rc_verbs/mlx5_0:1".into(), true));
        let connectionless = VERBS.replace("rc_verbs", "dc_mlx5");
        assert!(!read_report(&format!("{VERBS} am\n{connectionless}")).1);
        assert_eq!(read_report(&format!("{TCP} am")), ("tcp/lo".into(), false));
        assert_eq!(read_report(&format!("{SHARED} am\n{VERBS}")), ("sysv/memory".into(), false));
    }

    #[test]
    fn connectionless_rdma_takes_puts_and_efa_raises_no_events() {
        let facts = |lanes: &[&str]| {
            let lane = |name| VERBS.replace("rc_verbs/mlx5_0:1", name) + " am\n";
            let route =
                super::read_report(&lanes.iter().copied().map(lane).collect::<String>(), true);
            (route.rails, route.is_reliable, route.raises_events)
        };
        assert_eq!(facts(&["rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_0:1"]), (2, true, true));
        assert_eq!(facts(&["dc_mlx5/mlx5_0:1"]), (1, false, true));
        assert_eq!(facts(&["srd/rdmap79s0:1", "srd/rdmap80s0:1"]), (2, false, false));
        let short_only = VERBS.replace("rma_bw#0", "rma#0 am");
        assert_eq!([false, true].map(|new| super::read_report(&short_only, new).rails), [1, 0]);
        assert_eq!(facts(&["tcp/eth0"]), (0, false, true));
    }
}
