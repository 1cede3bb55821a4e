//! `memory=cuda`.

use serde_json::json;

use crate::command::{finish, kvferry};
use crate::{real_driver, stand_in};

#[test]
fn device_memory_verifies_with_a_driver_and_is_refused_without_one() {
    let run = || kvferry("run --json --tokens 64 --prefill memory=cuda --decode memory=cuda,tp=2");
    let variables = [("LD_LIBRARY_PATH", &**stand_in::LIBRARY_PATH), ("CUDA_VISIBLE_DEVICES", "0")];
    let expected =
        json!({ "status": "success", "lane": "mapped", "committed_blocks": 4, "verified": true });
    finish(run().envs(variables)).assert_json(0, &expected);
    for (flags, lane) in
        [("--checksums", "staged"), ("--lane packed --copy-engines --gpu-sms 2", "packed")]
    {
        let finished = finish(run().args(flags.split(' ')).envs(variables));
        finished.assert_json(0, &json!({ "lane": lane, "verified": true }));
    }

    // A machine's own driver cannot be hidden, but its devices can.
    let refused = finish(run().env("CUDA_VISIBLE_DEVICES", ""));
    let hidden = real_driver::host_has_driver() && refused.stderr.contains("no CUDA device 0");
    refused
        .assert_error(1, if hidden { "CUDA_VISIBLE_DEVICES" } else { "no usable NVIDIA driver" });
}
