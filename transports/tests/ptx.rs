//! Compiles the GPU kernel with NVRTC, which needs neither a GPU nor a driver.

use std::ffi::{CStr, CString};
use std::{env, fs};

use cudarc::nvrtc::{result as nvrtc, sys};

const SOURCE: &str = include_str!("../src/cuda/copy.cu");
const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/copy.ptx");

#[test]
fn the_kernel_compiles_for_ampere_and_hopper() {
    for architecture in [80, 90] {
        let cubin = Program::compile(&format!("sm_{architecture}")).cubin();
        assert!(cubin.starts_with(b"\x7fELF"));
        // A cubin names its architecture in the low byte of the ELF header's flags.
        assert_eq!(cubin[48], architecture);
        let code = b".text.kvferry_copy\0";
        assert!(cubin.windows(code.len()).any(|name| name == code));
    }
}

#[test]
fn the_shipped_ptx_is_what_the_source_gives() {
    let ptx = Program::compile("compute_70").ptx();
    if env::var_os("KVFERRY_TEST_WRITE_PTX").is_some() {
        fs::write(SHIPPED, &ptx).unwrap();
    }
    assert!(fs::read_to_string(SHIPPED).unwrap() == ptx, "copy.ptx is stale: run scripts/ptx");
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn compile(architecture: &str) -> Self {
        assert_eq!(version(), Some((12, 0)), "this needs NVRTC 12.0: run it through scripts/test");
        let source = CString::new(SOURCE).unwrap();
        let program = Self(nvrtc::create_program(&source, None).unwrap());
        let options = [format!("--gpu-architecture={architecture}")];
        // SAFETY: the program and its source are live, and a log ends in NUL.
        unsafe {
            let compiled = nvrtc::compile_program(program.0, &options);
            let log = nvrtc::get_program_log(program.0).unwrap();
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
            assert!(compiled.is_ok() && log.is_empty(), "{architecture}: {compiled:?}\n{log}");
        }
        program
    }

    fn ptx(&self) -> String {
        // SAFETY: the program is live and compiled, and PTX ends in NUL.
        unsafe {
            let ptx = nvrtc::get_ptx(self.0).unwrap();
            CStr::from_ptr(ptx.as_ptr()).to_str().unwrap().into()
        }
    }

    fn cubin(&self) -> Vec<u8> {
        let mut len = 0;
        // SAFETY: the program is live and compiled, and the buffer is as long as NVRTC asks.
        unsafe {
            sys::nvrtcGetCUBINSize(self.0, &raw mut len).result().unwrap();
            let mut cubin = vec![0_u8; len];
            sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()).result().unwrap();
            cubin
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

/// `None` if there is no NVRTC to load.
fn version() -> Option<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: NVRTC's initialisers are sound to run, and the call writes only the two numbers.
    let found = unsafe {
        sys::is_culib_present()
            && sys::nvrtcVersion(&raw mut major, &raw mut minor).result().is_ok()
    };
    found.then_some((major, minor))
}
