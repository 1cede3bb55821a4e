//! `kvferry run`.

use serde_json::{Value, json};

use crate::command::{finish, kvferry};

const QWEN: &str = "run --json --tokens 448 --prefill block=64 --decode block=64";
const WAYS: [(&str, &str); 4] =
    [("ucx", "mapped"), ("ucx", "put"), ("ucx", "packed"), ("tcp", "packed")];

fn on_every_way(flags: &str, status: i32, expected: &Value) {
    for (transport, lane) in WAYS {
        let finished =
            finish(&mut kvferry(&format!("{flags} --transport {transport} --lane {lane}")));
        finished.assert_json(status, expected);
        finished.assert_json(status, &json!({ "transport": transport, "lane": lane }));
    }
}

#[test]
fn it_works_with_no_flags_and_ucx_takes_every_setting() {
    let finished = finish(kvferry("run").env("UCX_LOG_LEVEL", "warn"));
    assert_eq!((finished.status, &*finished.stderr), (0, ""));
    for words in ["mapped lane", "transmission", "51,380,224 sent", "verified every"] {
        assert!(finished.stdout.contains(words), "{finished:#?}");
    }
    assert!(!finished.stdout.contains("invalid configuration"), "{finished:#?}");
}

#[test]
fn qwen3_arrives_whole() {
    let expected = json!({
        "status": "success", "requested_blocks": 7, "committed_blocks": 7, "source_blocks": 7,
        "usable_tokens": 448, "source_bytes": 51_380_224, "target_bytes": 51_380_224,
        "verified": true,
    });
    on_every_way(QWEN, 0, &expected);
}

#[test]
fn a_source_with_three_blocks_leaves_four_slots_poisoned() {
    let expected = json!({
        "status": "partial", "committed_blocks": 3, "source_blocks": 3, "poisoned_blocks": 4,
        "usable_tokens": 192, "source_bytes": 22_020_096, "target_bytes": 22_020_096,
        "verified": true,
    });
    on_every_way(&format!("{QWEN} --source-blocks 3"), 0, &expected);
}

#[test]
fn a_source_with_nothing_fails() {
    let expected = json!({ "status": "failed", "source_bytes": 0, "poisoned_blocks": 28 });
    on_every_way("run --json --model tiny --source-blocks 0", 1, &expected);
}

#[test]
fn one_flipped_bit_fails_verification() {
    let expected = json!({ "status": "success", "verified": false });
    on_every_way(&format!("{QWEN} --stage corrupt"), 1, &expected);
}

#[test]
fn staged_faults_end_with_their_causes() {
    for (fault, status, blocks, name, words) in [
        ("failed-pin", 1, 0, "pin_failed", "could not pin"),
        ("deadline", 0, 14, "deadline", "deadline"),
        ("cancel", 0, 14, "cancelled", "cancelled"),
    ] {
        let finished = finish(&mut kvferry(&format!("run --json --model tiny --stage {fault}")));
        let found =
            finished.assert_json(status, &json!({ "committed_blocks": blocks, "verified": true }));
        assert!(found["cause"].as_str().unwrap().contains(words), "{found}");
        assert_eq!(found["cause_name"], name);
    }
}

#[test]
fn real_models_cross_between_unlike_groups() {
    for (model, prefill, decode, bytes) in [
        ("llama-3.1-8b", "tp=2,pp=2", "tp=4", 131_072_000),
        ("qwen3-30b-a3b", "tp=2", "tp=8", 2 * 98_304_000),
        ("deepseek-v3", "tp=4", "tp=2", 2 * 70_272_000),
        ("qwen3-0.6b", "block=16,layout=nhd", "block=64,layout=hnd", 114_688_000),
        ("qwen3-0.6b", "block=64,layout=hnd", "block=16,layout=nhd", 114_688_000),
        ("gpt-oss-20b", "tp=1", "tp=1", 24_576_000 + 3_145_728),
        ("qwen3.5-35b-a3b", "tp=1", "tp=2", 20_480_000 + 64_389_120),
        ("nemotron-3-nano", "tp=2,pp=3", "layout=candle", 6_144_000 + 49_082_368),
        ("deepseek-v3.2", "tp=3,block=64", "pp=2,layers=1+60,layout=trtllm", 78_324_000),
    ] {
        let flags = format!(
            "run --json --tokens 1000 --model {model} --prefill {prefill} --decode {decode}"
        );
        let expected = json!({
            "status": "success", "usable_tokens": 1000, "source_bytes": bytes,
            "target_bytes": bytes, "verified": true,
        });
        for memory in ["engine", "caller"] {
            finish(&mut kvferry(&format!("{flags} --transport ucx --memory {memory}")))
                .assert_json(0, &expected);
        }
    }
}

