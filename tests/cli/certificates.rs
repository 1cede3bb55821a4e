//! A folder with the files that `tests/certificates` makes.

use std::process::Command;

use tempfile::TempDir;

pub(crate) struct Certificates(TempDir);

impl Certificates {
    pub(crate) fn new() -> Self {
        let (folder, script) = (
            tempfile::tempdir().unwrap(),
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/certificates"),
        );
        assert!(Command::new(script).arg(folder.path()).status().unwrap().success());
        Self(folder)
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Of a certificate, its key, and the authorities to trust.
    pub(crate) fn paths(&self, certificate: &str, authority: &str) -> [String; 3] {
        let names = [(certificate, "pem"), (certificate, "key"), (authority, "pem")];
        names.map(|(name, extension)| self.path(&format!("{name}.{extension}")))
    }

    pub(crate) fn variables(
        &self,
        certificate: &str,
        authority: &str,
    ) -> [(&'static str, String); 3] {
        let [certificate, key, authority] = self.paths(certificate, authority);
        [
            ("KVFERRY_TLS_CERTIFICATE", certificate),
            ("KVFERRY_TLS_KEY", key),
            ("KVFERRY_TLS_AUTHORITY", authority),
        ]
    }
}
