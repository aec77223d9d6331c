//! Finds the sentences that mean most nearly what a question does, with all-MiniLM-L6-v2.
//!
//! `cargo run --release --features download --example semantic_search ["A QUESTION" ...]`
//!
//! The first run downloads the model, 90 MB, into the Hugging Face cache.

use tensmith::{DType, Model, Options, Program, ReducedDim, Tensor, TensorRef};
use tokenizers::{Encoding, PaddingParams, Tokenizer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

const SENTENCES: &[&str] = &[
    "Knead the dough, then leave it somewhere warm until it has doubled in size.",
    "The central bank raised interest rates to slow the rise in prices.",
    "Whales are mammals, and must come to the surface to breathe.",
    "If the laptop will not start, hold its power button down for ten seconds.",
    "The Moon's gravity pulls on the oceans and makes them rise and fall twice a day.",
    "Our train to the coast leaves from platform four at a quarter past nine.",
    "Tomato plants need six hours of sun and plenty of water.",
    "She scored in the last minute, and the visitors won the cup.",
];

/// None of them shares a noun with its answer.
const QUESTIONS: &[&str] = &["What causes tides?", "My computer is dead", "How do I bake bread?"];

fn main() -> Result<()> {
    let embedder = Embedder::download()?;
    let sentences = embedder.embed(SENTENCES)?;
    let given: Vec<String> = std::env::args().skip(1).collect();
    let given: Vec<&str> = given.iter().map(String::as_str).collect();
    for question in if given.is_empty() { QUESTIONS } else { &given } {
        let query = embedder.embed(&[question])?;
        let query = query.as_slice::<f32>()?;
        // The embeddings have length 1, so a dot product is a cosine.
        let cosine = |row: &[f32]| row.iter().zip(query).map(|(a, b)| a * b).sum::<f32>();
        let mut ranked: Vec<_> =
            sentences.as_slice()?.chunks(query.len()).map(cosine).zip(SENTENCES).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        println!("{question}");
        ranked.iter().take(2).for_each(|(score, sentence)| println!("  {score:5.2}  {sentence}"));
    }
    Ok(())
}

struct Embedder {
    tokenizer: Tokenizer,
    /// One program serves every number of texts and every length.
    program: Program,
}

impl Embedder {
    fn download() -> Result<Embedder> {
        let path =
            tensmith::hub::download(REPOSITORY, "tokenizer.json")?.ok_or("the model has no tokenizer")?;
        let mut tokenizer = Tokenizer::from_file(path)?;
        tokenizer.with_padding(Some(PaddingParams::default()));

        // The file gives a vector for each token. Pooling is appended, and compiled with the rest.
        let model = Model::open(format!("hf:{REPOSITORY}/onnx/model.onnx"))?.extend(|g| {
            let (_, tokens) = g.take_outputs()[0];
            let mask = g.find_input("attention_mask").cast(DType::F32).unsqueeze(-1);
            let sum = (tokens * mask).sum(&[1], ReducedDim::Drop);
            g.output("embedding", sum * (sum * sum).sum(&[1], ReducedDim::Keep).rsqrt());
        })?;
        Ok(Embedder { tokenizer, program: tensmith::compile(model, &Options::new())? })
    }

    /// A row of length 1 for each text.
    fn embed(&self, texts: &[&str]) -> Result<Tensor> {
        let encodings = self.tokenizer.encode_batch(texts.to_vec(), true)?;
        let shape = [encodings.len(), encodings.first().map_or(0, Encoding::len)];
        let [ids, mask, types] = [Encoding::get_ids, Encoding::get_attention_mask, Encoding::get_type_ids]
            .map(|field| encodings.iter().flat_map(field).map(|&x| i64::from(x)).collect::<Vec<_>>());
        let mut outputs = self.program.run(&[
            ("input_ids", TensorRef::new(&shape, &ids)?),
            ("attention_mask", TensorRef::new(&shape, &mask)?),
            ("token_type_ids", TensorRef::new(&shape, &types)?),
        ])?;
        Ok(outputs.remove("embedding").ok_or("the model gave no embedding")?)
    }
}
