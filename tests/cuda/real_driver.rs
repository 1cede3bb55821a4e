//! Looks for NVIDIA's own driver.

/// Whether this machine has a real one, which a process without the stand-in then finds.
pub(crate) fn host_has_driver() -> bool {
    // SAFETY: the driver's initialisers are sound to run.
    !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null()
}
