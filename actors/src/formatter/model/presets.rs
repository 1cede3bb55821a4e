//! Well-known models by name. Each equals what its published `config.json` gives.

use super::shapes::{self, GatedDeltaNet, Heads, Mamba2};
use super::{Component, Dtype, KvDtype, Model, ModelError, Retention};

type Components = Result<Vec<Component>, ModelError>;

struct Preset {
    name: &'static str,
    model_type: &'static str,
    layers: u32,
    /// Takes the layer count and the KV dtype.
    components: fn(u32, Dtype) -> Components,
}

const PRESETS: &[Preset] = &[
    Preset { name: "tiny", model_type: "tiny", layers: 2, components: dense::<2, 2> },
    Preset { name: "qwen3-0.6b", model_type: "qwen3", layers: 28, components: dense::<8, 128> },
    Preset {
        name: "qwen3-30b-a3b",
        model_type: "qwen3_moe",
        layers: 48,
        components: dense::<4, 128>,
    },
    Preset { name: "qwen3-vl-2b", model_type: "qwen3_vl", layers: 28, components: dense::<8, 128> },
    Preset { name: "qwen3.5-35b-a3b", model_type: "qwen3_5_moe", layers: 40, components: qwen3_5 },
    Preset { name: "llama-3.1-8b", model_type: "llama", layers: 32, components: dense::<8, 128> },
    Preset { name: "llama-3.1-70b", model_type: "llama", layers: 80, components: dense::<8, 128> },
    Preset { name: "deepseek-v3", model_type: "deepseek_v3", layers: 61, components: deepseek_v3 },
    Preset {
        name: "deepseek-v3.2",
        model_type: "deepseek_v32",
        layers: 61,
        components: deepseek_v3_2,
    },
    Preset { name: "gpt-oss-20b", model_type: "gpt_oss", layers: 24, components: gpt_oss },
    Preset { name: "nemotron-3-nano", model_type: "nemotron_h", layers: 52, components: nemotron },
];

impl Model {
    /// The names that [`load`](Self::load) knows without a `config.json`.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|preset| preset.name)
    }
}

pub(super) fn find(name: &str, kv_dtype: Option<Dtype>) -> Option<Result<Model, ModelError>> {
    let preset = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name))?;
    let given = kv_dtype.map(|dtype| (dtype, KvDtype::GIVEN));
    let (dtype, source) = given.unwrap_or((Dtype::Bf16, "the preset's default"));
    let kv_dtype = KvDtype(Some((dtype, source.into())));
    let model = |components| Model::new(preset.model_type, preset.layers, components);
    Some(
        (preset.components)(preset.layers, dtype)
            .and_then(model)
            .map(|it| Model { kv_dtype, ..it }),
    )
}

fn dense<const KV_HEADS: u32, const HEAD_DIM: u32>(layers: u32, kv: Dtype) -> Components {
    Ok(vec![Heads::new(KV_HEADS, HEAD_DIM).attention((0..layers).collect(), kv)?])
}

fn deepseek_v3(layers: u32, kv: Dtype) -> Components {
    Ok(vec![shapes::mla((0..layers).collect(), [512, 64], kv)?])
}

fn deepseek_v3_2(layers: u32, kv: Dtype) -> Components {
    let mut components = deepseek_v3(layers, kv)?;
    components.push(shapes::indexer(Retention::Paged, (0..layers).collect(), 128));
    Ok(components)
}

fn gpt_oss(layers: u32, kv: Dtype) -> Components {
    let (sliding, full) = (0..layers).partition(|layer| layer % 2 == 0);
    let (heads, window) = (Heads::new(8, 64), Retention::Window { tokens: 128 });
    Ok(vec![heads.attention(full, kv)?, heads.component("window", window, sliding, kv)?])
}

fn qwen3_5(layers: u32, kv: Dtype) -> Components {
    let (full, linear): (Vec<_>, _) = (0..layers).partition(|layer| layer % 4 == 3);
    let net = GatedDeltaNet { key_heads: 16, key_dim: 128, value_heads: 32, value_dim: 128 };
    Ok(vec![
        Heads::new(2, 256).attention(full, kv)?,
        net.state(&linear, Dtype::F32),
        net.conv(&linear, 3, Dtype::Bf16),
    ])
}

fn nemotron(_layers: u32, kv: Dtype) -> Components {
    let layers =
        [0, 2, 4, 7, 9, 11, 14, 16, 18, 21, 23, 25, 28, 30, 32, 35, 37, 39, 41, 44, 46, 48, 50];
    let mamba = Mamba2 { heads: 64, head_dim: 64, groups: 8, state_size: 128 };
    Ok(vec![
        Heads::new(2, 128).attention(vec![5, 12, 19, 26, 33, 42], kv)?,
        mamba.state(&layers, Dtype::F32),
        mamba.conv(&layers, 3, Dtype::Bf16),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_preset_has_its_models_sizes() {
        let expected = [
            ("tiny", 32, 0),
            ("qwen3-0.6b", 114_688, 0),
            ("qwen3-30b-a3b", 98_304, 0),
            ("qwen3-vl-2b", 114_688, 0),
            ("qwen3.5-35b-a3b", 20_480, 64_389_120),
            ("llama-3.1-8b", 131_072, 0),
            ("llama-3.1-70b", 327_680, 0),
            ("deepseek-v3", 70_272, 0),
            ("deepseek-v3.2", 78_324, 0),
            ("gpt-oss-20b", 24_576, 3_145_728),
            ("nemotron-3-nano", 6_144, 49_082_368),
        ];
        let sizes = Model::presets().map(|name| {
            let model = Model::load(name, None).unwrap();
            (name, model.bytes_per_token(), model.state_bytes())
        });
        assert_eq!(sizes.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn packed_dtypes_count_their_scales() {
        let bytes = |name, dtype| Model::load(name, Some(dtype)).map(|it| it.bytes_per_token());
        assert_eq!(bytes("deepseek-v3.2", Dtype::Fp8DsMla).unwrap(), 61 * (656 + 132));
        assert_eq!(bytes("deepseek-v3", Dtype::Nvfp4).unwrap(), 61 * (288 + 36));
        assert_eq!(bytes("llama-3.1-8b", Dtype::Nvfp4).unwrap(), 32 * 2 * 8 * (64 + 8));
        assert!(bytes("llama-3.1-8b", Dtype::Fp8DsMla).unwrap_err().to_string().contains("MLA"));
        assert!(bytes("tiny", Dtype::Nvfp4).unwrap_err().to_string().contains("groups of 16"));
    }

    #[test]
    fn names_ignore_case() {
        assert_eq!(Model::load("Qwen3-0.6B", None).unwrap().name(), "qwen3");
    }

    #[test]
    fn a_kv_dtype_leaves_indexers_and_recurrent_state_alone() {
        let sizes = |name| {
            let model = Model::load(name, Some(Dtype::Fp8E4m3)).unwrap();
            (model.bytes_per_token(), model.state_bytes())
        };
        assert_eq!(sizes("deepseek-v3.2"), (61 * (576 + 132), 0));
        assert_eq!(sizes("gpt-oss-20b"), (12_288, 1_572_864));
        assert_eq!(sizes("qwen3.5-35b-a3b"), (10_240, 64_389_120));
        assert_eq!(sizes("nemotron-3-nano"), (3_072, 49_082_368));
    }
}
