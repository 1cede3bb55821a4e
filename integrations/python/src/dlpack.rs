//! Reads and makes DLPack capsules, as `dlpack.h` 1.x and the Python array API define them.

use std::ffi::{CStr, c_void};
use std::ptr;

use kvferry::Dtype;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::errors::PoolError;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
const READ_ONLY: u64 = 1;
const IS_A_COPY: u64 = 2;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED_HOST: i32 = 3;

const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;

#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DlManagedTensorVersioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: DlTensor,
}

/// Where a tensor's elements are.
#[derive(Clone)]
pub(crate) struct View {
    /// The first element's address, with its provenance exposed.
    pub(crate) address: usize,
    pub(crate) device: Option<u32>,
    /// DLPack's code and the bits of an element.
    pub(crate) dtype: (u8, u32),
    pub(crate) shape: Vec<i64>,
    /// These count elements.
    pub(crate) strides: Vec<i64>,
}

impl View {
    /// Integers stand in for any type of their size, since NumPy has no bfloat16 or 8-bit floats.
    pub(crate) fn can_hold(&self, dtype: Dtype) -> bool {
        let ((code, bits), wanted) = (self.dtype, code_of(dtype));
        bits == wanted.1 && [wanted.0, SIGNED, UNSIGNED].contains(&code)
    }

    pub(crate) fn dlpack_device(&self) -> (i32, i32) {
        self.device.map_or((CPU, 0), |ordinal| (CUDA, ordinal as i32))
    }
}

/// DLPack's code and bits for an unsigned byte.
pub(crate) const BYTE: (u8, u32) = (1, 8);

pub(crate) fn code_of(dtype: Dtype) -> (u8, u32) {
    let code = match dtype {
        Dtype::F32 | Dtype::F16 => 2,
        Dtype::Bf16 => 4,
        Dtype::Fp8E4m3 => 10,
        Dtype::Fp8E5m2 => 12,
        Dtype::Fp8DsMla | Dtype::Nvfp4 => UNSIGNED,
        _ => SIGNED,
    };
    (code, 8 * dtype.bytes())
}

/// Returns a writable tensor's view, and the capsule that keeps it valid. The capsule is never
/// marked as used, so dropping it calls the producer's deleter.
pub(crate) fn import(tensor: &Bound<'_, PyAny>) -> PyResult<(View, Py<PyAny>)> {
    let capsule = capsule_of(tensor)?;
    let named = |name: &CStr| {
        // SAFETY: both calls take any object, and the second is made only for a capsule of this name.
        unsafe {
            let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
            is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        }
    };
    // SAFETY: by DLPack's rules, a capsule of either name points to that struct for as long as it
    // lives. Every version starts with its number, and the unversioned struct with its tensor.
    let raw = unsafe {
        match (named(VERSIONED), named(UNVERSIONED)) {
            (Some(managed), _) if *managed.cast::<u32>() == 1 => {
                let managed = managed.cast::<DlManagedTensorVersioned>();
                if (*managed).flags & (READ_ONLY | IS_A_COPY) != 0 {
                    return Err(PoolError::new_err("a tensor is read-only; pass a writable one"));
                }
                &(*managed).tensor
            }
            (_, Some(managed)) => &*managed.cast::<DlTensor>(),
            _ => return Err(PoolError::new_err("a tensor gave no capsule of DLPack 0 or 1")),
        }
    };
    let device = match raw.device {
        [CPU | PINNED_HOST, _] => None,
        [CUDA, ordinal] => Some(ordinal as u32),
        _ => {
            return Err(PoolError::new_err("a tensor is neither on the host nor on a CUDA device"));
        }
    };
    // SAFETY: by DLPack's rules, each of these lists has `ndim` items, unless it is null.
    let list = |items: *const i64| unsafe {
        (!items.is_null()).then(|| std::slice::from_raw_parts(items, raw.ndim as usize).to_vec())
    };
    let shape = list(raw.shape).unwrap_or_default();
    let dense = || (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
    let view = View {
        address: raw.data.expose_provenance() + raw.byte_offset as usize,
        device,
        dtype: (raw.code, u32::from(raw.bits) * u32::from(raw.lanes)),
        strides: list(raw.strides).unwrap_or_else(dense),
        shape,
    };
    Ok((view, capsule.unbind()))
}

fn capsule_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = tensor.py();
    let refused = |error: PyErr| {
        PoolError::new_err(format!("a tensor cannot be shared through DLPack: {error}"))
    };
    let (kind, _): (i32, i32) =
        tensor.call_method0("__dlpack_device__").map_err(refused)?.extract()?;
    // Stream -1 asks for no synchronisation, since callers order their work with events.
    let options = if kind == CUDA { [("stream", -1)].into_py_dict(py)? } else { PyDict::new(py) };
    let versioned = options.copy()?;
    versioned.set_item("max_version", (1, 1))?;
    match tensor.call_method("__dlpack__", (), Some(&versioned)) {
        // The standard prescribes this second call, for producers that predate versions.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            tensor.call_method("__dlpack__", (), Some(&options))
        }
        result => result,
    }
    .map_err(refused)
}

#[repr(C)]
struct Exported<O> {
    managed: DlManagedTensorVersioned,
    view: View,
    owner: O,
}

/// Makes a capsule of `view`, whose memory `owner` keeps valid.
pub(crate) fn export<O: Send + 'static>(
    py: Python<'_>,
    view: View,
    owner: O,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn delete<O>(managed: *mut DlManagedTensorVersioned) {
        // SAFETY: DLPack calls the deleter once, with the pointer that `export` took from this box.
        drop(unsafe { Box::from_raw(managed.cast::<Exported<O>>()) });
    }
    unsafe extern "C" fn drop_capsule<O>(capsule: *mut ffi::PyObject) {
        // SAFETY: by DLPack's rules, a consumer renames the capsule when it takes the tensor over.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) != 0 {
                delete::<O>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
            }
        }
    }
    let tensor = DlTensor {
        data: ptr::with_exposed_provenance_mut(view.address),
        device: view.dlpack_device().into(),
        ndim: view.shape.len() as i32,
        code: view.dtype.0,
        bits: view.dtype.1 as u8,
        lanes: 1,
        shape: view.shape.as_ptr(),
        strides: view.strides.as_ptr(),
        byte_offset: 0,
    };
    let (version, context, deleter) = ([1, 1], ptr::null_mut(), delete::<O>);
    let managed = DlManagedTensorVersioned { version, context, deleter, flags: 0, tensor };
    let exported = Box::into_raw(Box::new(Exported { managed, view, owner }));
    // SAFETY: the pointer is not null, the name is static, and the call returns a new reference.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(exported.cast(), VERSIONED.as_ptr(), Some(drop_capsule::<O>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}
