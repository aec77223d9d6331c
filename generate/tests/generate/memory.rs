//! The plan is what the devices really hold, and the context is the longest that they have room for.

use serde_json::json;
use tensmith::Device;
use tensmith_generate::{CacheFormat, Error, MemoryPlan, Pipelining, Plan, Settings, Stop, WeightFormat};

use crate::{Tiny, greedy, load, prompt, settings};

fn soft(sizes_kib: [u64; 2]) -> Vec<Device> {
    sizes_kib.map(|size| Device::soft().memory(size << 10)).into()
}

fn high_water(devices: &[Device]) -> Vec<u64> {
    devices.iter().map(|device| device.high_water_bytes().unwrap()).collect()
}

fn plan(model: &Tiny, settings: &Settings) -> MemoryPlan {
    Plan::new(model.path(), settings).unwrap().memory().clone()
}

#[test]
fn the_fitted_context_fills_unequal_devices_exactly_as_planned() {
    let (model, smaller) =
        (Tiny::new("llama", json!({})), Tiny::new("llama", json!({ "num_hidden_layers": 1 })));
    let (plain, narrow) = ((WeightFormat::F32, CacheFormat::F32), (WeightFormat::Q8, CacheFormat::Q8));
    // Together, each pair of devices would have room for much more.
    for ((weights, cache), has_draft, pipelining, sizes_kib, limiting) in [
        (plain, false, Pipelining::Off, [4000, 600], 1),
        (plain, true, Pipelining::On, [1100, 4000], 0),
        (narrow, false, Pipelining::On, [220, 4000], 0),
        (narrow, true, Pipelining::Off, [4000, 200], 1),
    ] {
        let (draft, split) = (has_draft.then(|| smaller.path().into()), Some(vec![1, 1]));
        let devices = soft(sizes_kib);
        let fitted =
            Settings { weights, cache, draft, pipelining, devices, split, chunk: Some(32), ..settings() };
        let mut generator = load(&model, &fitted);
        let (memory, reserved) = (generator.memory().clone(), high_water(&fitted.devices));
        assert!(memory.context.is_multiple_of(256) && memory.context < 4096, "{memory}");
        assert_eq!(memory.is_pipelined, pipelining == Pipelining::On);
        assert!(memory.to_string().contains(&format!("limited by soft#{}", limiting + 1)), "{memory}");

        let completion = greedy(&mut generator, &prompt(memory.context - 10), 100);
        assert_eq!((completion.tokens.len(), completion.stop), (11, Stop::Context));
        let planned: Vec<u64> = memory.devices[1..].iter().map(|device| device.total).collect();
        assert_eq!((&reserved, &high_water(&fitted.devices)), (&planned, &planned), "{memory}");

        let longer = Settings { context: Some(memory.context + 256), devices: soft([1 << 20; 2]), ..fitted };
        load(&model, &longer);
        assert!(high_water(&longer.devices)[limiting] > sizes_kib[limiting] << 10, "{memory}");
    }
}

#[test]
fn a_pipeline_is_counted_and_is_dropped_if_it_would_cost_context() {
    let model = Tiny::new("llama", json!({}));
    let on = |pipelining, host_bytes, draft: Option<&Tiny>| {
        let devices = vec![Device::cpu().memory(host_bytes), Device::soft()];
        let (draft, split) = (draft.map(|draft| draft.path().into()), Some(vec![1, 1]));
        plan(&model, &Settings { pipelining, devices, split, draft, context: Some(512), ..settings() })
    };
    let (off, roomy) = (on(Pipelining::Off, 1 << 30, None), on(Pipelining::Auto, 1 << 30, Some(&model)));
    assert!(roomy.is_pipelined && !off.is_pipelined);
    // Two more chunks for the model, and none for the draft, which has the same layers.
    assert_eq!(roomy.devices[0].pipeline, 2 * 128 * 64 * 4);
    assert_eq!(
        Vec::from_iter(roomy.devices.iter().map(|device| device.draft)),
        Vec::from_iter(off.devices.iter().map(|device| device.total))
    );
    let [auto, forced] = [Pipelining::Auto, Pipelining::On].map(|when| on(when, off.devices[0].total, None));
    assert_eq!(
        [(auto.is_pipelined, auto.context), (forced.is_pipelined, forced.context)],
        [(false, 512), (true, 256)]
    );
}

#[test]
fn workspace_grows_with_the_context_only_on_the_general_path_which_says_so() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let narrow =
        Settings { weights: WeightFormat::Q8, cache: CacheFormat::Q8, chunk: Some(16), ..settings() };
    let on = |device: &Device, context| Settings {
        devices: vec![device.clone()],
        context: Some(context),
        ..narrow.clone()
    };
    let [short, long] =
        [256, 4096].map(|context| Plan::new(model.path(), &on(&Device::cpu(), context)).unwrap());
    assert_eq!(short.memory().devices[0].workspace, long.memory().devices[0].workspace);
    // Keys and values, two heads, one block.
    assert_eq!((long.memory().devices[0].cache, long.notes()), (2 * 2 * 34 * 4096, &[][..]));

    let device = Device::soft().without_expanding_loads();
    let general = Plan::new(model.path(), &on(&device, 256)).unwrap();
    let notes = general.notes().join("\n");
    assert!(
        notes.contains("held as f32") && notes.contains("the workspace grows with the context"),
        "{notes}"
    );
    let (mut general, tokens) = (general.load().unwrap(), prompt(250));
    assert_eq!(
        greedy(&mut general, &tokens, 7).tokens,
        greedy(&mut short.load().unwrap(), &tokens, 7).tokens
    );
    assert_eq!(device.high_water_bytes(), Some(general.memory().devices[1].total));
}

#[test]
fn what_does_not_fit_says_what_is_needed() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let within = |bytes| {
        Plan::new(
            model.path(),
            &Settings { devices: vec![Device::cpu().memory(bytes)], context: Some(1000), ..settings() },
        )
    };
    let Err(Error::DoesNotFit(message)) = within(1000) else { panic!("it fitted") };
    assert!(message.contains("--weights q8") && message.contains("--kv q8"), "{message}");
    let needed: u64 =
        message.split(['(', ' ']).take_while(|word| *word != "bytes)").last().unwrap().parse().unwrap();
    assert!(within(needed - 1).is_err());
    let plan = within(needed).unwrap();
    assert_eq!(plan.notes(), ["the context is 256, not 1000: cpu has no room for more"]);
    assert!(plan.check_prompt(&prompt(256)).is_ok());
    let message = plan.check_prompt(&prompt(257)).unwrap_err().to_string();
    assert!(message.starts_with("the prompt has 257 tokens, but the context holds 256"), "{message}");
}
