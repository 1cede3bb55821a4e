//! Pools in GPU memory, against the stand-in driver of `tests/cuda`.

mod driver;
#[path = "../../cuda/real_driver.rs"]
mod real_driver;
mod side;
#[path = "../../cuda/stand_in.rs"]
mod stand_in;

mod allocators;
mod anywhere;
mod devices;
mod errors;
mod stalls;

/// Makes a test of each function for each way that needs no CUDA in UCX.
macro_rules! on_gpu_ways {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::rank::on_every_way!(@ $test:
                mapped Mapped, staged Staged, packed Packed, packed_over_tcp PackedOverTcp, built_in_tcp BuiltInTcp);
        }
    )*};
}
use on_gpu_ways;

/// The same for the ways on which the target's own kernels write its slots.
macro_rules! on_scattering_ways {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::rank::on_every_way!(@ $test:
                staged Staged, packed Packed, packed_over_tcp PackedOverTcp, built_in_tcp BuiltInTcp);
        }
    )*};
}
use on_scattering_ways;

/// The same for the packed lane alone.
macro_rules! on_packed_ways {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::rank::on_every_way!(@ $test:
                packed Packed, packed_over_tcp PackedOverTcp, built_in_tcp BuiltInTcp);
        }
    )*};
}
use on_packed_ways;
