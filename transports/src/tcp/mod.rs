//! The built-in transport, for machines without UCX: frames on one socket.

mod reader;
mod writer;

use std::rc::Rc;

use tokio::net::TcpStream;

use crate::Link;

/// Small enough to stay in a core's cache between the socket and the pool.
const CHUNK_BYTES: usize = 256 << 10;

pub(crate) fn open(link: &Rc<Link>, socket: TcpStream) {
    let socket = Rc::new(socket);
    let reading = tokio::task::spawn_local(reader::run(Rc::clone(&socket), Rc::downgrade(link)));
    let writer = writer::Writer::start(socket, link, reading);
    link.attach(Rc::new(writer), "socket".into(), CHUNK_BYTES, true);
}
