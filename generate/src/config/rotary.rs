//! Reads how queries and keys are turned by their positions. The arithmetic is in `f32`, as the models were trained.

use serde_json::{Map, Value};

use super::Parsed;
use super::options::Options;

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

#[derive(Clone)]
pub(crate) struct Rotary {
    /// The angle by which each pair of features turns from one position to the next. Any further features do not turn.
    pub frequencies: Vec<f32>,
    /// What the features that turn are also multiplied by.
    pub gain: f64,
    /// The positions for which all this holds.
    pub reach: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Head {
    /// The features that turn.
    pub size: usize,
    /// The context that the model was trained for.
    pub positions: usize,
    /// The family's base of the frequencies.
    pub theta: f64,
}

pub(super) fn parse(options: &mut Options, head: Head) -> Parsed<Rotary> {
    let mut rope = parameters(options)?;
    options.only(SHARE, 1.0)?;
    let theta = options.number("rope_theta")?.unwrap_or(head.theta);
    let original = options.number(ORIGINAL_POSITIONS)?;
    rope.only(SHARE, 1.0)?;
    of_parameters(rope, Head { theta, ..head }, original)
}

/// Phi-3 may turn only a share of each head, and has older names for `longrope`.
pub(super) fn of_phi3(options: &mut Options, head: Head) -> Parsed<Rotary> {
    const DEFAULT_ORIGINAL_POSITIONS: f64 = 4096.0;
    let mut rope = parameters(options)?;
    let share = rope.number(SHARE)?.or(options.number(SHARE)?).unwrap_or(1.0);
    let size = (head.size as f64 * share) as usize;
    if size == 0 || size > head.size || !size.is_multiple_of(2) {
        return Err(options.unsupported(SHARE, &share.into()));
    }
    for name in ["rope_type", "type"] {
        if let Some(kind) = rope.unread.get_mut(name).filter(|kind| *kind == "su" || *kind == "yarn") {
            *kind = "longrope".into();
        }
    }
    let theta = options.number("rope_theta")?.unwrap_or(head.theta);
    let original = options.number(ORIGINAL_POSITIONS)?.unwrap_or(DEFAULT_ORIGINAL_POSITIONS);
    of_parameters(rope, Head { size, theta, ..head }, Some(original))
}

/// Gemma's layers turn by their kind. Older files give the sliding ones only a base of their own.
pub(super) fn for_full_and_sliding_layers(options: &mut Options, head: Head) -> Parsed<[Rotary; 2]> {
    const SLIDING_THETA: f64 = 1e4;
    let mut kinds = Options {
        unread: options.object("rope_parameters")?.unwrap_or_default(),
        prefix: "rope_parameters.",
    };
    let mut full = kinds.object("full_attention")?.unwrap_or_default();
    let sliding = kinds.object("sliding_attention")?.unwrap_or_default();
    kinds.finish()?;
    full.extend(options.object("rope_scaling")?.unwrap_or_default());
    let mut of_kind = |unread: Map<String, Value>, prefix: &'static str, base: &str, usual: f64| {
        let theta = options.number(base)?.unwrap_or(usual);
        of_parameters(Options { unread, prefix }, Head { theta, ..head }, None)
    };
    Ok([
        of_kind(full, "rope_parameters.full_attention.", "rope_theta", head.theta)?,
        of_kind(sliding, "rope_parameters.sliding_attention.", "rope_local_base_freq", SLIDING_THETA)?,
    ])
}

fn parameters(options: &mut Options) -> Parsed<Options> {
    Ok(match (options.object("rope_parameters")?, options.object("rope_scaling")?) {
        (Some(new), Some(old)) if new != old => {
            return Err("its `rope_parameters` and `rope_scaling` differ".into());
        }
        (Some(unread), _) => Options { unread, prefix: "rope_parameters." },
        (None, scaling) => Options { unread: scaling.unwrap_or_default(), prefix: "rope_scaling." },
    })
}

