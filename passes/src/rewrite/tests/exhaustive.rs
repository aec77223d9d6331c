//! Extraction against a search through every selection, on small random programs.

use std::fmt::Write;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::Origins;

use super::*;
use crate::rewrite::extract::selection::ClassIndex;

/// A program with more selections than this is left out.
const MOST_SELECTIONS: usize = 200;
const MEAN_RATIO_LIMIT: f64 = 1.04;

/// A few ops on matrices, which end in slices and means that the rules can move.
fn random_program(random: &mut impl Rng) -> String {
    let rows = *[2, 16, 256].choose(random).unwrap();
    let width = *[16, 128, 512].choose(random).unwrap();
    let mut text = format!("fn main(v0: f32[{rows}, {width}], w: f32[{width}, {width}]) {{\n");
    let count: usize = random.random_range(2..=6);
    for next in 1..=count {
        let last = format!("v{}", next - 1);
        let any = format!("v{}", random.random_range(0..next));
        let matrix = format!("weight(f32[{width}, {width}], {next})");
        let row = format!("weight(f32[{width}], {next})");
        let choices = [
            format!("{last} @ {matrix}"),
            format!("{last} @ w"),
            format!("{last} + {any} @ {matrix}"),
            format!("{last} + {any}"),
            format!("{last} + {row}"),
            format!("{last} * {row}"),
            format!("tanh({last})"),
            format!("layer_norm({last})"),
        ];
        writeln!(text, "v{next} = {}", choices.choose(random).unwrap()).unwrap();
    }
    let mut outputs = vec![count];
    if random.random_bool(0.5) {
        outputs.push(random.random_range(1..=count));
    }
    let outputs = outputs.iter().enumerate().map(|(row, value)| match random.random_range(0..4) {
        0 => format!("relu(v{value})"),
        1 => format!("mean(v{value}, [0])"),
        _ => format!("slice(v{value}, 0, {row}, 1)"),
    });
    format!("{text}return {} }}", outputs.collect::<Vec<_>>().join(", "))
}

/// Adds each way to give forms to the classes that are needed and have none. Cycles are among them.
fn enumerate(selection: &Selection<'_>, picks: &mut Vec<Pick>, all: &mut Vec<Vec<Pick>>) {
    let needs = picks.iter().flat_map(|&(class, form)| &selection.classes[class].alternatives[form].needs);
    let is_open = |class: &&ClassIndex| picks.iter().all(|(picked, _)| picked != *class);
    let Some(&class) = selection.roots.iter().chain(needs).find(is_open) else {
        return all.push(picks.clone());
    };
    for form in 0..selection.classes[class].alternatives.len() {
        if all.len() <= MOST_SELECTIONS {
            picks.push((class, form));
            enumerate(selection, picks, all);
            picks.pop();
        }
    }
}

fn has_cycle(selection: &Selection<'_>, picks: &[Pick]) -> bool {
    let edges = picks.iter().flat_map(|&(class, form)| {
        selection.classes[class].alternatives[form].needs.iter().map(move |&need| (class as u32, need as u32))
    });
    petgraph::algo::is_cyclic_directed(&petgraph::Graph::<(), ()>::from_edges(edges))
}

/// The cost that extraction reaches over the least of any selection, if there is a choice and not too many.
fn ratio_to_best(graph: &Graph, rules: &RuleSet, options: &RewriteOptions) -> Option<f64> {
    let mut forms = Forms::new(graph);
    saturate::saturate(&mut forms, rules, options, &mut Trace::default());
    let mut all = Vec::new();
    enumerate(&Selection::new(&forms), &mut Vec::new(), &mut all);
    if !(2..=MOST_SELECTIONS).contains(&all.len()) {
        return None;
    }
    let (requests, sizes) = (Requests::default(), Bindings::new());
    let judge = Extractor::new(Selection::new(&forms), &requests, options, &sizes);
    let cost = |picks: &Vec<Pick>| {
        let mut selection = Selection::new(&forms);
        let open = selection.prepare(picks);
        selection.switch(&open);
        judge.cost_of(&selection.graph(&|_| Origins::default()).compacted())
    };
    let least = all.iter().filter(|picks| !has_cycle(&judge.selection, picks)).map(cost).min()?;
    let reached = judge.cost_of(&optimize(graph, rules, options).0);
    assert!(least <= reached && reached <= judge.cost_of(graph), "{graph}");
    Some(reached as f64 / least as f64)
}

/// The ratios of the first `count` programs that can be searched, in rising order, each with its program.
fn ratios(count: usize) -> Vec<(f64, String)> {
    let rules = plateaus::steps();
    let targets = [tensmith_codegen::backends::cpu(), tensmith_codegen::backends::soft(GpuKind::Cuda)];
    let measured = (0..).filter_map(|seed: usize| {
        let program = random_program(&mut ChaCha8Rng::seed_from_u64(seed as u64));
        let options = RewriteOptions::new(targets[seed % 2].clone());
        let ratio = ratio_to_best(&text::parse(&program).unwrap(), &rules, &options)?;
        Some((ratio, format!("on {}: {program}", options.target.name)))
    });
    let mut ratios: Vec<_> = measured.take(count).collect();
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    ratios
}

fn mean(ratios: &[(f64, String)]) -> f64 {
    ratios.iter().map(|(ratio, _)| ratio).sum::<f64>() / ratios.len() as f64
}

#[test]
fn extraction_comes_close_to_the_best_selection() {
    let ratios = ratios(12);
    let missed: Vec<_> = ratios.iter().filter(|(ratio, _)| *ratio > 1.01).collect();
    assert!(missed.len() <= 2 && missed.iter().all(|(ratio, _)| *ratio < 1.5), "{missed:#?}");
}

#[test]
#[ignore = "takes a minute, and prints the figures of docs/rules.md"]
fn the_gap_to_the_best_selection() {
    let ratios = ratios(200);
    let within = |limit: f64| ratios.iter().filter(|(ratio, _)| *ratio <= limit).count();
    let mean = mean(&ratios);
    println!(
        "best: {}, within 1%: {}, within 5%: {}, mean: {mean:.4}",
        within(1.0),
        within(1.01),
        within(1.05)
    );
    ratios.iter().rev().take(8).for_each(|(ratio, program)| println!("{ratio:.3} {program}"));
    assert!(mean < MEAN_RATIO_LIMIT);
}
