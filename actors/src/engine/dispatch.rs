//! Hands each command of a caller, and each message about a request, to the part that it concerns.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kvferry_transports::tasks;
use tokio::sync::watch;

use super::command::Command;
use super::shared::Shared;
use crate::Cause;
use crate::peers::{Connection, Connections, Dispatcher, FromTarget, Hint, inspect};
use crate::sessions::{DepositSession, Due, FetchSession, Matching, TargetContext, TargetSession};
use crate::wire::Message;

/// The room that an empty queue of commands keeps after a burst.
const KEPT_COMMANDS: usize = 256;

pub(super) struct Dispatch {
    pub(super) shared: Arc<Shared>,
    /// Commands that have been taken from the shared queue, and have yet to run.
    pub(super) commands: RefCell<VecDeque<Command>>,
    pub(super) commands_run: Cell<u64>,
    pub(super) matching: Rc<Matching>,
    pub(super) targets: Rc<TargetContext>,
    pub(super) connections: Rc<Connections>,
    /// It starts the shutdown, with the time until which sessions may still run.
    pub(super) shutdown: watch::Sender<Option<Instant>>,
    /// It is set once the shutdown has stopped waiting for sessions.
    pub(super) closed: Cell<bool>,
}

impl Dispatch {
    pub(super) fn has_commands(&self) -> bool {
        self.commands_run.get() < self.shared.commands_sent()
    }

    /// Carries out the next command, and returns whether there was one.
    pub(super) fn run_command(&self) -> bool {
        let next = || {
            let mut commands = self.commands.borrow_mut();
            if commands.is_empty() {
                commands.shrink_to(KEPT_COMMANDS);
                self.shared.take_commands(&mut commands);
            }
            commands.pop_front()
        };
        self.has_commands() && next().map(|command| self.run(command)).is_some()
    }

    /// Stops each session whose deadline passes (S8). It never returns.
    pub(super) async fn enforce_deadlines(&self) {
        loop {
            match self.targets.sessions.next_due().await {
                Due::Deadline(id) => self.stop(id, Cause::Deadline),
                Due::Tick(delay) => {
                    self.matching.expire();
                    self.targets.settings.observer.iter().for_each(|it| it.loop_delayed(delay));
                }
            }
        }
    }

    /// Ends every session and waiting request, and starts no more.
    pub(super) fn close(&self) {
        self.closed.set(true);
        self.matching.close();
        self.targets.sessions.ids().into_iter().for_each(|id| self.stop(id, Cause::Shutdown));
    }

    pub(super) fn discard_commands(&self) {
        self.commands
            .take()
            .into_iter()
            .chain(self.shared.close_commands())
            .for_each(Command::discard);
    }

    fn run(&self, command: Command) {
        let TargetContext { sessions, router, gpus, .. } = &*self.targets;
        self.commands_run.update(|count| count + 1);
        match command {
            _ if self.closed.get() && command.starts_a_session() => command.discard(),
            Command::Connect(request_id, hint) => {
                self.shared.queued_hints.fetch_sub(1, Relaxed);
                router.prepare(&hint);
                self.check_aborted(&request_id, Some(&hint));
            }
            Command::Deliver(delivery) => {
                let aborted =
                    self.check_aborted(&delivery.responder.request_id, delivery.sources.as_deref());
                TargetSession::launch(&self.targets, delivery, aborted);
            }
            Command::Fetch(fetch, job) => {
                let aborted =
                    self.check_aborted(&fetch.responder.request_id, fetch.sources.as_deref());
                FetchSession::launch(&self.targets, *fetch, job, aborted);
            }
            Command::Offer(offer, query) => self.matching.offer(offer, query),
            Command::Deposit(deposit, job) => DepositSession::launch(&self.targets, *deposit, job),
            Command::Update(id, update) => self.matching.update(id, update),
            Command::Cancel(id) => self.stop(id, Cause::Cancelled),
            Command::Abort(request_id, hint) => {
                self.abort(&request_id, Duration::MAX);
                self.check_aborted(&request_id, hint.as_deref());
            }
            Command::Renew(request_id, hint) => {
                self.matching.renew(&request_id);
                let running = sessions.requests(&request_id).into_iter().filter_map(|(_, it)| it);
                for sources in running.chain(hint.map(|hint| Arc::clone(&hint.addresses))) {
                    router.notify(&sources, Message::Renew { request_id: request_id.clone() });
                }
            }
            Command::InstallProvider(provider) => self.matching.install_provider(provider),
            Command::AnswerPin(query, answer) => self.matching.answer_pin(query, answer),
            Command::AttachDevice(device, buffers) => gpus.attach(device, buffers),
            Command::AddPool => self.connections.routes.forget(),
            Command::RetirePool(id) => self.connections.retire_pool(id),
            Command::ConfirmDead(incarnation) => self.connections.confirm_dead(incarnation),
            Command::Inspect(address, pools, reply) => {
                let report = inspect(Rc::clone(&self.targets.proof.dialer), address, pools);
                tasks::spawn(async move { reply.send(report.await) });
            }
            Command::Shutdown(deadline) => {
                self.connections.announce_draining();
                self.matching.drain();
                self.shutdown.send_modify(|it| *it = Some(it.unwrap_or(deadline).min(deadline)));
            }
        }
    }

    fn stop(&self, id: u64, cause: Cause) {
        self.matching.stop(id, cause.clone());
        self.targets.sessions.stop(id, cause);
    }

    /// If a request has been aborted, tells its `sources` and returns the cause.
    fn check_aborted(&self, request_id: &str, sources: Option<&Hint>) -> Option<Cause> {
        let message = self.matching.abort_of(request_id)?;
        sources.inspect(|hint| self.targets.router.notify(&hint.addresses, message));
        Some(Cause::Aborted)
    }
}

impl Dispatcher for Dispatch {
    fn commands_sent(&self) -> u64 {
        self.shared.commands_sent()
    }

    fn catch_up(&self, sent: u64) -> bool {
        self.commands_run.get() < sent && self.run_command()
    }

    fn dispatch(&self, connection: &Rc<Connection>, event: FromTarget) {
        self.matching.receive(connection, event);
    }

    fn abort(&self, request_id: &str, remaining: Duration) {
        // Each end tells the other, so only news is passed on.
        let Some(message) = self.matching.abort(request_id, remaining) else { return };
        let TargetContext { sessions, router, .. } = &*self.targets;
        let running = sessions.requests(request_id);
        running.iter().for_each(|&(id, _)| sessions.stop(id, Cause::Aborted));
        let asked = running.into_iter().filter_map(|(_, sources)| sources);
        let hinted =
            self.shared.accounting.abort_hint(request_id).map(|it| Arc::clone(&it.addresses));
        for sources in asked.chain(hinted).chain(sessions.sources_of_failed(request_id)) {
            router.notify(&sources, message.clone());
        }
    }
}
