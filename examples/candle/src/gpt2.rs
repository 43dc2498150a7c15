//! One rank's share of GPT-2: some attention heads, some hidden units and some of the vocabulary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::LayerNorm;
use candle_nn::kv_cache::ConcatKvCache;
use ringops::Ring;

use crate::collectives::{all_gather, all_reduce};

#[derive(serde::Deserialize)]
pub struct Config {
    pub n_positions: usize,
    pub eos_token_id: u32,
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    vocab_size: usize,
    layer_norm_epsilon: f64,
}

/// The weights' file, as one rank reads it.
struct Checkpoint<'a> {
    file: MmapedSafetensors,
    config: &'a Config,
    ring: &'a Ring<'a>,
}

impl Checkpoint<'_> {
    fn whole(&self, name: &str) -> Result<Tensor> {
        // Some checkpoints have this prefix, and some do not.
        let load = |name: &str| self.file.load(name, &Device::Cpu);
        Ok(load(&format!("transformer.{name}")).or_else(|_| load(name))?.to_dtype(DType::F32)?)
    }

    /// This rank's equal share of `whole` along `axis`, with zeros past the end.
    fn share(&self, whole: &Tensor, axis: usize) -> Result<Tensor> {
        let (len, ring) = (whole.dim(axis)?, self.ring);
        let part = len.div_ceil(ring.size());
        let start = len.min(part * ring.rank());
        let own = whole.narrow(axis, start, part.min(len - start))?.force_contiguous()?;
        Ok(own.pad_with_zeros(axis, 0, part - own.dim(axis)?)?)
    }

    fn norm(&self, name: &str) -> Result<LayerNorm> {
        let (weight, bias) = (self.whole(&format!("{name}.weight"))?, self.whole(&format!("{name}.bias"))?);
        Ok(LayerNorm::new(weight, bias, self.config.layer_norm_epsilon))
    }

    /// A layer whose output is `parts` tensors side by side, each of which is shared out.
    fn columns(&self, name: &str, parts: usize) -> Result<Columns> {
        let share = |kind| {
            let whole = self.whole(&format!("{name}.{kind}"))?;
            let width = whole.dim(whole.rank() - 1)? / parts;
            anyhow::Ok(self.share(&whole.reshape(((), parts, width))?, 2)?.flatten_from(1)?)
        };
        Ok(Columns { weight: share("weight")?, bias: share("bias")? })
    }

    fn rows(&self, name: &str) -> Result<Rows> {
        let weight = self.share(&self.whole(&format!("{name}.weight"))?, 0)?;
        Ok(Rows { weight, bias: self.whole(&format!("{name}.bias"))? })
    }
}

/// A linear layer that takes the whole input and gives a share of the output.
struct Columns {
    weight: Tensor,
    bias: Tensor,
}

impl Columns {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

/// A linear layer that takes a share of the input and gives the whole output.
struct Rows {
    weight: Tensor,
    bias: Tensor,
}

impl Rows {
    fn forward(&self, ring: &Ring<'_>, x: &Tensor) -> Result<Tensor> {
        Ok(all_reduce(ring, x.matmul(&self.weight)?)?.broadcast_add(&self.bias)?)
    }
}

struct Block {
    head_size: usize,
    attention_norm: LayerNorm,
    attention_in: Columns,
    attention_out: Rows,
    past: ConcatKvCache,
    mlp_norm: LayerNorm,
    mlp_in: Columns,
    mlp_out: Rows,
}

impl Block {
    fn load(checkpoint: &Checkpoint<'_>, layer: usize) -> Result<Self> {
        let name = |part| format!("h.{layer}.{part}");
        Ok(Self {
            head_size: checkpoint.config.n_embd / checkpoint.config.n_head,
            attention_norm: checkpoint.norm(&name("ln_1"))?,
            attention_in: checkpoint.columns(&name("attn.c_attn"), 3)?,
            attention_out: checkpoint.rows(&name("attn.c_proj"))?,
            past: ConcatKvCache::new(1),
            mlp_norm: checkpoint.norm(&name("ln_2"))?,
            mlp_in: checkpoint.columns(&name("mlp.c_fc"), 1)?,
            mlp_out: checkpoint.rows(&name("mlp.c_proj"))?,
        })
    }

