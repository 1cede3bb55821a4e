//! Element types.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::ModelError;

/// The type of a cached element. kvferry never converts between types.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// 8-bit float with four exponent bits.
    Fp8E4m3,
    /// 8-bit float with five exponent bits.
    Fp8E5m2,
    /// 8-bit integer.
    Int8,
}

impl Dtype {
    /// Bytes in one element.
    pub fn bytes(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Fp8E4m3 | Self::Fp8E5m2 | Self::Int8 => 1,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "fp32",
            Self::F16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Fp8E4m3 => "fp8_e4m3",
            Self::Fp8E5m2 => "fp8_e5m2",
            Self::Int8 => "int8",
        })
    }
}

/// Reads the short names that `Display` writes, and PyTorch's. Plain `fp8` is `fp8_e4m3`.
impl FromStr for Dtype {
    type Err = ModelError;

    fn from_str(text: &str) -> Result<Self, ModelError> {
        match text.trim().to_ascii_lowercase().trim_start_matches("torch.") {
            "fp32" | "f32" | "float32" | "float" => Ok(Self::F32),
            "fp16" | "f16" | "float16" | "half" => Ok(Self::F16),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp8" | "fp8_e4m3" | "float8_e4m3fn" => Ok(Self::Fp8E4m3),
            "fp8_e5m2" | "float8_e5m2" => Ok(Self::Fp8E5m2),
            "int8" | "i8" => Ok(Self::Int8),
            _ => Err(ModelError::Invalid {
                field: "dtype".into(),
                expected: format!("fp32, fp16, bf16, fp8, fp8_e5m2 or int8, not `{text}`"),
            }),
        }
    }
}
