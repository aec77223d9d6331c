//! One loaded model: passes tokens through its stages, a chunk at a time.
//!
//! Invariant: a run writes the cache from its own position on and reads nothing after its end, so
//! tokens are taken back just by feeding others at their positions.

use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use tensmith::{Instance, TensorMut, TensorRef};

use crate::blueprint::Blueprint;
use crate::checkpoint::Embeddings;
use crate::network::{DRAWN_RANKS, INPUT, OUTPUT, Part, RANKS, SIZES};
use crate::ranks::{Draws, token_of};
use crate::{Result, Sampling};

pub(crate) struct Decoder {
    embeddings: Embeddings,
    stages: Vec<LoadedLayers>,
    head: Instance,
    /// After [`Decoder::feed`], the first holds the rows that were kept. More than two make a pipeline.
    buffers: Vec<Vec<f32>>,
    logits: Vec<f32>,
    /// If the head ranks tokens, the greatest rank of each row of logits, and the one that was drawn.
    ranks: Option<[Vec<i64>; 2]>,
    /// The tokens whose keys and values the cache holds.
    cached: Vec<u32>,
    hidden: usize,
    pub vocabulary: usize,
    pub chunk: usize,
    /// The number of positions at which it can be fed.
    pub reach: usize,
}

struct LoadedLayers {
    instance: Instance,
    has_last_layer: bool,
    hidden: usize,
}

/// One run of each stage.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    tokens: &'a [u32],
    past: usize,
    kept: usize,
}

impl Decoder {
    pub fn new(
        blueprint: &Blueprint,
        mut instances: Vec<Instance>,
        context: usize,
        is_pipelined: bool,
    ) -> Result<Decoder> {
        let &Blueprint { hidden, vocabulary, chunk, logit_rows, learned_positions, .. } = blueprint;
        blueprint.reserve(&mut instances, context)?;
        let head = instances.remove(0);
        let ranks_tokens = matches!(blueprint.stages[0].part, Part::Head { ranked: Some(_) });
        let stages = instances.into_iter().zip(&blueprint.stages[1..]);
        Ok(Decoder {
            embeddings: Embeddings::new(blueprint.embeddings.clone())?,
            stages: stages
                .map(|(instance, stage)| LoadedLayers {
                    instance,
                    has_last_layer: stage.has_last_layer,
                    hidden,
                })
                .collect(),
            head,
            // Unlike zeros, these take their pages now, and not during the first prompt.
            buffers: vec![
                vec![f32::NAN; blueprint.buffer_len(context)];
                blueprint.buffer_count(is_pipelined)
            ],
            logits: vec![0.0; logit_rows * vocabulary],
            ranks: ranks_tokens.then(|| [vec![0; logit_rows], vec![0; logit_rows]]),
            cached: Vec::new(),
            hidden,
            vocabulary,
            chunk,
            reach: learned_positions.map_or(context, |positions| positions.min(context)),
        })
    }

    /// The most rows that [`Decoder::logits`] takes.
    pub fn logit_rows(&self) -> usize {
        self.logits.len() / self.vocabulary
    }

    /// How many tokens at the start of `prompt` need not be fed. The last is fed anyway, for its logits.
    pub fn cached_start(&self, prompt: &[u32]) -> usize {
        let common = self.cached.iter().zip(prompt).take_while(|(cached, wanted)| cached == wanted).count();
        common.min(prompt.len().saturating_sub(1))
    }

    /// Runs `tokens` from the position `past`. The last `kept` of them, which are in one chunk, can then
    /// be turned into logits.
    pub fn feed(&mut self, tokens: &[u32], past: usize, kept: usize) -> Result<()> {
        self.cached.truncate(past);
        self.run_chunks(tokens, past, kept)?;
        self.cached.extend(tokens);
        Ok(())
    }

    fn run_chunks(&mut self, tokens: &[u32], past: usize, kept: usize) -> Result<()> {
        let size = self.chunk;
        let chunks = tokens.chunks(size).enumerate().map(move |(index, tokens)| Chunk {
            tokens,
            past: past + index * size,
            kept: kept.min(tokens.len()),
        });
        if self.buffers.len() > 2 && tokens.len() > size {
            return self.feed_pipeline(chunks);
        }
        let [input, output, ..] = &mut self.buffers[..] else { unreachable!("there are at least two") };
        for chunk in chunks {
            self.embeddings.look_up(chunk.tokens, input)?;
            for stage in &mut self.stages {
                stage.run(chunk, input, output)?;
                std::mem::swap(input, output);
            }
        }
        Ok(())
    }

