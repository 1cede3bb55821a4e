//! `kvferry bench` does the work that it names. How fast is for `bench/` to say.

use serde_json::json;

use crate::command::{finish, kvferry};

#[test]
fn workloads_move_their_bytes_by_the_path_asked_for() {
    for (workload, bytes) in [("small", 65_536), ("qwen3", 51_380_224), ("reshard", 33_554_432)] {
        for (path, memory, lane) in [
            ("local", "engine", "mapped"),
            ("local", "caller", "packed"),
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
}
