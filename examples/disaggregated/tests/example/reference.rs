//! Generates with candle-transformers, which shares no model or cache code with the example.

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};

pub fn greedy_tokens(folder: &Path, prompt: &[u32], count: usize) -> Vec<u32> {
    let read = |file| fs::read(folder.join(file)).unwrap();
    let config = serde_json::from_slice::<LlamaConfig>(&read("config.json")).unwrap();
    let (config, cpu) = (config.into_config(false), &Device::Cpu);
    let weights = VarBuilder::from_buffered_safetensors(read("model.safetensors"), DType::F32, cpu);
    let llama = Llama::load(weights.unwrap(), &config).unwrap();
    let mut cache = Cache::new(true, DType::F32, &config, cpu).unwrap();

    let (mut tokens, mut cached) = (prompt.to_vec(), 0);
    for _ in 0..count {
        let input = Tensor::new(&tokens[cached..], cpu).unwrap().unsqueeze(0).unwrap();
        let scores = llama.forward(&input, cached, &mut cache).unwrap().squeeze(0).unwrap();
        cached = tokens.len();
        tokens.push(scores.argmax(0).unwrap().to_scalar().unwrap());
    }
    tokens.split_off(prompt.len())
}
