//! A relay on loopback between a target and its source, which can hold back what the source says.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::rank::until;

/// It carries one connection: the handshake, and with the built-in transport all that follows.
pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    /// Towards the target, and towards the source.
    flows: [Arc<Mutex<Flow>>; 2],
}

#[derive(Default)]
struct Flow {
    to: Option<TcpStream>,
    holding: bool,
    held: Vec<u8>,
    bytes: usize,
    ended: bool,
}

/// A whole frame of the built-in transport: two lengths, a header that starts with its kind, a body.
pub(crate) struct Frame(Vec<u8>);

impl Frame {
    pub(crate) fn is_data(&self) -> bool {
        self.0[5] == 2
    }
}

impl Relay {
    pub(crate) fn to(source: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), flows: Default::default() };
        let [down, up] = relay.flows.clone();
        thread::spawn(move || {
            let (target, source) =
                (listener.accept().unwrap().0, TcpStream::connect(source).unwrap());
            down.lock().unwrap().to = target.try_clone().ok();
            up.lock().unwrap().to = source.try_clone().ok();
            thread::spawn(move || carry(target, &up));
            carry(source, &down);
        });
        relay
    }

    /// Call it only while the source has nothing to say, so that what is held starts with a frame.
    pub(crate) fn hold(&self) {
        self.flows[0].lock().unwrap().holding = true;
    }

    /// Takes held frames, up to and including the next control message.
    pub(crate) fn take_through_message(&self) -> Vec<Frame> {
        let mut frames: Vec<Frame> = Vec::new();
        until(|| {
            let held = &mut self.flows[0].lock().unwrap().held;
            let Some(&[a, b, c, d, header]) = held.first_chunk() else { return false };
            let len = 5 + usize::from(header) + u32::from_le_bytes([a, b, c, d]) as usize;
            frames.extend((held.len() >= len).then(|| Frame(held.drain(..len).collect())));
            frames.last().is_some_and(|frame| !frame.is_data())
        });
        frames
    }

    pub(crate) fn pass(&self, frames: &[Frame]) {
        frames.iter().for_each(|frame| self.flows[0].lock().unwrap().send(&frame.0));
    }

    pub(crate) fn release(&self) {
        let mut flow = self.flows[0].lock().unwrap();
        let held = std::mem::take(&mut flow.held);
        flow.send(&held);
        flow.holding = false;
    }

    /// What each end had sent by the time that both had hung up.
    pub(crate) fn final_bytes(&self) -> [usize; 2] {
        until(|| self.flows.iter().all(|flow| flow.lock().unwrap().ended));
        self.flows.each_ref().map(|flow| flow.lock().unwrap().bytes)
    }
}

impl Flow {
    /// The far end may have hung up, which its own flow passes on.
    fn send(&self, bytes: &[u8]) {
        let _ = self.to.as_ref().unwrap().write_all(bytes);
    }
}

fn carry(mut from: TcpStream, flow: &Mutex<Flow>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let mut flow = flow.lock().unwrap();
        flow.bytes += len;
        if flow.holding { flow.held.extend(&buffer[..len]) } else { flow.send(&buffer[..len]) }
    }
    let mut flow = flow.lock().unwrap();
    let _ = flow.to.as_ref().unwrap().shutdown(Shutdown::Write);
    flow.ended = true;
}
