//! The frames of wire version 1, which every later release must still send and understand.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Body, Carrier, Link, Receiver, put_header};
use crate::hex::Golden;
use crate::memory::{AXES, Place, Region, Strided, gather};
use crate::{TransportError, frame};

const GOLDEN: &str = include_str!("golden-1.hex");
const NAMES: [&str; 8] =
    ["message", "long_message", "data", "credit", "put", "flush", "flushed", "batch"];
const CHUNK_BYTES: usize = 32;
/// Half the window, at which credit is returned.
const CREDIT_BYTES: usize = 256;
const PUT_ADDRESS: u64 = 0x0102_0304_0506_0708;

/// Acts as a link's carrier and its receiver, and records what the link sends and delivers.
#[derive(Default)]
struct Recorder {
    sent: RefCell<Vec<u8>>,
    delivered: RefCell<Vec<String>>,
}

impl Carrier for Recorder {
    fn send(&self, header: &[u8], body: Body<'_>) -> Result<(), TransportError> {
        let body = match body {
            Body::Bytes(bytes) => bytes,
            Body::Batch(bytes) => bytes,
            Body::Runs(..) => unreachable!("these tests send from no region"),
        };
        self.sent.borrow_mut().extend([&frame::prefix(header, body.len()), header, body].concat());
        Ok(())
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn backlog(&self) -> usize {
        0
    }
}

impl Receiver for Rc<Recorder> {
    fn message(&self, bytes: &[u8]) {
        self.delivered.borrow_mut().push(bytes.escape_ascii().to_string());
    }

    fn data(&self, header: &[u8], body: &[u8]) {
        self.message(&[header, b": ", body].concat());
    }

    fn closed(&self, reason: TransportError) {
        self.delivered.borrow_mut().push(reason.to_string());
    }
}

fn recorded_link() -> (Rc<Link>, Rc<Recorder>) {
    let (link, recorder) = (Link::new(Rc::default(), Rc::default()), Rc::new(Recorder::default()));
    link.attach(recorder.clone(), "tap".into(), CHUNK_BYTES, true);
    link.deliver_to(Rc::clone(&recorder));
    (link, recorder)
}

fn long_message() -> String {
    "m".repeat(CHUNK_BYTES) + "end"
}

fn feed(link: &Link, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (header, body) = frame::take(&mut bytes).unwrap();
        link.receive(header, body);
    }
}

#[test]
fn a_link_sends_the_golden_frames() {
    let mut golden = Golden::new(GOLDEN);
    let mut check = |name, act: &dyn Fn(&Link)| {
        let (link, recorder) = recorded_link();
        act(&link);
        // The batch is taken unsent, since sending would wrap it in a batch frame.
        let waiting = link.batch.take();
        golden.compare(name, &[recorder.sent.take(), waiting].concat());
    };
    check("message", &|link| link.send_message(b"hello"));
    check("long_message", &|link| link.send_message(long_message().as_bytes()));
    check("data", &|link| link.send_dense(b"id", b"body"));
    check("credit", &|link| link.return_credit(CREDIT_BYTES));
    check("put", &|link| link.send(&put_header(PUT_ADDRESS), Body::Bytes(b"body")));
    check("flush", &|link| {
        link.emulated_puts.used.set(true);
        drop(link.flush());
    });
    check("flushed", &|link| feed(link, &Golden::new(GOLDEN).bytes("flush")));
    check("batch", &|link| {
        link.send_message(b"hello");
        link.send_dense(b"id", b"body");
        link.send_batch();
    });
    golden.finish();
}

#[test]
fn a_link_delivers_the_golden_messages_and_data() {
    let (mut golden, (link, recorder)) = (Golden::new(GOLDEN), recorded_link());
    for name in ["message", "long_message", "data", "batch"] {
        feed(&link, &golden.bytes(name));
    }
    assert_eq!(
        recorder.delivered.take(),
        ["hello", &long_message(), "id: body", "hello", "id: body"]
    );
}

#[tokio::test]
async fn a_link_acts_on_the_golden_credit_put_and_flush() {
    let (mut golden, (link, _tap)) = (Golden::new(GOLDEN), recorded_link());
    link.send_dense(b"", &[0; CREDIT_BYTES + 1]);
    feed(&link, &golden.bytes("credit"));
    assert_eq!(link.unacknowledged.get(), 1);

    // SAFETY: only this thread uses the region, for one copy at a time (M3).
    let region = unsafe { Region::from_vec(vec![0; 4]) };
    let (region, mut put) = (Arc::new(region), golden.bytes("put"));
    let at = put.windows(8).position(|bytes| bytes == PUT_ADDRESS.to_le_bytes()).unwrap();
    put[at..at + 8].copy_from_slice(&region.spans()[0].start.addr().get().to_le_bytes());
    link.expose(&region);
    feed(&link, &put);
    let (start, mut landed) = (Place { span: 0, offset: 0, strides: [0; AXES] }, Vec::new());
    gather(&region, &[Strided::new(4, [1; AXES], [start])], &mut landed).unwrap();
    assert_eq!(landed, b"body");

    link.emulated_puts.used.set(true);
    let flush = link.flush();
    feed(&link, &golden.bytes("flushed"));
    assert!(link.emulated_puts.flushes.borrow().is_empty() && flush.await);
}

#[test]
fn a_link_takes_no_kind_of_frame_that_has_no_golden() {
    let mut golden = Golden::new(GOLDEN);
    let known = NAMES.map(|name| golden.bytes(name)[frame::PREFIX_BYTES]);
    for kind in (0..=u8::MAX).filter(|kind| !known.contains(kind)) {
        for header_len in 1..super::MAX_HEADER_BYTES {
            let (link, recorder) = recorded_link();
            link.receive(&vec![kind; header_len], &[]);
            assert!(recorder.delivered.take().concat().contains("unknown kind"), "kind {kind}");
        }
    }
    golden.finish();
}
