//! What UCX adds to a frame in each wire version.

use super::inbox::Label;
use super::path_monitor::{ASK, STALLED};
use super::worker::FRAME_ID;
use crate::hex::Golden;

#[test]
fn active_messages_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("golden-1.hex"));
    golden.compare("id", &FRAME_ID.to_be_bytes());
    golden.compare("label", &Label { token: 0x0102_0304_0506_0708, sequence: 9 }.to_bytes());
    let header = [golden.bytes("label"), b"rest".into()].concat();
    let (Label { token, sequence }, rest) = Label::split(&header).unwrap();
    assert_eq!((token, sequence, rest), (0x0102_0304_0506_0708, 9, &b"rest"[..]));
    golden.finish();
}

#[test]
fn tests_of_the_path_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("golden-2.hex"));
    golden.compare("path_test", &Label { token: 1, sequence: Label::PATH_TEST }.to_bytes());
    golden.compare("ask", &ASK.to_le_bytes());
    golden.compare("stalled", &STALLED.to_le_bytes());
    golden.finish();
}
