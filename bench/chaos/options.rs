//! What a run covers: its ways and its kinds of fault.

use kvferry::{Config, Lane, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;

/// A transport and a lane, on one host or between two.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Way {
    Mapped,
    Packed,
    Put,
    Read,
    Staged,
    /// Between pools on the stand-in driver's device.
    StagedGpu,
    Auto,
    /// UCX's TCP on the loopback device, where it has faults that it does not have between hosts.
    PackedLo,
    PutLo,
    PackedTcp,
    PutTcp,
    StagedTcp,
    BuiltInTcp,
    /// Default settings between two hosts that have no RDMA.
    AutoTcp,
}

impl Way {
    pub(crate) const ALL: [Self; 14] = [
        Self::Mapped,
        Self::Packed,
        Self::Put,
        Self::Read,
        Self::Staged,
        Self::StagedGpu,
        Self::Auto,
        Self::PackedLo,
        Self::PutLo,
        Self::PackedTcp,
        Self::PutTcp,
        Self::StagedTcp,
        Self::BuiltInTcp,
        Self::AutoTcp,
    ];

    pub(crate) fn crosses_hosts(self) -> bool {
        matches!(
            self,
            Self::PackedTcp | Self::PutTcp | Self::StagedTcp | Self::BuiltInTcp | Self::AutoTcp
        )
    }

    pub(crate) fn device(self) -> Option<u32> {
        (self == Self::StagedGpu).then_some(0)
    }

    pub(crate) fn is_over_tcp(self) -> bool {
        self.crosses_hosts() || matches!(self, Self::PackedLo | Self::PutLo)
    }

    /// Whether the engine has to use [`Way::path`], and may not fall back.
    pub(crate) fn is_forced(self) -> bool {
        !matches!(self, Self::Auto | Self::AutoTcp)
    }

    pub(crate) fn path(self) -> (Transport, Lane) {
        match self {
            Self::Mapped | Self::Auto => (Transport::Ucx, Lane::Mapped),
            Self::Put | Self::PutLo | Self::PutTcp => (Transport::Ucx, Lane::Put),
            Self::Read => (Transport::Ucx, Lane::Read),
            Self::Staged | Self::StagedGpu | Self::StagedTcp => (Transport::Ucx, Lane::Staged),
            Self::Packed | Self::PackedLo | Self::PackedTcp => (Transport::Ucx, Lane::Packed),
            Self::BuiltInTcp | Self::AutoTcp => (Transport::Tcp, Lane::Packed),
        }
    }

    pub(crate) fn configure(self, config: Config) -> Config {
        let (transport, lane) = self.path();
        if self.is_forced() { config.transport(transport).lane(lane) } else { config }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Fault {
    /// A rank gets SIGKILL, and another replaces it.
    Kill,
    /// A rank gets SIGSTOP, and later SIGCONT.
    Stop,
    /// A rank shuts its engine down under load, and another replaces it.
    Shutdown,
    /// The link between two hosts loses every packet for a while.
    Cut,
    /// Some of a rank's TCP connections are reset.
    Reset,
    /// Transfers are cancelled, refused or given little time.
    Cancel,
    /// The handles of running transfers are dropped.
    Drop,
    /// Pools are made, used and dropped.
    Pools,
    /// Requests share a few ids.
    Reuse,
    /// Requests are aborted or renewed, at either end.
    Abort,
}

impl Fault {
    const ALL: [Self; 10] = [
        Self::Kill,
        Self::Stop,
        Self::Shutdown,
        Self::Cut,
        Self::Reset,
        Self::Cancel,
        Self::Drop,
        Self::Pools,
        Self::Reuse,
        Self::Abort,
    ];
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Chaos { seconds: u64 },
    Pools { count: u64 },
    Contacts { count: u64 },
    Transfers { count: u64 },
}

#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    pub(crate) seed: u64,
    pub(crate) ways: Vec<Way>,
    pub(crate) faults: Vec<Fault>,
    /// Whether the other ways run on after one has had a finding.
    pub(crate) keep_going: bool,
}

impl Options {
    pub(crate) fn parse(mut words: impl Iterator<Item = String>) -> Result<Self> {
        let (mut ways, mut faults, mut keep_going) = (None, Fault::ALL.to_vec(), false);
        let (mut mode, mut numbers) = (None, Vec::new());
        while let Some(word) = words.next() {
            match word.as_str() {
                "--ways" => ways = Some(list(words.next())?),
                "--faults" => faults = list(words.next())?,
                "--without" => {
                    let unwanted = list(words.next())?;
                    faults.retain(|fault| !unwanted.contains(fault));
                }
                "--keep-going" => keep_going = true,
                "pools" | "contacts" | "transfers" if mode.is_none() => mode = Some(word),
                _ => numbers.push(word.parse().map_err(|_| format!("`{word}` is not known"))?),
            }
        }
        let size = numbers.first().copied();
        ensure!(numbers.len() <= 2, "there are more numbers than a length and a seed");
        ensure!(size.is_none_or(|size| size >= 10), "ask for 10 or more");
        let (mode, usual) = match mode.as_deref() {
            None => (Mode::Chaos { seconds: size.unwrap_or(180) }, &Way::ALL[..]),
            Some("pools") => (Mode::Pools { count: size.unwrap_or(10_000) }, &CHURN_WAYS[..]),
            Some("transfers") => (Mode::Transfers { count: size.unwrap_or(300) }, &CHURN_WAYS[..]),
            Some(_) => (Mode::Contacts { count: size.unwrap_or(1000) }, &CHURN_WAYS[..]),
        };
        let seed = numbers.get(1).copied().unwrap_or_else(|| fastrand::u32(..).into());
        Ok(Self { mode, seed, ways: ways.unwrap_or(usual.to_vec()), faults, keep_going })
    }
}

const CHURN_WAYS: [Way; 4] = [Way::Auto, Way::PackedLo, Way::PutLo, Way::PackedTcp];

/// The name that a way or a fault has on the command line.
pub(crate) fn name(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

fn list<T: DeserializeOwned>(names: Option<String>) -> Result<Vec<T>> {
    let names = names.ok_or("a list of names, separated by commas, is missing")?;
    names.split(',').map(|name| Ok(serde_json::from_value(name.into())?)).collect()
}
