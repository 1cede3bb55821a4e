//! How an engine's copies share a GPU with the model.

/// With this many blocks, PCIe has as many bytes in flight as it can carry.
const SMS_ACROSS_PCIE: u32 = 8;
/// A copy on the device takes one SM in this many.
const SHARE_ON_THE_DEVICE: u32 = 4;

/// `kvferry::Config` documents these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyOptions {
    /// The most SMs that one kernel takes.
    pub sms: Option<u32>,
    /// Whether dense bytes cross PCIe by the copy engines.
    pub copy_engines: bool,
}

impl CopyOptions {
    /// The most blocks of a launch, each of which runs on one SM.
    pub(crate) fn blocks(self, device_sms: u32, crosses_pcie: bool) -> u32 {
        let usual = if crosses_pcie { SMS_ACROSS_PCIE } else { device_sms / SHARE_ON_THE_DEVICE };
        self.sms.unwrap_or(usual).min(device_sms).max(1)
    }
}
