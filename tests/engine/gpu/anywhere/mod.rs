//! Tests that need none of the stand-in's controls. With `KVFERRY_TEST_GPU=real` they use the
//! machine's own driver, and need no file but this program.

mod events;
mod shapes;
mod store;
mod transfers;

use super::side::Side;
use crate::rank::Way;

fn side(way: Way) -> Side {
    let real_driver = std::env::var("KVFERRY_TEST_GPU").is_ok_and(|choice| {
        assert_eq!(choice, "real", "KVFERRY_TEST_GPU is either `real` or unset");
        true
    });
    Side { real_driver, ..Side::new(way) }
}
