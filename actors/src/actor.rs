//! The context and the mailbox of the engine's actix actors.
//!
//! actix's own context takes a task and ten allocations for each actor, and two more for each
//! message, since other threads may write to its mailbox. These actors are reached only from the
//! engine's loop. So here an actor is one allocation and a message is none, and need not be `Send`.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use actix::{ActorContext, ActorFuture, ActorState, Handler, Message};
use kvferry_transports::memory::prefetch;
use kvferry_transports::tasks::{self, AbortHandle};
use slab::Slab;

/// Empty mailboxes that are kept for each kind of actor, and the inputs that each may have room for.
const SPARE_MAILBOXES: usize = 64;
const SPARE_CAPACITY: usize = 64;

/// An actix actor that handles one type of message, in our [`Context`].
pub(crate) trait LocalActor:
    actix::Actor<Context = Context<Self>> + Handler<Self::Input>
{
    type Input: Message;
}

/// Every actor of an engine, and the order in which those with messages will run.
#[derive(Default)]
pub(crate) struct Actors {
    living: RefCell<Slab<Rc<dyn Runnable>>>,
    ready: RefCell<VecDeque<usize>>,
}

trait Runnable {
    fn run(self: Rc<Self>);
    fn end(&self);
}

impl Actors {
    pub(crate) fn are_idle(&self) -> bool {
        self.ready.borrow().is_empty()
    }

    /// Gives at most `turns` actors a turn each, and returns whether any had one.
    pub(crate) fn run(&self, turns: usize) -> bool {
        let next = || self.ready.borrow_mut().pop_front();
        let run = |key| {
            let actor = self.living.borrow().get(key).cloned();
            actor.into_iter().for_each(Runnable::run);
        };
        std::iter::from_fn(next).take(turns).map(run).count() > 0
    }

    /// Drops every actor, whatever its state.
    pub(crate) fn end_all(&self) {
        let all: Vec<_> = self.living.borrow().iter().map(|(_, actor)| Rc::clone(actor)).collect();
        all.iter().for_each(|actor| actor.end());
    }
}

/// Makes actors of one kind. An actor has a mailbox only while that holds messages, so the few that
/// are in use stay in the core's cache.
pub(crate) struct Spawner<A: LocalActor> {
    actors: Rc<Actors>,
    spare: RefCell<Vec<VecDeque<A::Input>>>,
}

impl<A: LocalActor> Spawner<A> {
    pub(crate) fn new(actors: &Rc<Actors>) -> Rc<Self> {
        Rc::new(Self { actors: Rc::clone(actors), spare: RefCell::default() })
    }

    /// The context of an actor that is yet to [`run`](Context::run).
    pub(crate) fn context(self: &Rc<Self>) -> Context<A> {
        let mut living = self.actors.living.borrow_mut();
        let place = living.vacant_entry();
        let mailbox = Rc::new(Mailbox {
            spawner: Rc::clone(self),
            key: place.key(),
            state: Cell::new(ActorState::Running),
            is_due: Cell::new(false),
            yields: Cell::new(false),
            inputs: RefCell::default(),
            futures: RefCell::default(),
            cancellations: Cell::new(0),
            actor: RefCell::new(None),
        });
        place.insert(Rc::clone(&mailbox) as _);
        Context(mailbox)
    }
}

/// An actor and its messages. A reference to it is the actor's address.
pub(crate) struct Mailbox<A: LocalActor> {
    spawner: Rc<Spawner<A>>,
    key: usize,
    state: Cell<ActorState>,
    /// Whether the actor is running or waits for a turn, so that a new message needs none.
    is_due: Cell<bool>,
    yields: Cell<bool>,
    inputs: RefCell<VecDeque<A::Input>>,
    futures: RefCell<Vec<AbortHandle>>,
    cancellations: Cell<u32>,
    actor: RefCell<Option<A>>,
}

