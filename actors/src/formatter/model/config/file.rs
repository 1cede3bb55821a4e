//! From a path to a JSON object, for files as people and Python save them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::super::{Model, ModelError};
use super::fields::Object;

const MAX_BYTES: u64 = 16 << 20;
const TOO_LARGE: &str = "it is larger than 16 MiB; give the model's config.json, not its weights";

/// ModelOpt saves its settings under this name, beside the config.
pub(super) const QUANTISATION_FILE: &str = "hf_quant_config.json";

/// The config that a path names, which may be its folder's.
pub(super) fn locate(given: &Path) -> Result<PathBuf, ModelError> {
    let is_path = given.is_absolute() || given.extension().is_some_and(|end| end == "json");
    if !is_path && matches!(given.try_exists(), Ok(false)) {
        let (name, presets) = (given.display().to_string(), Model::presets().collect());
        return Err(ModelError::Unknown { name, presets });
    }
    Ok(if given.is_dir() { given.join("config.json") } else { given.to_owned() })
}

/// The file that goes with `config`: `X_config.json` has `X_hf_quant_config.json`. A link that leads
/// nowhere is an error, since a partial download must not change the dtype.
pub(super) fn read_quantisation(config: &Path) -> Result<Option<Object>, ModelError> {
    let prefix = config.file_name().and_then(|name| name.to_str()?.strip_suffix("config.json"));
    let path = prefix.map(|prefix| config.with_file_name(format!("{prefix}{QUANTISATION_FILE}")));
    path.filter(|path| path.symlink_metadata().is_ok()).map(|path| read(&path)).transpose()
}

pub(super) fn read(path: &Path) -> Result<Object, ModelError> {
    let bytes = read_bounded(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound if path.is_symlink() => {
            unreadable(path, "it is a link to a file that is gone; download it again")
        }
        io::ErrorKind::NotFound => {
            unreadable(path, "there is no such file; give a config.json, its folder or a preset")
        }
        _ => unreadable(path, error.to_string()),
    })?;
    let not_text = || unreadable(path, "it is not UTF-8 or UTF-16 text; give a config.json");
    parse(&decode(bytes).ok_or_else(not_text)?, path)
}

