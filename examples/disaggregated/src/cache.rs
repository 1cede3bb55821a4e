//! One request's paged KV cache, kept in a kvferry pool.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use kvferry::{Engine, Layout, OfferStream, Pool, PoolSpec};
use sha2::{Digest, Sha256};

use crate::llama::Kv;

/// The one component of a Llama's cache. Its parts are `k` and `v`.
const ATTENTION: &str = "attention";

/// Names each block by a hash of the prompt up to its end, as a prefix cache does.
pub fn block_keys(prompt: &[u32], block_tokens: u32) -> impl Iterator<Item = [u8; 32]> {
    prompt.chunks(block_tokens as usize).scan(Sha256::new(), |prefix, block| {
        block.iter().for_each(|token| prefix.update(token.to_le_bytes()));
        Some(prefix.clone().finalize().into())
    })
}

/// K and V of the layers that this rank holds, in any layout.
pub struct PagedCache {
    pool: Pool,
    /// The slot of each block of the request.
    block_table: Vec<u32>,
    head_dim: usize,
}

impl PagedCache {
    /// Makes room for `tokens` tokens.
    pub fn allocate(
        engine: &Engine,
        tokens: u32,
        block_tokens: u32,
        layout: Layout,
    ) -> Result<Self> {
        let slots = tokens.div_ceil(block_tokens);
        let pool = engine.allocate(&PoolSpec::new(slots, block_tokens).layout(layout))?;
        let head_dim = pool.planes()[0].part.head_dim() as usize;
        // A server's allocator hands out slots in any order, so ours are not in the prompt's.
        Ok(Self { pool, block_table: (0..slots).rev().collect(), head_dim })
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The slots that hold the first `tokens` tokens.
    pub fn slots(&self, tokens: u32) -> impl Iterator<Item = u32> {
        self.blocks(0..tokens).map(|(slot, _)| slot)
    }

    /// Stores one layer's K and V for the tokens from `start` on. Slots that are on offer are
    /// pinned, and can be written only through their `stream`.
    pub fn write(
        &self,
        layer: u32,
        start: u32,
        kv: &Kv,
        mut stream: Option<&mut OfferStream>,
    ) -> Result<()> {
        let mut done = 0;
        for (slot, rows) in self.blocks(start..start + kv.k.dim(0)? as u32) {
            let mut guard = match &mut stream {
                Some(stream) => stream.write(ATTENTION, slot)?,
                None => self.pool.write(ATTENTION, slot)?,
            };
            for (part, tensor) in [("k", &kv.k), ("v", &kv.v)] {
                let values = tensor.narrow(0, done, rows.len())?.flatten_all()?.to_vec1::<f32>()?;
                guard.write_rows(layer, part, rows.clone(), bytemuck::cast_slice(&values))?;
            }
            done += rows.len();
        }
        Ok(())
    }

    /// Gathers one layer's K and V for the first `tokens` tokens. A paged attention kernel would
    /// read them in place, at [`Pool::address`].
    pub fn read(&self, layer: u32, tokens: u32) -> Result<Kv> {
        let gather = |part| -> Result<Tensor> {
            let mut bytes = Vec::new();
            for (slot, rows) in self.blocks(0..tokens) {
                bytes.extend(self.pool.read(ATTENTION, slot)?.read_rows(layer, part, rows)?);
            }
            let shape = [bytes.len() / size_of::<f32>()];
            let values = Tensor::from_raw_buffer(&bytes, DType::F32, &shape, &Device::Cpu)?;
            Ok(values.reshape((tokens as usize, (), self.head_dim))?)
        };
        Ok(Kv { k: gather("k")?, v: gather("v")? })
    }

    /// Wipes every block.
    pub fn zero(&self) -> Result<()> {
        for &slot in &self.block_table {
            let mut guard = self.pool.write(ATTENTION, slot)?;
            for plane in self.pool.planes() {
                guard.plane_mut(plane.layer, plane.part.name())?.fill(0);
            }
        }
        Ok(())
    }

    /// For each block that `tokens` touch, its slot and their rows in it.
    fn blocks(&self, tokens: Range<u32>) -> impl Iterator<Item = (u32, Range<u32>)> {
        let size = self.pool.block_tokens();
        (tokens.start / size..tokens.end.div_ceil(size)).map(move |block| {
            let first = block * size;
            let rows = tokens.start.saturating_sub(first)..size.min(tokens.end - first);
            (self.block_table[block as usize], rows)
        })
    }
}