impl<A: LocalActor> Mailbox<A> {
    /// An actor that has stopped drops the message.
    pub(crate) fn send(&self, input: A::Input) {
        if !self.is_open() {
            return;
        }
        let mut inputs = self.inputs.borrow_mut();
        if inputs.capacity() == 0 {
            *inputs = self.spawner.spare.borrow_mut().pop().unwrap_or_default();
        }
        inputs.push_back(input);
        if !self.is_due.replace(true) {
            prefetch(self);
            self.spawner.actors.ready.borrow_mut().push_back(self.key);
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.get().alive()
    }

    /// Calls the actor ahead of its mailbox, for input that cannot wait there. `None` if it has
    /// stopped. It must not be running.
    pub(crate) fn visit<T>(&self, call: impl FnOnce(&mut A) -> T) -> Option<T> {
        prefetch(self);
        self.actor.borrow_mut().as_mut().filter(|_| self.is_open()).map(call)
    }

    /// What an actor that is being dropped has left in its mailbox.
    pub(crate) fn take_unhandled(&self) -> VecDeque<A::Input> {
        self.inputs.take()
    }

    /// Handles the messages, calls `step`, and handles those that it sent. A panic ends the actor.
    fn turn<T>(self: Rc<Self>, step: impl FnOnce(&mut A, &mut Context<A>) -> T) -> Option<T> {
        self.is_due.set(true);
        let mut context = Context(Rc::clone(&self));
        let work = || {
            let mut actor = self.actor.borrow_mut();
            let actor = actor.as_mut()?;
            self.handle_inputs(actor, &mut context);
            let result = self.is_open().then(|| step(actor, &mut context));
            self.handle_inputs(actor, &mut context);
            result
        };
        let result = catch_unwind(AssertUnwindSafe(work)).ok().flatten();
        self.yields.set(false);
        if result.is_none() || !self.is_open() {
            self.end();
        } else if self.inputs.borrow().is_empty() {
            self.is_due.set(false);
            self.give_back_mailbox();
        } else {
            self.spawner.actors.ready.borrow_mut().push_back(self.key);
        }
        result
    }

    fn handle_inputs(&self, actor: &mut A, context: &mut Context<A>) {
        let next = || self.inputs.borrow_mut().pop_front();
        while self.is_open()
            && !self.yields.get()
            && let Some(input) = next()
        {
            actor.handle(input, context);
        }
    }

    fn give_back_mailbox(&self) {
        let mut inputs = self.inputs.take();
        inputs.clear();
        let mut spare = self.spawner.spare.borrow_mut();
        if spare.len() < SPARE_MAILBOXES && (1..=SPARE_CAPACITY).contains(&inputs.capacity()) {
            spare.push(inputs);
        }
    }
}

impl<A: LocalActor> Runnable for Mailbox<A> {
    fn run(self: Rc<Self>) {
        self.turn(|_, _| ());
    }

    fn end(&self) {
        if self.state.replace(ActorState::Stopped) == ActorState::Stopped {
            return;
        }
        self.futures.take().iter().for_each(AbortHandle::abort);
        drop(catch_unwind(AssertUnwindSafe(|| *self.actor.borrow_mut() = None)));
        self.give_back_mailbox();
        self.spawner.actors.living.borrow_mut().remove(self.key);
    }
}

pub(crate) struct Context<A: LocalActor>(Rc<Mailbox<A>>);

impl<A: LocalActor> Context<A> {
    pub(crate) fn address(&self) -> Rc<Mailbox<A>> {
        Rc::clone(&self.0)
    }

    /// The actor lives until it stops, whoever has its address.
    pub(crate) fn run(self, actor: A) {
        *self.0.actor.borrow_mut() = Some(actor);
    }

    /// The actor handles `input` in its current turn, so before any other actor runs.
    pub(crate) fn notify(&self, input: A::Input) {
        self.0.send(input);
    }

    pub(crate) fn notify_later(&self, input: A::Input, delay: Duration) {
        self.notify_after(tokio::time::sleep(delay), |()| input);
    }

    /// Sends the actor what `input` makes of the future's result.
    pub(crate) fn notify_after<T>(
        &self,
        future: impl Future<Output = T> + 'static,
        input: impl FnOnce(T) -> A::Input + 'static,
    ) {
        let notify = |result, _: &mut A, context: &mut Self| context.notify(input(result));
        self.spawn(actix::ActorFutureExt::map(actix::fut::wrap_future(future), notify));
    }

    /// Runs the future until it ends or the actor does. The mailbox is emptied before each poll.
    pub(crate) fn spawn(&self, future: impl ActorFuture<A, Output = ()> + 'static) -> AbortHandle {
        let (mailbox, cancellations) = (self.address(), self.0.cancellations.get());
        let handle = tasks::spawn(async move {
            let mut future = pin!(future);
            poll_fn(|task| {
                // The messages that are handled before the poll may cancel this very future.
                let poll = |actor: &mut A, context: &mut Self| match context.0.cancellations.get()
                    == cancellations
                {
                    true => future.as_mut().poll(actor, context, task),
                    false => Poll::Ready(()),
                };
                Rc::clone(&mailbox).turn(poll).unwrap_or(Poll::Ready(()))
            })
            .await;
        });
        let mut futures = self.0.futures.borrow_mut();
        futures.retain(|other| !other.is_aborted());
        futures.push(handle.clone());
        handle
    }

    /// Ends every future and timer so far. None of them sends the actor anything more.
    pub(crate) fn cancel_futures(&self) {
        self.0.cancellations.update(|count| count.wrapping_add(1));
        self.0.futures.take().iter().for_each(AbortHandle::abort);
    }

    /// Lets the other actors run before the next message.
    pub(crate) fn yield_now(&self) {
        self.0.yields.set(true);
    }

    /// Lets the other actors run, and then handles `input` again, ahead of the rest.
    pub(crate) fn retry(&self, input: A::Input) {
        self.0.inputs.borrow_mut().push_front(input);
        self.yield_now();
    }
}

impl<A: LocalActor> ActorContext for Context<A> {
    fn stop(&mut self) {
        self.0.state.update(|state| if state.alive() { ActorState::Stopping } else { state });
    }

    fn terminate(&mut self) {
        self.stop();
    }

    fn state(&self) -> ActorState {
        self.0.state.get()
    }
}