pub(super) fn parse(text: &str, path: &Path) -> Result<Object, ModelError> {
    if text.len() as u64 > MAX_BYTES {
        return Err(unreadable(path, TOO_LARGE));
    }
    let text = text.trim_start_matches('\u{feff}');
    let reason = match text.trim_start() {
        "" => "it is empty; download it again".into(),
        start if start.starts_with("version ") && start.contains("oid sha256:") => {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`".into()
        }
        start if start.starts_with('<') => "it is an HTML page; download the raw file".into(),
        _ => match serde_json::from_str(&quote_python_floats(text)) {
            Ok(Value::Object(config)) => return Ok(config),
            Ok(_) => "it is not a JSON object; give a Hugging Face config.json".into(),
            Err(error) => format!("it is not valid JSON ({error}); fix it or download it again"),
        },
    };
    Err(unreadable(path, reason))
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Asked before opening, because opening a FIFO waits for a writer.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file; save the config to one"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(TOO_LARGE));
    }
    Ok(bytes)
}

/// PowerShell's redirection writes UTF-16 with a byte order mark.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

/// Python writes `Infinity` and `NaN` bare, which JSON forbids. They become strings, not nulls,
/// so that one in a field that we read is refused instead of taken for absent.
fn quote_python_floats(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut floats = ["-Infinity", "Infinity", "NaN"].into_iter();
        if !in_string && let Some(float) = floats.find(|float| rest.starts_with(float)) {
            json.extend(["\"", float, "\""]);
            rest = &rest[float.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        json.push(next);
        rest = &rest[next.len_utf8()..];
    }
    json
}

fn unreadable(path: &Path, reason: impl Into<String>) -> ModelError {
    ModelError::Unreadable { path: path.to_owned(), reason: reason.into() }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::Dtype;

    const CONFIG: &str = r#"{"model_type": "llama", "torch_dtype": "float16",
        "num_hidden_layers": 3.0, "num_attention_heads": 4, "hidden_size": 32, "head_dim": null,
        "_name_or_path": "модель", "time_step_limit": [-Infinity, NaN, Infinity]}"#;

    fn load(bytes: impl AsRef<[u8]>) -> Result<Model, ModelError> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), bytes).unwrap();
        Model::load(folder.path(), None)
    }

    #[track_caller]
    fn assert_unreadable(result: Result<Model, ModelError>, words: &str) {
        let error = result.unwrap_err();
        assert!(matches!(error, ModelError::Unreadable { .. }), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }

    #[test]
    fn reads_files_as_people_save_them() {
        let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
        let utf16 = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect();
        let files: [Vec<u8>; 4] = [
            CONFIG.into(),
            windows.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for bytes in files {
            assert_eq!(load(bytes).unwrap().bytes_per_token(), 3 * 2 * 32 * 2);
        }
        assert_eq!(Model::from_config_json(&windows, None).unwrap().layers(), 3);
    }

    #[test]
    fn the_file_beside_a_config_can_quantise_its_cache() {
        let folder = tempfile::tempdir().unwrap();
        let [config, beside] = ["config.json", QUANTISATION_FILE].map(|it| folder.path().join(it));
        fs::write(&config, CONFIG).unwrap();
        fs::write(&beside, r#"{"quantization": {"kv_cache_quant_algo": "FP8"}}"#).unwrap();
        for path in [folder.path(), &config] {
            let model = Model::load(path, None).unwrap();
            let source = "hf_quant_config.json: quantization.kv_cache_quant_algo";
            assert_eq!(model.kv_dtype(), Some((Dtype::Fp8E4m3, source)));
            assert_eq!(model.bytes_per_token(), 3 * 2 * 32);
        }
        fs::write(&beside, r#"{"quantization": {"kv_cache_quant_algo": null}}"#).unwrap();
        assert_eq!(
            Model::load(&config, None).unwrap().kv_dtype(),
            Some((Dtype::F16, "torch_dtype"))
        );

        fs::write(&beside, "{").unwrap();
        assert_unreadable(Model::load(&config, None), QUANTISATION_FILE);
        fs::remove_file(&beside).unwrap();
        std::os::unix::fs::symlink("absent", &beside).unwrap();
        assert_unreadable(Model::load(&config, None), "a link");
        let given = Model::load(&config, Some(Dtype::Bf16)).unwrap();
        assert_eq!(given.kv_dtype(), Some((Dtype::Bf16, "given")));
    }

    #[test]
    fn quotes_only_bare_floats() {
        let quoted = quote_python_floats(r#"["a \" NaN \\", NaN, -Infinity]"#);
        assert_eq!(quoted, r#"["a \" NaN \\", "NaN", "-Infinity"]"#);
    }

    #[test]
    fn says_what_a_wrong_file_is() {
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 7\n";
        assert_unreadable(load(pointer), "git lfs pull");
        assert_unreadable(load("\n<!DOCTYPE html>"), "HTML");
        assert_unreadable(load(" \n"), "empty");
        assert_unreadable(load("[1]"), "not a JSON object");
        assert_unreadable(load("{\n\"a\": }"), "line 2");
        assert_unreadable(load("[".repeat(100_000)), "not valid JSON");
        assert_unreadable(load([0x80, 0]), "UTF-8");
        assert_unreadable(load([0xff, 0xfe, b'{']), "UTF-16");
    }

    #[test]
    fn refuses_endless_and_huge_files() {
        let folder = tempfile::tempdir().unwrap();
        let (fifo, huge) = (folder.path().join("fifo"), folder.path().join("huge"));
        assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        File::create(&huge).unwrap().set_len(4 * MAX_BYTES).unwrap();
        assert_unreadable(Model::load(fifo, None), "not a regular file");
        assert_unreadable(Model::load("/dev/zero", None), "not a regular file");
        assert_unreadable(Model::load(huge, None), "16 MiB");
    }

    #[test]
    fn tells_an_unknown_name_from_a_missing_file() {
        let error = Model::load("Qwen/Qwen9", None).unwrap_err();
        assert!(matches!(error, ModelError::Unknown { .. }));
        assert!(error.to_string().contains("qwen3-0.6b"));
        assert_unreadable(Model::load("absent.json", None), "no such file");
        assert_unreadable(Model::load(tempfile::tempdir().unwrap().path(), None), "config.json:");
    }
}
