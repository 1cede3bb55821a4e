//! Finds a model's folder, and downloads it from the Hugging Face hub if need be.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::checkpoint::FILES;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

/// `model` itself if it is a folder, and otherwise a copy of the hub's model of that name.
pub fn folder_of(model: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.into());
    }
    let name = model.to_str().filter(|name| is_hub_name(name)).with_context(|| {
        format!("there is no folder {}; give a folder, or a hub's owner/name", model.display())
    })?;
    let home = hub_home()?;
    let folder = home.join("assets/kvferry").join(name.replace('/', "--"));
    if !FILES.iter().all(|file| folder.join(file).is_file()) {
        download_missing(name, &home, &folder).with_context(|| {
            format!("{name} is no folder, and cannot be downloaded (check it, or give a folder)")
        })?;
    }
    Ok(folder)
}

fn download_missing(name: &str, home: &Path, folder: &Path) -> Result<()> {
    let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ensure!(!["1", "true", "yes", "on"].contains(&&*offline), "HF_HUB_OFFLINE is set");
    let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
    let agent = agent()?;

    // Ranks that another launcher started all get here at once.
    let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
    let lock =
        lock.with_context(|| format!("cannot write to {}; set HF_HOME", folder.display()))?;
    lock.lock()?;
    for file in FILES.into_iter().filter(|file| !folder.join(file).is_file()) {
        let url = format!("{}/{name}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        eprintln!("downloading {url}");
        let mut request = agent.get(&url);
        if let Some(token) = &token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        // Only a whole file gets its real name.
        let unfinished = folder.join("unfinished");
        io::copy(&mut request.call()?.into_body().into_reader(), &mut File::create(&unfinished)?)?;
        fs::rename(unfinished, folder.join(file))?;
    }
    Ok(())
}

fn agent() -> Result<Agent> {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|seconds| seconds.parse());
    let seconds = seconds.transpose().context("HF_HUB_DOWNLOAD_TIMEOUT must be whole seconds")?;
    let timeout = Some(Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()));
    #[expect(deprecated, reason = "its successor, aws-lc, is a far larger C library to build")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(cryptography.into())
        .root_certs(RootCerts::PlatformVerifier);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(timeout)
        .timeout_per_read(timeout);
    Ok(config.build().into())
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}

fn hub_home() -> Result<PathBuf> {
    let path = |name| variable(name).map(PathBuf::from);
    let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
    home.context("there is no home folder to keep the model in; set HF_HOME")
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
