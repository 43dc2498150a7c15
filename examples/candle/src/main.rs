//! Continues a text with GPT-2, split over CPU ranks. candle computes, and ringops communicates.

mod collectives;
mod gpt2;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::Tensor;
use clap::Parser;
use gpt2::Gpt2;
use ringops::RuntimeOptions;
use tokenizers::Tokenizer;

/// Continues a text with GPT-2, split over CPU ranks, always taking the likeliest token.
#[derive(Parser)]
struct Arguments {
    /// The text to continue
    prompt: String,
    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on Hugging Face
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: PathBuf,
    /// Run this many ranks as threads, instead of being one rank of a launcher's job
    #[arg(long)]
    ranks: Option<usize>,
    /// The most tokens to add
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// Save each step's logits to this safetensors file
    #[arg(long)]
    logits: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let ranks = match arguments.ranks {
        Some(size) => RuntimeOptions::local_job(size)?,
        None => vec![RuntimeOptions::from_env()?],
    };
    let folder = if arguments.model.is_dir() { arguments.model.clone() } else { download(&arguments.model)? };
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"))
        .map_err(|cause| anyhow!("cannot read tokenizer.json in {}: {cause}", folder.display()))?;
    let run = |options| run_rank(options, &arguments, &folder, &tokenizer);
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|options| scope.spawn(move || run(options))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

/// Fetches a model into Hugging Face's cache with their client, and returns its folder.
fn download(name: &Path) -> Result<PathBuf> {
    let output = Command::new("hf")
        .args(["download", "--quiet", "--"])
        .arg(name)
        .args(["config.json", "tokenizer.json", "model.safetensors"])
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| {
            format!("{name:?} is no folder, and downloading it needs `pip install huggingface_hub`")
        })?;
    ensure!(output.status.success(), "{name:?} is no folder, and `hf download` failed");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

fn run_rank(
    options: RuntimeOptions,
    arguments: &Arguments,
    folder: &Path,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let runtime = options.start()?;
    let mut model = Gpt2::load(folder, runtime.world()?)?;
    let mut tokens =
        tokenizer.encode(&*arguments.prompt, false).map_err(anyhow::Error::msg)?.get_ids().to_vec();
    let (end, limit) = (tokens.len() + usize::from(arguments.tokens), model.config.n_positions);
    ensure!(!tokens.is_empty(), "the prompt is empty");
    ensure!(end <= limit, "the prompt and its continuation are {end} tokens, past the model's {limit}");

    let (mut read, mut steps) = (0, Vec::new());
    while tokens.len() < end {
        // All ranks get the same bits, and so choose the same token.
        let logits = model.forward(&tokens[read..])?;
        let next = logits.argmax(0)?.to_scalar()?;
        read = tokens.len();
        steps.push(logits);
        if next == model.config.eos_token_id {
            break;
        }
        tokens.push(next);
    }
    runtime.finish()?;

    if runtime.rank() == 0 {
        println!("{}", tokenizer.decode(&tokens, false).map_err(anyhow::Error::msg)?);
        if let Some(path) = &arguments.logits {
            Tensor::stack(&steps, 0)?.save_safetensors("logits", path)?;
        }
    }
    Ok(())
}
