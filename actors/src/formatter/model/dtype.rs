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
    /// As a KV dtype, MLA's packed row: an fp8 latent, its scales and a bf16 rope. In a part, one
    /// byte of such a row.
    Fp8DsMla,
    /// As a KV dtype, 4-bit floats with an fp8 scale for each 16. In a part, a pair of such values.
    Nvfp4,
}

impl Dtype {
    /// Bytes in one element.
    pub fn bytes(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Fp8E4m3 | Self::Fp8E5m2 | Self::Int8 | Self::Fp8DsMla | Self::Nvfp4 => 1,
        }
    }

    pub(crate) fn is_packed(self) -> bool {
        matches!(self, Self::Fp8DsMla | Self::Nvfp4)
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
            Self::Fp8DsMla => "fp8_ds_mla",
            Self::Nvfp4 => "nvfp4",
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
            "fp8_ds_mla" => Ok(Self::Fp8DsMla),
            "nvfp4" | "fp4_e2m1" | "float4_e2m1fn_x2" => Ok(Self::Nvfp4),
            _ => Err(ModelError::Invalid {
                field: "dtype".into(),
                expected: format!(
                    "fp32, fp16, bf16, fp8, fp8_e5m2, int8, fp8_ds_mla or nvfp4, not `{text}`"
                ),
            }),
        }
    }
}
