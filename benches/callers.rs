//! Many callers at once on one program: tensmith's side of `callers.py`, which writes the requests.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use tensmith::{Model, Options, Program, Tensors};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, folder, callers, threads] = &arguments[..] else {
        println!("skipped: this takes MODEL FOLDER CALLERS THREADS, and benches/callers.py runs it");
        return Ok(());
    };
    let program = tensmith::compile(Model::open(model)?, &Options::new().threads(threads.parse()?))?;
    let requests =
        (0..std::fs::read_dir(folder)?.count()).map(|n| Tensors::open(format!("{folder}/{n}.npz")));
    let (requests, callers) = (requests.collect::<Result<Vec<_>, _>>()?, callers.parse()?);

    latencies_ms(&program, &requests[..requests.len().min(callers)], callers)?;
    let start = Instant::now();
    let mut latencies = latencies_ms(&program, &requests, callers)?;
    let requests_per_s = requests.len() as f64 / start.elapsed().as_secs_f64();
    latencies.sort_by(f64::total_cmp);
    let p99_ms = latencies.get(latencies.len() * 99 / 100);
    println!("{}", serde_json::json!({ "requests_per_s": requests_per_s, "p99_ms": p99_ms }));
    Ok(())
}

/// Each caller takes the next request as soon as it has its last answer.
fn latencies_ms(program: &Program, requests: &[Tensors], callers: usize) -> tensmith::Result<Vec<f64>> {
    let next = AtomicUsize::new(0);
    let call = |request: &Tensors| {
        let inputs: Vec<_> = request.iter().map(|(name, tensor)| (name, tensor.as_ref())).collect();
        let start = Instant::now();
        program.run(&inputs).map(|_| 1e3 * start.elapsed().as_secs_f64())
    };
    let caller = || -> Vec<_> {
        std::iter::from_fn(|| requests.get(next.fetch_add(1, Ordering::Relaxed))).map(call).collect()
    };
    std::thread::scope(|scope| {
        let callers: Vec<_> = (0..callers).map(|_| scope.spawn(caller)).collect();
        callers.into_iter().flat_map(|caller| caller.join().expect("a run does not panic")).collect()
    })
}
