//! Captures, and `kvferry trace`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;

use crate::command::{Finished, finish, kvferry};

const RUN: &str = "run --json --model tiny --prefill tp=2 --decode tp=4";

fn capture(flags: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let finished = finish(kvferry(&format!("{RUN} {flags} --capture")).arg(folder.path()));
    assert!(finished.status <= 1 && finished.stdout.contains("\"verified\":true"), "{finished:#?}");
    folder
}

fn trace(command: &str, folder: &Path) -> Finished {
    finish(kvferry(&format!("trace {command}")).arg(folder))
}

fn stream(folder: &Path, rank: u32) -> PathBuf {
    let mut files = folder.read_dir().unwrap().map(|entry| entry.unwrap());
    files
        .find(|file| file.file_name().to_str().unwrap().starts_with(&format!("rank_{rank}_")))
        .unwrap()
        .path()
}

fn query(folder: &Path, sql: &str) -> Vec<String> {
    assert_eq!(trace("sqlite", folder).status, 0);
    let database = Connection::open(folder.join("trace.sqlite")).unwrap();
    let mut statement = database.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[test]
fn each_ending_passes_the_check_and_holds_its_cause_at_both_ends() {
    for (flags, expected) in [
        ("--requests 3", "success -"),
        ("--source-blocks 3 --trace-level medium", "partial not_found"),
        ("--stage failed-pin", "failed pin_failed"),
        ("--stage deadline", "partial deadline"),
        ("--stage cancel --transport tcp", "partial cancelled"),
    ] {
        let folder = capture(flags);
        trace("check --json", folder.path())
            .assert_json(0, &json!({ "valid": true, "streams": 6 }));
        let endings = "SELECT DISTINCT role || ' ' || status || ' ' || ifnull(cause, '-') FROM sessions ORDER BY 1";
        assert_eq!(
            query(folder.path(), endings),
            ["source", "target"].map(|role| format!("{role} {expected}"))
        );
    }
}

#[test]
fn a_missing_cut_or_changed_stream_fails_the_check_by_name() {
    let folder = capture("--request-id mine");
    for rank in [0, 5] {
        let path = stream(folder.path(), rank);
        let (name, whole) =
            (path.file_name().unwrap().to_str().unwrap(), fs::read_to_string(&path).unwrap());
        let bytes = r#"{"key":"kvferry.bytes","value":{"intValue":""#;
        let (all_but_last, _) = whole.trim_end().rsplit_once('\n').unwrap();
        for (changed, words) in [
            (whole.replace("\"mine\"", "\"ours\""), "does not match its hash"),
            (whole.replace(bytes, &format!("{bytes}1")), "bytes arrived"),
            (whole.replace("\"timeUnixNano\":\"1", "\"timeUnixNano\":\"2"), "after its end"),
            (all_but_last.into(), "cut short"),
            (whole[..whole.len() / 3].into(), "is not OTLP JSON"),
            (whole.repeat(2), "spans, and its engine wrote"),
        ] {
            fs::write(&path, changed).unwrap();
            let finished = trace("check", folder.path());
            finished.assert_error(1, name);
            finished.assert_error(1, words);
        }
        fs::remove_file(&path).unwrap();
        trace("check", folder.path()).assert_error(1, &format!("rank {rank}'s stream is missing"));
        fs::write(&path, format!("\u{FEFF}{}", whole.replace('\n', "\r\n\r\n"))).unwrap();
        assert_eq!(trace("check", folder.path()).status, 0);
    }
}

#[test]
fn level_off_emits_nothing_and_medium_adds_to_low() {
    let off = capture("--trace-level off");
    assert_eq!(off.path().read_dir().unwrap().count(), 0);
    trace("check", off.path()).assert_error(2, "no .jsonl file");

    let names = "SELECT name FROM spans UNION SELECT name FROM events";
    let low = query(capture("").path(), names).join(" ").replace("kvferry.", "");
    let expected = "caller.observed completion.queued hint.submitted hint.used join.complete completion \
                    deliver engine hint peer postprocess preparation preprocess request request_info \
                    serve transmission pin.taken write.finished write_done.received";
    assert_eq!(low, expected);
    let medium =
        query(capture("--trace-level medium").path(), names).join(" ").replace("kvferry.", "");
    assert_eq!(medium, expected.replace("engine", "engine formatter"));
}

#[test]
fn sampling_follows_the_standard_variables_and_the_callers_traceparent() {
    let traces = |variable, value: &str| {
        let folder = tempfile::tempdir().unwrap();
        finish(kvferry(&format!("{RUN} --capture")).arg(folder.path()).env(variable, value));
        assert_eq!(trace("check", folder.path()).status, 0);
        query(folder.path(), "SELECT DISTINCT trace_id FROM spans WHERE name != 'kvferry.engine'")
    };
    let id = "0af7651916cd43dd8448eb211c80319c";
    assert_eq!(traces("TRACEPARENT", &format!("00-{id}-b7ad6b7169203331-01")), [id]);
    assert!(traces("TRACEPARENT", &format!("00-{id}-b7ad6b7169203331-00")).is_empty());
    assert!(traces("OTEL_TRACES_SAMPLER", "parentbased_always_off").is_empty());
}

#[test]
fn a_request_id_stays_text_in_the_page_the_database_and_the_csv() {
    for id in [
        "</script><script>document.title='run'</script>",
        "=1+1",
        "007",
        "'); DROP TABLE spans; -- é",
    ] {
        let (folder, profile) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut run = kvferry("run --model tiny --request-id");
        finish(
            run.args([id, "--capture"])
                .arg(folder.path())
                .env("KVFERRY_TIME_OUTPUT_PATH", folder.path()),
        );
        assert_eq!(query(folder.path(), "SELECT DISTINCT request_id FROM sessions"), [id]);

        let mut csv = csv::Reader::from_path(folder.path().join("rank_1_recv.csv")).unwrap();
        assert_eq!(&csv.records().next().unwrap().unwrap()[0], id.replace("=1", "'=1"));

        assert_eq!(trace("report", folder.path()).status, 0);
        let page = folder.path().join("report.html");
        assert_eq!(fs::read_to_string(&page).unwrap().matches("<script").count(), 2);
        if id.starts_with('<') && std::env::var_os("KVFERRY_TEST_FULL").is_some() {
            let drawn = draw(&page, profile.path());
            assert!(drawn.contains(">Request &lt;/script&gt;&lt;script&gt;document.title"));
            assert!(
                drawn.contains("<title>kvferry trace report</title>")
                    && drawn.contains(">target 0<")
            );
        }
    }
}

/// The page as a browser has built it.
fn draw(page: &Path, profile: &Path) -> String {
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
                 --disable-background-networking --disable-component-update --dump-dom";
    let mut browser = Command::new("timeout");
    browser.args(["120", "chromium"]).args(quiet.split_whitespace());
    browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    finish(browser.arg(format!("--user-data-dir={}", profile.display())).arg(page)).stdout
}

#[test]
fn an_output_never_replaces_a_stream() {
    let folder = capture("");
    let mut sqlite = kvferry("trace sqlite");
    finish(sqlite.arg(folder.path()).arg("-o").arg(stream(folder.path(), 0))).assert_error(2, "-o");
    assert_eq!(trace("check", folder.path()).status, 0);
}
