//! `kvferry completions`.

use std::process::Command;

use crate::command::{finish, kvferry};

#[test]
fn bash_completes_commands_flags_and_values_and_nothing_hidden() {
    let script = finish(&mut kvferry("completions bash")).stdout;
    let complete = |before: &str, typed: &str| {
        let ask = format!(
            "COMP_WORDS=(kvferry {before} '{typed}'); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _kvferry kvferry '{typed}' \"${{COMP_WORDS[-2]}}\"; echo -n \"${{COMPREPLY[*]}}\""
        );
        finish(Command::new("bash").arg("-c").arg(format!("{script}\n{ask}"))).stdout
    };
    assert_eq!(complete("", "doc"), "doctor");
    assert_eq!(complete("run", "--tok"), "--tokens");
    assert_eq!(complete("run --transport", ""), "auto ucx tcp");
    assert_eq!(complete("", "keep"), "");
}

#[test]
fn other_shells_get_a_script_and_an_unknown_one_is_bad_usage() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let finished = finish(&mut kvferry(&format!("completions {shell}")));
        assert!(finished.status == 0 && finished.stdout.contains("in-flight"), "{finished:#?}");
    }
    finish(&mut kvferry("completions teletype")).assert_error(2, "bash");
}
