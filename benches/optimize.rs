//! How the time to optimize grows with the size of a program. It fails if a limit is missed.
//!
//! `cargo bench --bench optimize [-- LAYERS CHAIN]`; the defaults are 64 layers and 100,000 nodes.

use std::error::Error;
use std::fmt::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tensmith::{Model, Options, TensorRef};

const TIME_LIMIT: Duration = Duration::from_secs(2);
/// The deep model has this many times the layers of the shallow one.
const DEPTH_RATIO: usize = 8;
const TIME_RATIO_LIMIT: f64 = 12.0;
/// An eighth of the usual main stack: no recursion along the chain can fit in it.
const STACK_BYTES: usize = 1 << 20;
const ROUNDS: usize = 5;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Outcome<ExitCode> {
    // Cargo adds `--bench`.
    let sizes = std::env::args().skip(1).filter(|argument| argument != "--bench").map(|size| size.parse());
    let (layers, nodes) = match sizes.collect::<Result<Vec<usize>, _>>().as_deref() {
        Ok([]) => (64, 100_000),
        Ok(&[layers, nodes]) if layers >= DEPTH_RATIO => (layers, nodes),
        _ => return Err(format!("give no arguments, or LAYERS (at least {DEPTH_RATIO}) and CHAIN").into()),
    };

    let depths = [layers / DEPTH_RATIO, layers];
    let models = [transformer(depths[0])?, transformer(depths[1])?];
    let mut best = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        for ((model, depth), best) in models.iter().zip(depths).zip(&mut best) {
            *best = time_to_optimize(model, depth)?.min(*best);
        }
    }
    let ratio = best[1].as_secs_f64() / best[0].as_secs_f64();
    println!("{} layers: {:.1?}", depths[0], best[0]);
    println!("{layers} layers: {:.1?} (limit {TIME_LIMIT:?})", best[1]);
    println!("ratio: {ratio:.1} (limit {TIME_RATIO_LIMIT})");

    let thread =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || time_to_compile_chain(nodes))?;
    let elapsed = thread.join().map_err(|_| "compiling the chain panicked")??;
    println!("chain of {nodes} nodes: compiled in {elapsed:.1?} on a stack of {} KiB", STACK_BYTES >> 10);

    let is_within_limits = best[1] < TIME_LIMIT && ratio <= TIME_RATIO_LIMIT;
    println!("{}", if is_within_limits { "ok" } else { "FAILED: a limit was missed" });
    Ok(if is_within_limits { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Rewriting, placement, fusion and the memory plan. Being quick by doing nothing does not count.
fn time_to_optimize(model: &Model, layers: usize) -> Outcome<Duration> {
    let start = Instant::now();
    let explanation = tensmith::explain(model, &Options::new())?;
    let elapsed = start.elapsed();
    let kept = explanation.kept();
    for (rule, per_layer) in [("fuse_attention", 1), ("recognize_gelu", 1), ("recognize_layer_norm", 2)] {
        if kept.get(rule).is_none_or(|&count| count < per_layer * layers) {
            return Err(format!("`{rule}` was not kept in each of {layers} layers: {kept:?}").into());
        }
    }
    Ok(elapsed)
}

/// An encoder with symbolic sizes, spelled in primitives as an exporter would.
fn transformer(layers: usize) -> Outcome<Model> {
    let mut seed = 0;
    let mut weight = |shape: &str| {
        seed += 1;
        format!("weight(f32[{shape}], seed = {seed}, scale = 0.1)")
    };
    let mut text = "fn main(x: f32[batch, length, 128], mask: f32[batch, 1, 1, length]) {\n".to_owned();
    for _ in 0..layers {
        for name in ["q", "k", "v"] {
            let projected = format!("x @ {} + {}", weight("128, 128"), weight("128"));
            writeln!(text, "{name} = permute(reshape({projected}, [batch, length, 4, 32]), [0, 2, 1, 3])")?;
        }
        let mixing = format!(
            "scores = q @ transpose(k) / sqrt(32.0) + mask
             e = exp(scores - max(scores, [-1]))
             heads = (e / sum(e, [-1])) @ v
             x = x + (reshape(permute(heads, [0, 2, 1, 3]), shape(x)) @ {} + {})",
            weight("128, 128"),
            weight("128"),
        );
        let feeding = format!(
            "h = x @ {} + {}
             x = x + ((h * (erf(h / sqrt(2.0)) + 1.0) * 0.5) @ {} + {})",
            weight("128, 512"),
            weight("512"),
            weight("512, 128"),
            weight("128"),
        );
        for block in [mixing, feeding] {
            let (gain, shift) = (weight("128"), weight("128"));
            writeln!(text, "{block}\nd = x - mean(x, [-1])")?;
            writeln!(text, "x = d / sqrt(mean(pow(d, 2.0), [-1]) + 1e-5) * {gain} + {shift}")?;
        }
    }
    Ok(Model::parse(&(text + "return x }"))?)
}

/// Each node reads the one before. The arithmetic is exact, so the answer can be checked.
fn time_to_compile_chain(nodes: usize) -> Outcome<Duration> {
    let pairs = nodes.div_ceil(2);
    let text = format!("fn main(x: f32[n], y: f32[n]) {{ {} return x }}", "x = abs(x + y)\n".repeat(pairs));
    let start = Instant::now();
    let program = tensmith::compile(Model::parse(&text)?, &Options::new().threads(1))?;
    let elapsed = start.elapsed();
    let outputs =
        program.run(&[("x", TensorRef::new(&[1], &[0f32])?), ("y", TensorRef::new(&[1], &[1f32])?)])?;
    match outputs["x"].as_slice::<f32>()? {
        answer if answer == [pairs as f32] => Ok(elapsed),
        answer => Err(format!("the chain gives {answer:?}, and not {pairs}").into()),
    }
}
