//! Carries out the actions of a process's real matcher, and passes aborts on.

use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::Situation;
use super::state::{Asker, Offer, SOURCE, SourceInput, TARGET, TargetInput, World};
use crate::formatter::BlockTable;
use crate::protocol::{LegEvent, MatchAction, Matcher, NewOffer, OfferEvent, Request};
use crate::wire::{Message, RequestInfo, WriteDone};
use crate::{Cause, Model, Parallelism, Shard};

static TARGET_SHARDS: LazyLock<[Shard; 2]> = LazyLock::new(|| {
    let model = Model::load("tiny", None).unwrap();
    [0, 1].map(|rank| Parallelism::new(2, 1).shard(&model, rank).unwrap())
});

/// A prompt's one key is its index.
pub(super) fn table_of(prompt: usize) -> Arc<BlockTable> {
    let keys = [[prompt as u8]].into_iter().collect();
    Arc::new(BlockTable {
        keys,
        key_tokens: 1,
        tokens: 0..1,
        slots: Default::default(),
        windows_from: 0,
    })
}

impl World {
    /// `None` if the process has `max_sessions` already.
    pub(super) fn start_offer(
        &mut self,
        process: usize,
        prompt: usize,
        is_dedicated: bool,
    ) -> Option<NewOffer<usize>> {
        let now = self.now();
        let admitted = self.processes[process].admission.open_session(now).is_ok();
        self.check_admission(process, admitted).then_some(())?;
        let (handle, made, streaming) = (self.offers.len(), self.steps, self.rng.u32(..3) == 0);
        let finished = !streaming;
        self.offers.push(Offer {
            process,
            prompt,
            made,
            is_dedicated,
            finished,
            streaming,
            ..Offer::default()
        });
        let request_id = self.prompts[prompt].request_id.as_str().into();
        Some(NewOffer { id: handle as u64, handle, request_id, table: table_of(prompt) })
    }

    pub(super) fn stop_offer(&mut self, offer: usize, cause: Cause) {
        self.offers[offer].stopped = true;
        self.feed(self.offers[offer].process, |matcher| matcher.stop_offer(offer as u64, cause));
    }

    pub(super) fn add_request(&mut self, connection: usize, info: RequestInfo) {
        let [source, target] = self.connections[connection].ends.each_ref().map(|end| end.process);
        let request = Request {
            link: connection as u64,
            target: Rc::new(TARGET_SHARDS[self.processes[target].rank].clone()),
            target_ranks: self.ranks[TARGET].len(),
            silent: self.processes[source].rank % self.replicas != info.turn as usize,
            confirms: self.version > 1,
            arrived: self.now(),
            peer: Asker {
                connection,
                delivery: info.session.counter as usize,
                arrived: self.steps,
            },
            info,
        };
        self.feed(source, |matcher| matcher.add_request(request));
    }

    pub(super) fn abort(&mut self, process: usize, request_id: &str, remaining: Duration) {
        let now = self.now();
        self.processes[process].aborted.push(request_id.into());
        let Some(abort) = self.feed(process, |it| it.abort(request_id, remaining, now)) else {
            return;
        };
        for delivery in self.deliveries.iter_mut().filter(|it| it.process == process) {
            if self.prompts[delivery.prompt].request_id == request_id {
                delivery.mailbox.push_back(TargetInput::Stop(Cause::Aborted));
            }
        }
        for connection in 0..self.connections.len() {
            if self.connections[connection].ends[TARGET].process == process {
                self.send(connection, SOURCE, &abort);
            }
        }
    }

    pub(super) fn feed<T>(
        &mut self,
        process: usize,
        input: impl FnOnce(&mut Matcher<Asker, usize>) -> T,
    ) -> T {
        let result = input(&mut self.processes[process].matcher);
        while let Some(action) = self.processes[process].matcher.next_action() {
            self.trace("   ", &action);
            match action {
                MatchAction::Serve(offer, request) => self.serve(offer, &request),
                MatchAction::Tell(offer, event) => {
                    if event == OfferEvent::AllClaimed {
                        self.check_claimed(offer);
                    }
                    let is_discard = matches!(event, OfferEvent::Leg(_, LegEvent::Discard(_)));
                    self.note(Situation::LeftoverDiscarded, is_discard);
                    self.note(Situation::OfferAborted, event == OfferEvent::Stop(Cause::Aborted));
                    self.offers[offer].mailbox.push_back(SourceInput::Event(event));
                }
                MatchAction::Send(asker, message) => self.send(asker.connection, TARGET, &message),
                MatchAction::Refuse(request, cause) => self.refuse(&request, cause),
                MatchAction::AskProvider(query, _) => self.processes[process].queries.push(query),
                MatchAction::ServeFromStore(request) => {
                    match self.start_offer(
                        process,
                        self.deliveries[request.peer.delivery].prompt,
                        true,
                    ) {
                        Some(new) => {
                            self.processes[process].matcher.add_dedicated_offer(new, request)
                        }
                        None => self.refuse(&request, Cause::Refused(String::new())),
                    }
                }
            }
        }
        result
    }

    fn serve(&mut self, offer: usize, request: &Request<Asker>) {
        let (state, asker) = (&self.offers[offer], request.peer);
        assert!(!state.stopped, "S5: an offer that had been stopped took a request");
        assert!(!self.has_aborted(state.process, state.prompt), "an aborted request was served");
        let reached = [
            (Situation::RequestBeforeOffer, asker.arrived < state.made && !state.is_dedicated),
            (
                Situation::OfferOfAnotherPrompt,
                state.prompt != self.deliveries[asker.delivery].prompt,
            ),
            (Situation::ProviderOrStoreServes, state.is_dedicated),
            (Situation::ReplicaReleased, request.silent),
        ];
        reached.into_iter().for_each(|(situation, holds)| self.note(situation, holds));
        let state = &mut self.offers[offer];
        state.served.push(asker);
        if !request.silent {
            state.requests.push((request.key(), asker));
            state.mailbox.push_back(SourceInput::RequestInfo);
        }
    }

    fn refuse(&mut self, request: &Request<Asker>, cause: Cause) {
        self.note(Situation::RequestWithdrawn, cause == Cause::Cancelled);
        self.note(Situation::RequestAborted, cause == Cause::Aborted);
        self.note(Situation::RequestOverLimit, matches!(cause, Cause::Refused(_)));
        let done = WriteDone::nothing(request.info.session, cause);
        self.send(request.peer.connection, TARGET, &Message::WriteDone(done));
    }
}
