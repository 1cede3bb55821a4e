//! The promise that makes the safe copy functions sound.

/// Shows that some `unsafe` code has taken on M3 for the regions that are made with this value.
///
/// Copies take a shared [`Region`](super::Region) and check only its bounds, so they would let two
/// threads race. Hence a function that makes a region either takes a permit or is `unsafe` itself.
///
/// ```
/// # use kvferry_transports::memory::{Region, RegionPermit};
/// // SAFETY: nothing is copied to or from the region (M3).
/// let region = Region::private(4096, unsafe { RegionPermit::new() });
/// ```
///
/// Safe code cannot make a permit, nor a region without one.
///
/// ```compile_fail,E0133
/// # use kvferry_transports::memory::{Region, RegionPermit};
/// let region = Region::private(4096, RegionPermit::new());
/// ```
///
/// ```compile_fail,E0308
/// # use kvferry_transports::memory::Region;
/// let region = Region::from(vec![0_u8; 4096]);
/// ```
#[derive(Debug, Clone, Copy)]
pub struct RegionPermit(());

impl RegionPermit {
    /// Makes the promise.
    ///
    /// # Safety
    /// All code that gets the permit, or a region made with it, must keep M3. From the start of a
    /// copy, send, put or file transfer to its end, nothing else may touch the bytes that it writes,
    /// or write the bytes that it reads. Its source and its target must not overlap.
    pub unsafe fn new() -> Self {
        Self(())
    }
}
