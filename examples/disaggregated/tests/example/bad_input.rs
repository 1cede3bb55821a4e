//! Bad input ends in an error that names its cause.

use std::fs;
use std::os::unix::fs::symlink;

use crate::command::{SINGLE, assert_refused, example};

/// Runs the real model with one of its files replaced.
#[track_caller]
fn assert_refused_with(replaced: &str, contents: &str, words: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(replaced), contents).unwrap();
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        if file != replaced {
            let real = SINGLE.model_folder.join(file).canonicalize().unwrap();
            symlink(real, folder.path().join(file)).unwrap();
        }
    }
    assert_refused(example().arg("--model").arg(folder.path()), words);
}

#[test]
fn a_missing_folder_or_file_is_named() {
    let empty = tempfile::tempdir().unwrap();
    assert_refused(example().arg("--model").arg(empty.path().join("gone")), &["no folder", "gone"]);
    assert_refused(example().arg("--model").arg(empty.path()), &["config.json is missing"]);
}

#[test]
fn a_broken_config_is_refused_with_its_cause() {
    let real = fs::read_to_string(SINGLE.model_folder.join("config.json")).unwrap();
    for (from, to, cause) in [
        ("}", "", "line"),
        ("\"hidden_size\"", "\"width\"", "missing field `hidden_size`"),
        ("\"num_attention_heads\": 9", "\"num_attention_heads\": 0", "nonzero"),
        ("\"rope_scaling\": null", "\"rope_scaling\": {}", "`rope_scaling` must be null"),
    ] {
        assert_refused_with("config.json", &real.replace(from, to), &["config.json", cause]);
    }
}

#[test]
fn a_broken_tokenizer_is_named() {
    assert_refused_with("tokenizer.json", "{}", &["cannot use", "tokenizer.json"]);
}

#[test]
fn broken_weights_end_every_rank() {
    assert_refused_with("model.safetensors", "?", &["cannot use", "model.safetensors", "failed"]);
}

#[test]
fn an_empty_prompt_is_refused() {
    assert_refused(example().arg(" "), &["the prompt is empty"]);
}

#[test]
fn a_prompt_or_answer_past_the_models_limit_is_refused() {
    let limit = "exceed the model's 8192";
    assert_refused(example().arg("7".repeat(8192)), &[limit]);
    assert_refused(example().args(["--tokens", &u32::MAX.to_string()]), &[limit]);
}
