//! Derives a model's cache from its Hugging Face `config.json`.
//!
//! A wrong shape corrupts a cache silently, so nothing here guesses. A default is taken only for
//! the model types that are known to have it, and [`screen`] refuses every field that sounds as
//! if it shapes the cache and that we do not read.

mod attention;
mod compressed;
mod dtypes;
mod families;
mod fields;
mod file;
mod heads;
mod indexers;
mod kv_dtype;
mod layers;
mod recurrent;
mod screen;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::fields::{Fields, Object};
use self::layers::{Kind, Layers};
use super::{Dtype, KvDtype, Model, ModelError, presets};

impl Model {
    /// Describes a [preset](Self::presets), named in any case, or the model of a Hugging Face
    /// `config.json`, given by its path or its folder's. A preset wins over a file or folder of
    /// the same name; write `./name` for those.
    ///
    /// `kv_dtype` is as in [`from_config_json`](Self::from_config_json). Without it, an
    /// `hf_quant_config.json` beside the config is read too.
    ///
    /// # Errors
    /// Fails if there is no such preset or file, if the file is not a regular file of at most
    /// 16 MiB, and as `from_config_json` does.
    pub fn load(
        name_or_path: impl AsRef<Path>,
        kv_dtype: Option<Dtype>,
    ) -> Result<Model, ModelError> {
        let path = name_or_path.as_ref();
        let preset = path.to_str().and_then(|name| presets::find(name, kv_dtype));
        preset.unwrap_or_else(|| {
            let path = file::locate(path)?;
            derive(&file::read(&path)?, kv_dtype, || file::read_quantisation(&path))
        })
    }

    /// Describes the model of a Hugging Face `config.json`, given as text.
    ///
    /// `kv_dtype` replaces the config's element type for K and V, and for MLA's latent. Indexer
    /// keys and recurrent state keep their own.
    ///
    /// # Errors
    /// Fails if the text is not a JSON object, or if the cache's shape cannot be derived from it
    /// with certainty. The error names the field; [`new`](Self::new) describes any cache.
    pub fn from_config_json(text: &str, kv_dtype: Option<Dtype>) -> Result<Model, ModelError> {
        derive(&file::parse(text, Path::new("<text>"))?, kv_dtype, || Ok(None))
    }
}

fn derive(
    config: &Object,
    given: Option<Dtype>,
    quantisation: impl FnOnce() -> Result<Option<Object>, ModelError>,
) -> Result<Model, ModelError> {
    let outer = Fields::outer(config)?;
    let text = outer.language_model()?;
    screen::check(&outer, &text)?;
    let mut kv_dtype = KvDtype::default();
    let choose = || {
        let chosen = match given {
            Some(dtype) => (dtype, KvDtype::GIVEN.into()),
            None => kv_dtype::find((&outer, &text), quantisation()?)?,
        };
        Ok(kv_dtype.0.insert(chosen).0)
    };
    let (count, components) = if text.is(families::DEEPSEEK_V4) {
        compressed::components(&text, choose)?
    } else {
        let layers = Layers::read(&text)?;
        let indexers = indexers::components(&outer, &text, &layers)?;
        let recurrent = recurrent::components(&outer, &text, &layers.of(Kind::Recurrent))?;
        (
            layers.count(),
            [attention::components(&text, &layers, choose)?, indexers, recurrent].concat(),
        )
    };
    let name = if outer.model_type.is_empty() { text.model_type } else { outer.model_type };
    Model::new(name, count, components).map(|model| Model { kv_dtype, ..model })
}
