//! `kvferry bench` does the work that it names. How fast is for `bench/` to say.

use serde_json::json;

use crate::command::{finish, kvferry};

#[test]
fn workloads_move_their_bytes_by_the_path_asked_for() {
    for (workload, bytes) in [("small", 65_536), ("qwen3", 51_380_224), ("reshard", 33_554_432)] {
        for (path, memory, lane) in [
            ("local", "engine", "mapped"),
            ("local", "shared", "mapped"),
            ("local", "caller", if workload == "qwen3" { "read" } else { "packed" }),
            ("tcp", "engine", "packed"),
        ] {
            let flags = format!("--workload {workload} --path {path} --memory {memory}");
            let expected = json!({
                "workload": workload, "path": path, "lane": lane, "bytes": bytes, "verified": true,
            });
            let finished =
                finish(&mut kvferry(&format!("bench --json --transport ucx --requests 1 {flags}")));
            let found = finished.assert_json(0, &expected);
            assert_eq!(found["route"] == "tcp/lo", path == "tcp");
            assert!(found["p50_us"].is_f64() && found["gb_per_s"].is_f64());
        }
    }
    finish(&mut kvferry("bench --path tcp --lane mapped")).assert_error(2, "needs --path local");
}

#[test]
fn callers_drive_each_workload_and_tcp_is_the_built_in_one() {
    for (workload, path) in [("small", "local"), ("small", "tcp"), ("reshard", "tcp")] {
        let flags = format!("--progress caller --workload {workload} --path {path} --requests 2");
        let transport = if path == "tcp" { "tcp" } else { "ucx" };
        let expected = json!({"progress": "caller", "transport": transport, "verified": true});
        finish(&mut kvferry(&format!("bench --json {flags}"))).assert_json(0, &expected);
    }
}

#[test]
fn requests_run_many_at_once_beside_llama_and_at_any_length() {
    let bench = |flags: &str, expected| {
        finish(&mut kvferry(&format!("bench --json {flags}"))).assert_json(0, &expected)
    };
    let expected = json!({"bytes": 4096, "requests": 2000, "verified": true});
    let many = bench("--workload block --in-flight 100 --requests 2000", expected);
    assert!(many["per_second"].as_f64().unwrap() > 0.0);
    let beside = bench(
        "--workload small --beside-llama --requests 5",
        json!({"bytes": 65_536, "verified": true}),
    );
    assert_eq!(beside["bulk_bytes"].as_u64().unwrap() % (512 << 20), 0);
    bench("--workload small --tokens 160 --requests 1", json!({"bytes": 40_960, "verified": true}));
    finish(&mut kvferry("bench --beside-llama")).assert_error(2, "block or small");
}
