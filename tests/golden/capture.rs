//! A capture of format 1, which the command in `RUN` wrote.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use rusqlite::Connection;
use serde_json::{Value, json};

use crate::{copy_of, files_in};

const RUN: &str = "run --model tiny --source-blocks 3 --transport tcp --trace-level medium \
                   --request-id golden --capture";

#[test]
fn the_golden_capture_is_checked_decoded_and_drawn() {
    let folder = copy_of("capture-1");
    let checked: Value =
        serde_json::from_str(&kvferry("trace check --json", folder.path())).unwrap();
    let found = ["valid", "streams", "sessions"].map(|field| checked[field].clone());
    assert_eq!(found, [json!(true), json!(2), json!(2)]);

    let text: String = files_in(folder.path()).iter().flat_map(fs::read_to_string).collect();
    let [spans, events] = ["startTimeUnixNano", "timeUnixNano"].map(|it| text.matches(it).count());
    let counts = "SELECT (SELECT count(*) FROM spans) || ' ' || (SELECT count(*) FROM events)";
    assert_eq!(query(folder.path(), counts), [format!("{spans} {events}")].into());
    let sessions = "SELECT concat_ws(' ', role, request_id, status, cause, sessions.blocks, \
                    sessions.bytes, lane, transmissions.bytes, other_span_id IS NOT NULL) \
                    FROM sessions JOIN transmissions ON session_span_id = sessions.span_id";
    let row = |role| format!("{role} golden partial not_found 3 1536 packed 1536 1");
    assert_eq!(query(folder.path(), sessions), ["source", "target"].map(row).into());

    kvferry("trace report", folder.path());
    assert!(fs::read_to_string(folder.path().join("report.html")).unwrap().contains("\"golden\""));
}

/// Ids and times differ from run to run, so only names and types can be compared.
#[test]
fn a_new_capture_has_every_span_event_and_attribute_of_the_golden_one() {
    let (golden, new) = (copy_of("capture-1"), tempfile::tempdir().unwrap());
    kvferry(RUN, new.path());
    let names = "WITH named AS (SELECT name, attributes FROM spans \
                 UNION SELECT name, attributes FROM events \
                 UNION SELECT 'resource', resource FROM streams) \
                 SELECT concat_ws(' ', name, key, type) FROM named LEFT JOIN json_each(attributes)";
    let [golden, new] = [golden, new].map(|folder| query(folder.path(), names));
    assert!(golden.contains("kvferry.deliver kvferry.bytes integer"), "{golden:?}");
    assert_eq!(golden.difference(&new).collect::<Vec<_>>(), [""; 0]);
}

fn kvferry(words: &str, folder: &Path) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    let output = command.args(words.split_whitespace()).arg(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn query(folder: &Path, sql: &str) -> BTreeSet<String> {
    kvferry("trace sqlite", folder);
    let database = Connection::open(folder.join("trace.sqlite")).unwrap();
    let mut statement = database.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}
