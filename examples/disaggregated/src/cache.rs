//! One request's paged KV cache, kept in a kvferry pool.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use kvferry::{Engine, Layout, OfferStream, Plane, Pool, PoolSpec};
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

/// K and V of the layers that this rank holds.
///
/// It finds elements by the pool's strides, so it serves any layout in which a head's elements lie
/// side by side.
pub struct PagedCache {
    pool: Pool,
    /// The slot of each block of the request.
    block_table: Vec<u32>,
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
        // A server's allocator hands out slots in any order, so ours are not in the prompt's.
        Ok(Self { pool, block_table: (0..slots).rev().collect() })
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
        for (part, tensor) in [("k", &kv.k), ("v", &kv.v)] {
            let plane = self.plane(layer, part)?;
            let (tokens, _, head_dim) = tensor.dims3()?;
            let values = tensor.flatten_all()?.to_vec1::<f32>()?;
            let mut heads = values.chunks(head_dim);
            for (slot, rows) in self.blocks(start..start + tokens as u32) {
                let mut guard = match &mut stream {
                    Some(stream) => stream.write(ATTENTION, slot)?,
                    None => self.pool.write(ATTENTION, slot)?,
                };
                let bytes = guard.plane_mut(layer, part)?;
                for (place, head) in places_of_heads(plane, rows).zip(&mut heads) {
                    bytes[place].copy_from_slice(bytemuck::cast_slice(head));
                }
            }
        }
        Ok(())
    }

    /// Gathers one layer's K and V for the first `tokens` tokens. A paged attention kernel would
    /// read them in place, at [`Pool::address`].
    pub fn read(&self, layer: u32, tokens: u32) -> Result<Kv> {
        let gather = |part| -> Result<Tensor> {
            let plane = self.plane(layer, part)?;
            let mut gathered = Vec::new();
            for (slot, rows) in self.blocks(0..tokens) {
                let guard = self.pool.read(ATTENTION, slot)?;
                let bytes = guard.plane(layer, part)?;
                places_of_heads(plane, rows).for_each(|at| gathered.extend_from_slice(&bytes[at]));
            }
            let shape = [tokens as usize, plane.heads.len(), plane.part.head_dim() as usize];
            Ok(Tensor::from_raw_buffer(&gathered, DType::F32, &shape, &Device::Cpu)?)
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

    fn plane(&self, layer: u32, part: &str) -> Result<&Plane> {
        let found = self.pool.planes().iter().find(|p| p.layer == layer && p.part.name() == part);
        found.with_context(|| format!("this rank holds no `{part}` for layer {layer}"))
    }
}

/// Where each head of each of `rows` lies among one slot's bytes of `plane`.
fn places_of_heads(plane: &Plane, rows: Range<u32>) -> impl Iterator<Item = Range<usize>> {
    rows.flat_map(move |row| {
        (0..plane.heads.len() as u64).map(move |head| {
            let start = u64::from(row) * plane.strides.token + head * plane.strides.head;
            start as usize..(start + plane.part.head_bytes()) as usize
        })
    })
}
