//! Takes system calls away from a rank, as a container's profile might.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::process::SOCKET_VARIABLE;

/// Offsets in `seccomp_data`.
const CALL: u32 = 0;
const FIRST_ARGUMENT: u32 = 16;

/// Makes both calls fail in every thread of this process, except on the socket to the test.
pub(crate) fn deny(calls: [libc::c_long; 2]) {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let skip_if = |value, equal, other| step(BPF_JMP | BPF_JEQ | BPF_K, value, equal, other);
    let mut steps = [
        load(FIRST_ARGUMENT),
        skip_if(std::env::var(SOCKET_VARIABLE).unwrap().parse().unwrap(), 4, 0),
        load(CALL),
        skip_if(calls[0] as u32, 1, 0),
        skip_if(calls[1] as u32, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, all_threads) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which outlives the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, all_threads, &program) }, 0);
}
