//! Secrets and certificates from files, as people save and replace them.

use super::setting::{Files, Variables, on_loopback, refusal, refusals, transfer};
use crate::fallback::warnings_of;

const OLD: &str = "the secret of last year";
const NEW: &str = "the secret of this year";

fn given(secret: &str) -> Variables {
    vec![("KVFERRY_SECRET", secret.into())]
}

#[test]
fn a_secret_file_is_read_however_it_was_saved() {
    let (files, mut source) = (Files::new(), on_loopback(&given(OLD)));
    let utf16 = format!("\u{feff}{OLD}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [OLD.into(), format!("\u{feff}# Made today\r\n\r\n  {OLD}\t\r\n{NEW}\r\n")];
    for contents in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let variables = vec![("KVFERRY_SECRET_FILE", files.write("secret", contents))];
        transfer(&mut source, &mut on_loopback(&variables), 1);
    }
}

#[test]
fn files_that_cannot_work_stop_the_start_and_are_named() {
    let files = Files::new();
    let secret = |path| vec![("KVFERRY_SECRET_FILE", path)];
    let tls = |index: usize, name| {
        let mut variables = files.tls("old", "old-authority");
        variables[index].1 = files.path(name);
        variables
    };
    for (variables, words) in [
        (secret(files.path("absent")), "absent: No such file"),
        (secret(files.path("")), "not a regular file"),
        (secret(files.write("empty", "\n")), "empty: it has 0 secrets"),
        (secret(files.write("short", format!("{OLD}\nhush"))), "short: the shared secret needs"),
        (secret(files.write("binary", [0xc3; 32])), "binary: it is not text"),
        (secret(files.write("large", vec![b'a'; 2 << 20])), "at most 1 MiB"),
        ([secret(files.path("any")), given(OLD)].concat(), "unset one"),
        (files.tls("old", "old-authority")[..2].into(), "set all of"),
        (tls(0, "old.key"), "old.key: it holds no usable certificate"),
        (tls(1, "old.pem"), "old.pem: it holds no usable private key"),
        (tls(1, "new.key"), "new.key: it is not the key of the certificate"),
        (tls(2, "empty"), "empty: it holds no usable certificate"),
    ] {
        let reason = refusal(&variables);
        assert!(reason.contains(words) && !reason.contains("hush"), "{reason}");
    }
}

#[test]
fn a_changed_file_counts_for_new_connections_and_a_spoilt_one_changes_nothing() {
    let files = Files::new();
    let mut source = on_loopback(&vec![("KVFERRY_SECRET_FILE", files.write("secret", OLD))]);
    let mut connected = on_loopback(&given(OLD));
    transfer(&mut source, &mut connected, 1);

    files.write("secret", "short");
    source.run(|local| local.until(|now| now.credentials_are_stale));
    transfer(&mut source, &mut on_loopback(&given(OLD)), 1);

    files.write("secret", NEW);
    source.run(|local| {
        local.until(|now| (now.credential_reloads, now.credentials_are_stale) == (1, false))
    });
    transfer(&mut source, &mut on_loopback(&given(NEW)), 1);
    transfer(&mut source, &mut connected, 2);
    let mut late = on_loopback(&given(OLD));
    assert!(late.fetch("r", &[source.address], 0..1).reason().contains("secrets differ"));
    assert_eq!(refusals(&mut late), ["secret"]);
    assert_eq!(warnings_of(&mut source, "stay in use").len(), 1);
}

#[test]
fn a_certificate_that_no_peer_would_accept_does_not_replace_a_good_one() {
    let files = Files::new();
    let install = |name: &str| {
        ["pem", "key"].map(|kind| files.copy(&format!("{name}.{kind}"), &format!("own.{kind}")))
    };
    install("old");
    let mut source = on_loopback(&files.tls("own", "both-authorities"));
    for bad in ["expired", "server-only"] {
        install(bad);
        source.run(|local| local.until(|now| now.credentials_are_stale));
        transfer(&mut source, &mut on_loopback(&files.tls("old", "old-authority")), 1);
        install("new");
        source.run(|local| local.until(|now| !now.credentials_are_stale));
        transfer(&mut source, &mut on_loopback(&files.tls("new", "new-authority")), 1);
        install("old");
        let reloads = if bad == "expired" { 2 } else { 4 };
        source.with(reloads, |local, reloads| local.until(|now| now.credential_reloads == reloads));
    }
}

#[test]
fn files_that_were_joined_carelessly_keep_every_entry() {
    let files = Files::new();
    let [old, new] = ["old", "new"]
        .map(|it| std::fs::read_to_string(files.path(&format!("{it}-authority.pem"))).unwrap());
    let secrets = ("KVFERRY_SECRET_FILE", files.write("secret", format!("{OLD}\n\u{feff}{NEW}")));
    for joint in ["", "\u{feff}", "\n\u{feff}"] {
        files.write("joined.pem", [old.trim_end(), joint, &new].concat());
        let source = [files.tls("old", "joined"), vec![secrets.clone()]].concat();
        let target = [files.tls("new", "joined"), given(NEW)].concat();
        transfer(&mut on_loopback(&source), &mut on_loopback(&target), 1);
    }
}

#[test]
fn an_authority_file_that_disowns_the_engine_is_not_taken() {
    let files = Files::new();
    files.copy("old-authority.pem", "trusted.pem");
    let mut source = on_loopback(&files.tls("old", "trusted"));
    files.copy("new-authority.pem", "trusted.pem");
    source.run(|local| local.until(|now| now.credentials_are_stale));
    transfer(&mut source, &mut on_loopback(&files.tls("old", "old-authority")), 1);
}

#[test]
fn a_mistyped_variable_is_named() {
    let mut rank = on_loopback(&vec![
        ("KVFERRY_TLS_PEERNAME", "a".into()),
        ("KVFERRY_SERVICE_HOST", "192.0.2.1".into()),
        ("KVFERRY_PORT", "tcp://192.0.2.1:7000".into()),
    ]);
    let said = warnings_of(&mut rank, "");
    assert!(matches!(&said[..], [it] if it.contains("no KVFERRY_TLS_PEERNAME;")), "{said:?}");
}