#[test]
fn attention_dp_groups_take_requests_in_turn() {
    let flags = "run --json --model tiny --tokens 50 --requests 13 --in-flight 4 \
                 --prefill tp=4,dp=2 --decode tp=3,dp=3,block=7";
    let expected =
        json!({ "committed_blocks": 13 * 8, "target_bytes": 13 * 1600, "verified": true });
    on_every_way(flags, 0, &expected);
}

#[test]
fn a_prefix_rounds_down_to_decodes_blocks_and_is_useless_without_its_state() {
    let flags = "--tokens 300 --prefill block=16 --decode block=64 --source-blocks 9";
    for (model, usable) in [("tiny", 128), ("gpt-oss-20b", 0)] {
        let expected = json!({ "committed_blocks": 2, "usable_tokens": usable, "verified": true });
        on_every_way(&format!("run --json --model {model} {flags}"), 0, &expected);
    }
}

#[test]
fn without_ucx_it_still_works_and_says_how_to_get_it() {
    let without = |flags| finish(kvferry(flags).env("KVFERRY_UCX_LIB", "/nowhere/libucp.so.0"));
    let fallen_back = without("run --json --model tiny");
    fallen_back.assert_json(0, &json!({ "transport": "tcp", "verified": true }));
    assert_eq!(fallen_back.stderr.matches("apt-get install libucx0").count(), 1);
    without("run --transport ucx").assert_error(1, "apt-get install libucx0");
}

#[test]
fn ucx_may_not_replace_malloc() {
    let relocating = |words| {
        let mut command = kvferry(words);
        command.env("UCX_MEM_MMAP_HOOK_MODE", "reloc").env_remove("UCX_MEM_MALLOC_RELOC");
        command
    };
    let (remedy, over_ucx) = ("UCX_MEM_MALLOC_RELOC=no", "run --json --model tiny --transport ucx");
    finish(&mut relocating(over_ucx)).assert_error(1, remedy);
    let fallen_back = finish(&mut relocating("run --json --model tiny"));
    fallen_back.assert_json(0, &json!({ "transport": "tcp", "verified": true }));
    assert!(fallen_back.stderr.contains(remedy), "{fallen_back:#?}");
    assert!(finish(&mut relocating("doctor")).stdout.contains(remedy));
    finish(relocating(over_ucx).env("UCX_MEM_MALLOC_RELOC", "no"))
        .assert_json(0, &json!({ "transport": "ucx", "verified": true }));
}

#[test]
fn a_config_is_read_from_its_folder_and_a_missing_field_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let run = |config: &Value| {
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        finish(kvferry("run --json --tokens 10 --model").arg(folder.path()))
    };
    let mut config = json!({
        "model_type": "llama", "num_hidden_layers": 3, "num_attention_heads": 8,
        "num_key_value_heads": 2, "hidden_size": 256, "torch_dtype": "float16",
    });
    run(&config).assert_json(0, &json!({ "target_bytes": 10 * 3 * 2 * 2 * 32 * 2 }));
    config.as_object_mut().unwrap().remove("num_hidden_layers");
    run(&config).assert_error(2, "num_hidden_layers");
}

#[test]
fn bad_input_is_named_once_with_status_2() {
    for (flags, words) in [
        ("--model nonesuch", "unknown model `nonesuch`"),
        ("--prefill tp=3", "8 heads"),
        ("--decode layout=zigzag", "zigzag"),
        ("--tokens 0", "--tokens"),
        ("--tokens 4000000000", "limit"),
        ("--tokens 16000000 --model llama-3.1-70b", "is free"),
        ("--transport tcp --lane mapped", "only the packed lane"),
        ("--connect localhost", "a host and a port"),
        ("--listen http://127.0.0.1:1", "a host and a port"),
        ("--lane mapped --memory caller", "needs --memory engine"),
        ("--prefill memory=cuda --memory caller", "needs --memory engine"),
        ("--decode memory=cuda --memory shared", "needs --memory engine"),
        ("--prefill memory=cuda --lane read", "cannot read memory=cuda"),
        ("--decode memory=cuda --lane put --checksums", "needs --lane staged or packed"),
    ] {
        let finished = finish(&mut kvferry(&format!("run --json {flags}")));
        finished.assert_error(2, words);
        assert_eq!((finished.stderr.matches("error:").count(), &*finished.stdout), (1, ""));
    }
}

#[test]
fn a_capture_at_trace_level_off_gets_one_note() {
    let folder = tempfile::tempdir().unwrap();
    for (flag, variable, notes) in
        [("--trace-level off", "", 1), ("", "off", 1), ("--trace-level low", "off", 0)]
    {
        let mut run = kvferry(&format!("run --model tiny {flag} --capture"));
        let finished = finish(run.arg(folder.path()).env("KVFERRY_TRACE_LEVEL", variable));
        let said = finished.stderr.matches("--capture writes nothing").count();
        let is_empty = folder.path().read_dir().unwrap().next().is_none();
        assert_eq!((finished.status, said, is_empty), (0, notes, notes == 1), "{finished:#?}");
    }
}