    fn forward(&mut self, ring: &Ring<'_>, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let heads = self.attend(&self.attention_in.forward(&self.attention_norm.forward(x)?)?, mask)?;
        let x = (x + self.attention_out.forward(ring, &heads)?)?;
        let hidden = self.mlp_in.forward(&self.mlp_norm.forward(&x)?)?.gelu()?;
        Ok((x + self.mlp_out.forward(ring, &hidden)?)?)
    }

    /// Runs this rank's heads on their queries, keys and values.
    fn attend(&mut self, projected: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let projected = projected.reshape((projected.dim(0)?, 3, (), self.head_size))?;
        let by_head = |part| projected.get_on_dim(1, part)?.transpose(0, 1)?.contiguous();
        let (keys, values) = self.past.append(&by_head(1)?, &by_head(2)?)?;
        let scores = (by_head(0)?.matmul(&keys.t()?)? / (self.head_size as f64).sqrt())?;
        let weights = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(mask)?)?;
        Ok(weights.matmul(&values)?.transpose(0, 1)?.flatten_from(1)?)
    }
}

pub struct Gpt2<'rt> {
    pub config: Config,
    ring: Ring<'rt>,
    /// This rank's rows of the embedding, which is also the last layer.
    words: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    tokens_seen: usize,
}

impl<'rt> Gpt2<'rt> {
    pub fn load(folder: &Path, ring: Ring<'rt>) -> Result<Self> {
        let config: Config =
            serde_json::from_slice(&fs::read(folder.join("config.json")).context("config.json")?)
                .context("config.json is not GPT-2's")?;
        let (heads, ranks) = (config.n_head, ring.size());
        ensure!(
            heads > 0 && heads.is_multiple_of(ranks),
            "{ranks} ranks cannot share {heads} attention heads"
        );
        // SAFETY: nothing is expected to change the file while it is read.
        let file = unsafe { MmapedSafetensors::new(folder.join("model.safetensors")) }?;
        let checkpoint = Checkpoint { file, config: &config, ring: &ring };
        Ok(Self {
            words: checkpoint.share(&checkpoint.whole("wte.weight")?, 0)?,
            positions: checkpoint.whole("wpe.weight")?,
            blocks: (0..config.n_layer)
                .map(|layer| Block::load(&checkpoint, layer))
                .collect::<Result<_>>()?,
            final_norm: checkpoint.norm("ln_f")?,
            tokens_seen: 0,
            config,
            ring,
        })
    }

    /// Reads more tokens, and gives every rank the logits of the next one.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (seen, new) = (self.tokens_seen, tokens.len());
        self.tokens_seen += new;
        let hidden = |query, key| if key > seen + query { f32::NEG_INFINITY } else { 0.0 };
        let mask = (0..new).flat_map(|query| (0..seen + new).map(move |key| hidden(query, key)));
        let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((new, ()))?;

        let mut x = (self.embed(tokens)? + self.positions.narrow(0, seen, new)?)?;
        for block in &mut self.blocks {
            x = block.forward(&self.ring, &x, &mask)?;
        }
        let own = self.final_norm.forward(&x.narrow(0, new - 1, 1)?)?.matmul(&self.words.t()?)?;
        Ok(all_gather(&self.ring, &own)?.narrow(0, 0, self.config.vocab_size)?)
    }

    /// Each token's row comes from the rank that has it; the others add zeros.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let (rows, width) = self.words.dims2()?;
        let row = |&token: &u32| match token as usize {
            token if token / rows == self.ring.rank() => self.words.get(token % rows),
            _ => Tensor::zeros(width, DType::F32, &Device::Cpu),
        };
        // The sum overwrites its input, which must not be a view of the weights.
        let own =
            Tensor::stack(&tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?, 0)?.force_contiguous()?;
        Ok(all_reduce(&self.ring, own)?)
    }
}