/// `original` is the context before scaling, if it is given outside the parameters.
fn of_parameters(mut rope: Options, head: Head, original: Option<f64>) -> Parsed<Rotary> {
    let theta = rope.number("rope_theta")?.unwrap_or(head.theta);
    let plain =
        (0..head.size / 2).map(|pair| (theta as f32).powf((2 * pair) as f32 / head.size as f32).recip());
    let kind = rope.text("rope_type")?.or(rope.text("type")?);
    let original = original.or(rope.number(ORIGINAL_POSITIONS)?).unwrap_or(head.positions as f64);
    let mut required = |name: &str| match rope.number(name)? {
        Some(number) => Ok(number as f32),
        None => Err(format!("it has no `{}{name}`", rope.prefix)),
    };
    let (mut gain, mut reach) = (1.0, head.positions);
    let frequencies = match kind.as_deref() {
        // Dynamic scaling starts beyond the trained context, which is never passed.
        None | Some("default" | "dynamic") => {
            rope.take("factor");
            plain.collect()
        }
        Some("linear") => {
            let factor = required("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Slow pairs are slowed by the factor, fast ones are kept, and those between are blended.
        Some("llama3") => {
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            let factor = required("factor")?;
            let turns = |frequency: f32| original as f32 * frequency / std::f32::consts::TAU;
            plain.map(|frequency| blend(frequency, factor, (turns(frequency) - low) / (high - low))).collect()
        }
        // Likewise, by the pair's index.
        Some("yarn") => {
            let factor = rope.number("factor")?.unwrap_or(head.positions as f64 / original);
            let [first, last] = yarn_ramp(&mut rope, Head { theta, ..head }, original)?;
            gain = yarn_gain(&mut rope, factor)?;
            let kept = |pair: usize| 1.0 - (pair as f32 - first) / (last - first);
            plain.enumerate().map(|(pair, frequency)| blend(frequency, factor as f32, kept(pair))).collect()
        }
        // Past the original context every key would be turned anew, by the long factors.
        Some("longrope") => {
            rope.take("long_factor");
            let factors =
                rope.list("short_factor", |factor| factor.as_f64().filter(|&factor| factor > 0.0))?;
            let Some(factors) = factors.filter(|factors| factors.len() == head.size / 2) else {
                return Err(format!("`{}short_factor` must list {} numbers", rope.prefix, head.size / 2));
            };
            let factor = rope.number("factor")?.unwrap_or(head.positions as f64 / original);
            let usual_gain = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
            gain = rope.number("attention_factor")?.unwrap_or(usual_gain);
            reach = (original as usize).max(1);
            plain.zip(factors).map(|(frequency, factor)| frequency / factor as f32).collect()
        }
        Some(other) => return Err(rope.unsupported("rope_type", &other.into())),
    };
    rope.finish().map(|()| Rotary { frequencies, gain, reach })
}

/// `frequency` if `kept` is 1 or more, and slowed by `factor` if it is 0 or less.
fn blend(frequency: f32, factor: f32, kept: f32) -> f32 {
    let kept = kept.clamp(0.0, 1.0);
    (1.0 - kept) * frequency / factor + kept * frequency
}

/// The last pair that keeps its frequency, and the first that is slowed in full.
fn yarn_ramp(rope: &mut Options, head: Head, original: f64) -> Parsed<[f32; 2]> {
    /// It keeps an empty ramp from dividing by zero.
    const LEAST_WIDTH: f64 = 0.001;
    // The pair that turns so many times in the original context.
    let pair = |turns: f64| {
        head.size as f64 * (original / (turns * std::f64::consts::TAU)).ln() / (2.0 * head.theta.ln())
    };
    let mut first = pair(rope.number("beta_fast")?.unwrap_or(32.0));
    let mut last = pair(rope.number("beta_slow")?.unwrap_or(1.0));
    if rope.flag("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(head.size as f64 - 1.0));
    Ok([first, if last == first { last + LEAST_WIDTH } else { last }].map(|pair| pair as f32))
}

fn yarn_gain(rope: &mut Options, factor: f64) -> Parsed<f64> {
    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let usual = match (rope.number("mscale")?, rope.number("mscale_all_dim")?) {
        (Some(turned), Some(all)) => gain(turned) / gain(all),
        _ => gain(1.0),
    };
    Ok(rope.number("attention_factor")?.unwrap_or(usual))
}
