//! Seeded properties of the whole library at work, on programs that are made for its rules.

use std::collections::HashMap;

use egg::Id;
use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::{Case, Origins, Output, Value};
use tensmith_patterns::check::{difference, program_like};
use tensmith_patterns::{Form, Source};
use tensmith_random::small_case;
use tensmith_schedule::DeviceId;

use super::*;
use crate::lower::{LowerOptions, lower};

/// Parts of models, programs in the shape of each rule's pattern, and programs of random ops.
fn cases(for_each_rule: usize, random: u64) -> Vec<Case> {
    let library = RuleSet::builtin();
    let written =
        library::PROGRAMS.iter().map(|(_, program, _)| text::parse(program).unwrap()).map(|graph| {
            let small: Vec<_> = graph.symbols().iter().map(|symbol| (symbol.name().to_owned(), 2)).collect();
            let sizes = graph.typical_sizes(&small);
            (graph, sizes)
        });
    let like = |rule| (0..200).filter_map(move |seed| program_like(rule, seed)).take(for_each_rule);
    let programs = written.chain(library.rules().iter().flat_map(|rule| like(rule)));
    let with_inputs = |(seed, (graph, sizes)): (usize, (Graph, Bindings))| {
        let values = if seed % 2 == 0 { Values::Plain } else { Values::Special };
        let inputs = sample_inputs(&graph, &sizes, seed as u64, values).ok()?;
        interpret::run(&graph, &inputs).is_ok().then_some(Case { graph, inputs })
    };
    programs.enumerate().filter_map(with_inputs).chain((0..random).map(small_case)).collect()
}

fn options(seed: usize, numerics: Numerics) -> RewriteOptions {
    let target = if seed % 3 == 2 {
        tensmith_codegen::backends::soft(GpuKind::Cuda)
    } else {
        tensmith_codegen::backends::cpu()
    };
    RewriteOptions { numerics, ..RewriteOptions::new(target) }
}

/// Two graphs with an output for each class that has a choice: as it was given, and as a random member
/// computes it from random members of the classes below.
fn with_random_members(forms: &Forms<'_>, random: &mut ChaCha8Rng) -> [Graph; 2] {
    let (mut given, mut values) = (forms.graph().clone(), HashMap::<Id, Value>::new());
    let mut graph = given.clone();
    let mut build = |class: Id, form: &Form, values: &HashMap<Id, Value>| match (forms.op(form), form.source)
    {
        (
            Op::Input(_) | Op::BindDim(_) | Op::If(_) | Op::Loop(_) | Op::Result { .. },
            Source::Given(value),
        ) => Some(value),
        (op, _) => {
            let operands = form.operands().iter().map(|x| values.get(x).copied()).collect::<Option<_>>()?;
            let (ty, origins) = (forms.ty(class).clone(), Origins::default());
            Some(graph.push_typed(Node { op: op.clone(), operands, ty, origins }))
        }
    };
    let mut waiting = forms.classes();
    while !waiting.is_empty() {
        waiting.retain(|&class| {
            let value = build(class, forms.of(class).choose(random).unwrap(), &values);
            value.map(|value| values.insert(class, value)).is_none()
        });
    }
    let mut outputs = [Vec::new(), Vec::new()];
    for class in forms.classes().into_iter().filter(|&class| forms.of(class).len() > 1) {
        let Some(&original) = forms.values(class).choose(random) else { continue };
        let member = build(class, forms.of(class).choose(random).unwrap(), &values).unwrap();
        for (outputs, value) in outputs.iter_mut().zip([original, member]) {
            outputs.push(Output { name: format!("class{class}"), value });
        }
    }
    [given.outputs, graph.outputs] = outputs;
    [given.compacted(), graph.compacted()]
}

#[test]
fn the_members_of_a_class_are_equal_in_the_interpreter() {
    let (library, mut random, mut compared) = (RuleSet::builtin(), ChaCha8Rng::seed_from_u64(0), 0);
    for (seed, case) in cases(6, 100).iter().enumerate() {
        for numerics in [Numerics::Exact, Numerics::Reassociate] {
            let mut forms = Forms::new(&case.graph);
            let mut trace = Trace::default();
            saturate::saturate(&mut forms, &library, &options(seed, numerics), &mut trace);
            assert!(trace.warnings.is_empty(), "{case}\n{:?}", trace.warnings);
            let [given, members] = with_random_members(&forms, &mut random);
            let case = Case { graph: given, inputs: case.inputs.clone() };
            if let Some(difference) = difference(numerics, None, &case, &members).flatten() {
                panic!("under `{numerics}`, {difference}\n{case}\n{members}");
            }
            compared += members.outputs.len();
        }
    }
    assert!(compared > 200, "only {compared} classes had a choice");
}

/// The library in a random order. Rules are applied in order of name, so their names change too.
fn shuffled_library(random: &mut ChaCha8Rng) -> RuleSet {
    let mut texts = Vec::new();
    for family in RuleSet::builtin().rules().chunk_by(|a, b| a.family == b.family) {
        let path = format!("{}/../patterns/rules/{}.rules", env!("CARGO_MANIFEST_DIR"), family[0].family);
        texts.extend(std::fs::read_to_string(path).unwrap().split("\nrule ").skip(1).map(str::to_owned));
    }
    texts.shuffle(random);
    let mut rules = RuleSet::empty();
    for (position, text) in texts.iter().enumerate() {
        rules.add_text("", &format!("rule r{position:03}_{text}")).unwrap();
    }
    rules
}

#[test]
fn the_order_of_the_rules_changes_no_schedule() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let shuffled: Vec<RuleSet> = (0..8).map(|_| shuffled_library(&mut random)).collect();
    for (seed, case) in cases(1, 20).iter().enumerate() {
        let options = options(seed, Numerics::ALL[seed % Numerics::ALL.len()]);
        let schedule = |rules: &RuleSet| {
            let (graph, trace) = optimize(&case.graph, rules, &options);
            assert!(trace.warnings.is_empty(), "{case}\n{:?}", trace.warnings);
            let lowering = LowerOptions {
                numerics: options.numerics,
                ..LowerOptions::new(vec![options.target.clone()])
            };
            lower(&graph, &vec![DeviceId::HOST; graph.len()], &lowering).unwrap().to_string()
        };
        let [actual, expected] = [seed, seed + 1].map(|order| schedule(&shuffled[order % shuffled.len()]));
        assert!(actual == expected, "{case}\n{actual}\n{expected}");
    }
}