    /// Each stage has a thread, and starts on a chunk as soon as the stage before has finished it.
    fn feed_pipeline<'a>(&mut self, chunks: impl Iterator<Item = Chunk<'a>> + Clone + Send) -> Result<()> {
        let ([result, embedded], between) =
            self.buffers.split_first_chunk_mut().expect("there are at least two");
        let (first, later) = self.stages.split_first_mut().expect("a model has layers");
        let (mut result, mut pairs) = (Some(result), between.chunks_mut(2));
        let mut next_link = || pairs.next().map(link).unzip();
        // A stage that fails drops its ends of the links, which stops its neighbours.
        std::thread::scope(|scope| {
            let (Some(outlet), mut inlet) = next_link() else { unreachable!("a pipeline has two stages") };
            let mut threads = Vec::new();
            for stage in later {
                let (outlet, next_inlet) = next_link();
                let inlet = std::mem::replace(&mut inlet, next_inlet).expect("each later stage has a link");
                let (chunks, mut result) =
                    (chunks.clone(), if outlet.is_none() { result.take() } else { None });
                threads.push(scope.spawn(move || -> Result<()> {
                    for (chunk, input) in chunks.zip(&inlet.received) {
                        match (&outlet, &mut result) {
                            (Some(outlet), _) if outlet.fill(|output| stage.run(chunk, input, output))? => {}
                            (None, Some(result)) => stage.run(chunk, input, result)?,
                            _ => break,
                        }
                        let _ = inlet.sent.send(input);
                    }
                    Ok(())
                }));
            }
            let embeddings = &mut self.embeddings;
            let start = move || -> Result<()> {
                for chunk in chunks {
                    embeddings.look_up(chunk.tokens, embedded)?;
                    if !outlet.fill(|output| first.run(chunk, embedded, output))? {
                        break;
                    }
                }
                drop(outlet);
                Ok(())
            };
            let started = start();
            let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            started.and(threads.into_iter().try_for_each(join))
        })
    }

    /// The logits of `count` of the kept rows, from the `first` on.
    pub fn logits(&mut self, first: usize, count: usize) -> Result<&[f32]> {
        self.run_head(first, count, count, &Draws::new(&Sampling::default(), 0..0))?;
        Ok(&self.logits[..count * self.vocabulary])
    }

    /// What `sampling` needs of the first kept rows, whose tokens will have these `positions` in the text.
    pub fn scores(&mut self, positions: Range<usize>, sampling: &Sampling) -> Result<Scores<'_>> {
        let count = positions.len();
        let draws = Draws::new(sampling, positions);
        self.run_head(0, count, if self.ranks.is_some() { 0 } else { count }, &draws)?;
        Ok(match &self.ranks {
            Some([greatest, drawn]) => Scores::Ranks { greatest, drawn: &drawn[..draws.rows()] },
            None => Scores::Logits { all: &self.logits, vocabulary: self.vocabulary },
        })
    }

    /// Only a head that ranks tokens can show fewer rows of logits than it computes.
    fn run_head(&mut self, first: usize, count: usize, shown: usize, draws: &Draws) -> Result<()> {
        let (input_shape, output_shape) = ([count, self.hidden], [shown, self.vocabulary]);
        let input =
            TensorRef::new(&input_shape, &self.buffers[0][first * self.hidden..][..count * self.hidden])?;
        let logits = TensorMut::new(&output_shape, &mut self.logits[..shown * self.vocabulary])?;
        let Some([greatest, drawn]) = &mut self.ranks else {
            self.head.run_into(&[(INPUT, input)], &mut [(OUTPUT, logits)])?;
            return Ok(());
        };
        let (sizes, greatest_shape, drawn_shape) = ([shown, draws.cut_rows, 0], [count], [draws.rows()]);
        let [states, limits] = draws.inputs()?;
        let greatest = TensorMut::new(&greatest_shape, &mut greatest[..count])?;
        let drawn = TensorMut::new(&drawn_shape, &mut drawn[..draws.rows()])?;
        self.head.run_into(
            &[(INPUT, input), (SIZES, TensorRef::new::<u8>(&sizes, &[])?), states, limits],
            &mut [(OUTPUT, logits), (RANKS, greatest), (DRAWN_RANKS, drawn)],
        )?;
        Ok(())
    }
}

/// What tokens are chosen from, for each of some rows.
pub(crate) enum Scores<'a> {
    Logits { all: &'a [f32], vocabulary: usize },
    Ranks { greatest: &'a [i64], drawn: &'a [i64] },
}

impl Scores<'_> {
    /// One of the first `choices` tokens, for this `position` in the text.
    pub fn choose(&self, row: usize, choices: usize, sampling: &Sampling, position: usize) -> Result<u32> {
        match *self {
            Scores::Logits { all, vocabulary } => {
                sampling.choose(&all[row * vocabulary..][..choices], position)
            }
            Scores::Ranks { greatest, drawn } => {
                // Only the greatest rank shows whether every logit is finite.
                let likeliest = token_of(greatest[row])?;
                drawn.get(row).map_or(Ok(likeliest), |&rank| token_of(rank))
            }
        }
    }
}

impl LoadedLayers {
    fn run(&mut self, chunk: Chunk<'_>, input: &[f32], output: &mut [f32]) -> Result<()> {
        let (rows, hidden) = (chunk.tokens.len(), self.hidden);
        let kept = if self.has_last_layer { chunk.kept } else { rows };
        let (input_shape, sizes, output_shape) = ([rows, hidden], [chunk.past, kept, 0], [kept, hidden]);
        let input = TensorRef::new(&input_shape, &input[..rows * hidden])?;
        let output = TensorMut::new(&output_shape, &mut output[..kept * hidden])?;
        self.instance.run_into(
            &[(INPUT, input), (SIZES, TensorRef::new::<u8>(&sizes, &[])?)],
            &mut [(OUTPUT, output)],
        )?;
        Ok(())
    }
}

/// One end of the link between two stages. Full buffers go forward over it, and empty ones come back.
struct End<'a> {
    sent: SyncSender<&'a mut [f32]>,
    received: Receiver<&'a mut [f32]>,
}

/// The writer's end and the reader's.
fn link(buffers: &mut [Vec<f32>]) -> (End<'_>, End<'_>) {
    let ((full, filled), (empty, emptied)) = (sync_channel(buffers.len()), sync_channel(buffers.len()));
    buffers.iter_mut().for_each(|buffer| drop(empty.send(buffer.as_mut_slice())));
    (End { sent: full, received: emptied }, End { sent: empty, received: filled })
}

impl End<'_> {
    /// Writes the next empty buffer and passes it on. Gives whether the reader is still there.
    fn fill(&self, write: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<bool> {
        let Ok(buffer) = self.received.recv() else { return Ok(false) };
        write(buffer)?;
        Ok(self.sent.send(buffer).is_ok())
    }
}
