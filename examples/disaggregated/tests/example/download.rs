//! Downloads that fail, from a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::thread::{self, JoinHandle};

use crate::command::{assert_refused, example};

/// Gives one `response`. Returns the example, pointed at it, and the request that it will make.
fn hub(response: &'static str, home: &Path) -> (Command, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = example();
    command
        .args(["--model", "owner/name"])
        .env("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()))
        .envs([("HF_TOKEN", "made-up"), ("HF_HUB_OFFLINE", "0"), ("NO_PROXY", "127.0.0.1")])
        .env("HF_HOME", home);
    let request = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let lines = BufReader::new(&socket).lines().map(|line| line.unwrap().to_lowercase());
        let request = lines.take_while(|line| !line.is_empty()).collect();
        socket.write_all(response.as_bytes()).unwrap();
        request
    });
    (command, request)
}

#[test]
fn a_download_that_is_cut_short_is_not_kept() {
    let home = tempfile::tempdir().unwrap();
    let (mut command, _) = hub("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", home.path());
    assert_refused(&mut command, &["owner/name", "cannot be downloaded"]);

    let (mut command, request) = hub("HTTP/1.1 404 Not Found\r\n\r\n", home.path());
    assert_refused(&mut command, &["owner/name", "404"]);
    let request = request.join().unwrap();
    assert_eq!(request[0], "get /owner/name/resolve/main/config.json http/1.1");
    assert!(request.contains(&"authorization: bearer made-up".into()), "{request:?}");
}

#[test]
fn nothing_is_downloaded_offline() {
    let home = tempfile::tempdir().unwrap();
    let (mut command, _) = hub("HTTP/1.1 404 Not Found\r\n\r\n", home.path());
    assert_refused(command.env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE is set"]);
}
