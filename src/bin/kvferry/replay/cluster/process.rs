//! Decode's handle on a prefill process, and the lines of JSON that pass between the two.

use std::collections::HashMap;
use std::env;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGKILL, SIGTERM};

use crate::Failure;
use crate::replay::prefill::Served;
use crate::replay::totals::StoreTotals;

/// It is `decode`, or the number of a prefill process.
pub(crate) const ROLE_VARIABLE: &str = "KVFERRY_REPLAY_ROLE";

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Serve(usize),
    ShutDown { writes_down: bool },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Listening(SocketAddr),
    Served(usize, Served),
    Ended(Ended),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ended {
    pub(super) store: StoreTotals,
    pub(super) dropped_telemetry: u64,
}

/// The requests that have no answer yet. It is `None` once the process has ended.
type Waiting = Mutex<Option<HashMap<usize, mpsc::Sender<Served>>>>;

pub(super) struct Process {
    pub(super) number: u32,
    child: Child,
    address: SocketAddr,
    waiting: Arc<Waiting>,
    reader: Option<JoinHandle<Option<Ended>>>,
}

impl Process {
    /// Runs this very command line again, and returns once that listens.
    pub(super) fn start(number: u32) -> Result<Self, Failure> {
        let cannot_start =
            |error| Failure::Transfer(format!("cannot start a prefill process: {error}"));
        let mut command = Command::new(env::current_exe().map_err(cannot_start)?);
        command.args(env::args_os().skip(1)).env(ROLE_VARIABLE, number.to_string());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(cannot_start)?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let mut answers =
            lines.map_while(Result::ok).filter_map(|it| serde_json::from_str(&it).ok());
        let Some(Answer::Listening(address)) = answers.next() else {
            return Err(failure_of(&mut child).unwrap_or(Failure::Transfer(format!(
                "prefill process {number} was killed while it started; check that there is enough memory"
            ))));
        };
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let shared = Arc::clone(&waiting);
        let reader =
            thread::Builder::new().spawn(move || read(answers, &shared)).map_err(cannot_start)?;
        Ok(Self { number, child, address, waiting, reader: Some(reader) })
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the process's id and address, and the answer, which never comes if it ends first.
    pub(super) fn ask(&mut self, index: usize) -> (u32, SocketAddr, mpsc::Receiver<Served>) {
        let (sender, answer) = mpsc::channel();
        if let Some(waiting) = &mut *self.waiting.lock().unwrap_or_else(PoisonError::into_inner) {
            waiting.insert(index, sender);
        }
        self.send(&Order::Serve(index));
        (self.id(), self.address, answer)
    }

    /// The process first finishes its requests. One that has been killed has no totals.
    pub(super) fn shut_down(&mut self, writes_down: bool) -> Result<Ended, Failure> {
        self.send(&Order::ShutDown { writes_down });
        let ended = self.reader.take().and_then(|reader| reader.join().ok()?);
        let failure = failure_of(&mut self.child).filter(|_| ended.is_none());
        failure.map_or(Ok(ended.unwrap_or_default()), Err)
    }

    pub(super) fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Call it once the process has stopped answering.
    pub(super) fn replace_if_killed(&mut self) -> Result<(), Failure> {
        failure_of(&mut self.child).map_or(Ok(()), Err)?;
        crate::notes::add(format!(
            "prefill process {} was killed, and is started again",
            self.number
        ));
        Self::start(self.number).map(|successor| *self = successor)
    }

    /// A process that has ended shows as the end of its answers.
    fn send(&mut self, order: &Order) {
        let line = format!("{}\n", serde_json::json!(order));
        let _ = self.child.stdin.as_mut().map(|orders| orders.write_all(line.as_bytes()));
    }
}

fn read(answers: impl Iterator<Item = Answer>, waiting: &Waiting) -> Option<Ended> {
    let (waiting, mut ended) = (|| waiting.lock().unwrap_or_else(PoisonError::into_inner), None);
    for answer in answers {
        match answer {
            Answer::Served(index, served) => {
                let _ =
                    waiting().as_mut().and_then(|it| it.remove(&index)).map(|it| it.send(served));
            }
            Answer::Ended(last) => ended = Some(last),
            Answer::Listening(_) => {}
        }
    }
    waiting().take();
    ended
}

/// Waits for the process's end. `None` means that something else has killed it.
fn failure_of(child: &mut Child) -> Option<Failure> {
    let status = child.wait().ok();
    match (status.and_then(|it| it.code()), status.and_then(|it| it.signal())) {
        (_, Some(SIGKILL | SIGTERM)) => None,
        (Some(code @ (1 | 2)), _) => Some(Failure::Reported(code as u8)),
        _ => Some(Failure::Transfer(format!(
            "a prefill process has ended with {}",
            status.unwrap_or_default()
        ))),
    }
}
