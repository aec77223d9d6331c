//! `explain`, its page, listings, profiles, and what `verify` says of a wrong rule.

use serde_json::Value;
use tensmith::{DType, Device, Dim, Explanation, Listing, Model, Options, Processor, Rules, Tensor};

use crate::harness::{compile, skip, snapshot};

const EXAMPLE: &str = include_str!("../../examples/baddbmm_gelu.tir");

fn explain(text: &str, options: &Options) -> Explanation {
    tensmith::explain(Model::parse(text).unwrap(), options).unwrap()
}

#[test]
fn the_report_says_why_each_rule_was_not_kept() {
    let rules = "
      rule cancel_negations: exact { match -(-x) rewrite x }
      rule only_on_gpus: exact { match exp(x) when on_gpu rewrite exp(x * 1.0) }
      rule spell_out_tanh: reassociate { match tanh(x) rewrite (exp(2.0 * x) - 1.0) / (exp(2.0 * x) + 1.0) }
      rule never_seen: exact { match floor(floor(x)) rewrite floor(x) }
      rule cancel_log: finite { match exp(log(x)) rewrite x }";
    let text = "fn main(x: f32[n, 256]) {\n a = -x\n b = -a\n c = exp(b)\n d = tanh(c)\n return d\n}";
    let explanation = explain(text, &Options::new().rules(Rules::empty().with_text(rules).unwrap()));
    // The figure moves whenever the cost model is tuned.
    let without_cost = |text: String| {
        let (before, rest) = text.split_once("cheaper by ").unwrap();
        let (cost, after) = rest.split_once(' ').unwrap();
        assert!(cost.parse::<f64>().unwrap() > 0.0);
        format!("{before}cheaper by ... {after}")
    };
    snapshot("explain_report", &without_cost(explanation.to_string()));
    let mut json: Value = serde_json::from_str(&explanation.to_json()).unwrap();
    assert!(json["kernels"][0]["estimated_ms"].as_f64().unwrap() > 0.0);
    json["kernels"][0]["estimated_ms"] = "...".into();
    snapshot("explain_json", &without_cost(format!("{json:#}")));
}

#[test]
fn the_example_is_summed_up_in_a_few_lines() {
    let program = compile(EXAMPLE, &Options::new().device(Device::soft()));
    let inputs = program.sample_inputs(0).unwrap();
    assert!(program.verify(&inputs.as_inputs()).unwrap().matches());
    snapshot("explain_summary", &program.explain().unwrap().summary());

    let profile = program.profile(&inputs.as_inputs(), 1).unwrap();
    let json: Value = serde_json::from_str(&profile.to_json()).unwrap();
    let product =
        json["steps"].as_array().unwrap().iter().find(|step| step["step"].to_string().contains("matmul"));
    assert_eq!(product.unwrap()["flops"], 2 * 4 * 64 * 64 * 128);
    assert_eq!(profile.times().len(), program.explain().unwrap().launches().len());

    let page = program.explain().unwrap().with_profile(&profile).unwrap().to_html();
    let shown = data_of(&page)["measured_ms"][0].as_f64().unwrap();
    approx::assert_relative_eq!(shown, profile.times()[0].as_secs_f64() * 1e3, max_relative = 1e-9);
    assert!(explain(EXAMPLE, &Options::new()).with_profile(&profile).is_err());
}

#[test]
fn a_line_for_several_places_holds_at_each() {
    let rules = "
      rule spell_out: reassociate { match tanh(x) rewrite sinh(x) / cosh(x) }
      rule swap: reassociate { match sinh(x) / cosh(x) rewrite sinh(x) * (1.0 / cosh(x)) }
      rule undo_exp: reassociate { match cosh(x) rewrite (exp(x) + exp(-x)) * 0.5 }
      rule only_long: exact { match tanh(x) when dim(x, 0) > 9000 rewrite tanh(-(-x)) }";
    let text = "fn main(x: f32[100], y: f32[1000]) {\n a = tanh(x)\n b = tanh(y)\n return a, b\n}";
    let report = explain(text, &Options::new().rules(Rules::empty().with_text(rules).unwrap())).to_string();
    let line = |start: &str| report.lines().find(|line| line.trim_start().starts_with(start)).unwrap();
    assert!(line("spell_out ×2").contains(" to "), "{report}");
    assert!(line("undo_exp ×2").contains("only forms that were not chosen need the value"), "{report}");
    assert!(line("dim(x, 0) > 9000").contains("at `a`, "), "{report}");
    assert!(!report.contains("another rewrite"), "none was kept\n{report}");
}

#[test]
fn estimates_follow_the_work() {
    let text = "fn main(x: f32[64, 256], y: f32[512, 256], w: f32[256, 256]) { return x @ w, y @ w }";
    let json: Value = serde_json::from_str(&explain(text, &Options::new()).to_json()).unwrap();
    let [short, tall] = [0, 1].map(|step| json["kernels"][step]["estimated_ms"].as_f64().unwrap());
    assert!((6.0..8.0).contains(&(tall / short)), "{short} and {tall}");
}

#[test]
fn listings_mark_what_is_done_once_and_skip_plain_stores() {
    let text =
        "fn main(x: f32[n, 64]) { return exp(x @ sin(weight(f32[64, 64], 1))) @ weight(f32[64, 64], 2) }";
    let explanation = explain(text, &Options::new());
    let lines_with = |explanation: &Explanation, listing: Listing, mark: &str| {
        let listed = explanation.listing(listing).unwrap();
        listed.lines().filter(|line| line.contains(mark)).map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(lines_with(&explanation, Listing::Kernels, "# "), ["# once: sin", "# matmul, exp"]);
    assert_eq!(lines_with(&explanation, Listing::Asm(Processor::Avx2), "once"), ["; once: sin"]);
    let marked = lines_with(&explanation, Listing::Optimized, "# once");
    assert!(marked.len() == 1 && marked[0].contains("sin("), "{marked:?}");
    let on_cuda = explain(text, &Options::new().device("cuda".parse::<Device>().unwrap()));
    assert_eq!(lines_with(&on_cuda, Listing::Cuda, "once"), ["// once: sin"]);
}

#[test]
fn listings_do_not_depend_on_the_lines_that_built_the_model() {
    let model = Model::build(|g| {
        let table = g.input("table", DType::F32, [Dim::named("n"), 8.into()]);
        let (indices, other) =
            (g.input("indices", DType::I64, [4]), g.input("other", DType::F32, [Dim::named("m"), 8.into()]));
        let weight = g.weight("", Tensor::new(&[8, 8], &[0.5f32; 64]).unwrap());
        g.output("y", (table + other).take(0, indices).matmul(weight.exp()).softmax(-1));
    });
    let explanation =
        tensmith::explain(model.unwrap(), &Options::new().device("cuda".parse::<Device>().unwrap())).unwrap();
    assert!(explanation.to_string().contains("reports.rs:"), "the report says where each op was built");
    let code = [Listing::Clif(Processor::Avx2), Listing::Asm(Processor::Avx2), Listing::Cuda];
    for listing in
        [Listing::Ir, Listing::Optimized, Listing::Schedule, Listing::Kernels].into_iter().chain(code)
    {
        let listed = explanation.listing(listing).unwrap();
        assert!(!listed.contains("reports"), "{listed}");
    }
}

#[test]
fn a_kernel_reads_the_same_whatever_surrounds_it() {
    let alone = explain("fn main(x: f32[n, 8]) {\n y = softmax(x)\n return y\n}", &Options::new());
    let text = "fn main(z: i32[5], x: f32[n, 8]) {\n w = z * z\n y = softmax(x)\n return w, y\n}";
    let among_others = explain(text, &Options::new());
    for listing in [Listing::Kernels, Listing::Clif(Processor::Aarch64), Listing::Asm(Processor::Avx512)] {
        assert_eq!(among_others.listing_for("y", listing).unwrap(), alone.listing(listing).unwrap());
        assert_ne!(among_others.listing(listing).unwrap(), alone.listing(listing).unwrap());
    }
    assert!(alone.listing_for("w", Listing::Kernels).is_err());
}

fn data_of(page: &str) -> Value {
    let data = page.split_once("id=\"data\">").unwrap().1.split_once("</script>").unwrap().0;
    serde_json::from_str(data).unwrap()
}

const MARKUP: &str = "</script><img src=x> /* data */";

/// The page for twelve layers whose nodes are named [`MARKUP`], and then a softmax.
fn page_of_layers() -> String {
    let model = Model::build(|g| {
        let (mut x, w) = (g.input("x", DType::F32, [4, 8]), g.input("w", DType::F32, [8, 8]));
        g.set_origin(MARKUP);
        (0..12).for_each(|_| x = x.matmul(w).tanh() + x);
        g.set_origin("head");
        g.output("y", x.softmax(-1));
    });
    tensmith::explain(model.unwrap(), &Options::new()).unwrap().to_html()
}

#[test]
fn the_page_folds_layers_and_keeps_names_as_text() {
    let page = page_of_layers();
    assert!(!page.contains("<img") && !page.contains(" src=\"") && !page.contains("href="));
    let data = data_of(&page);
    assert_eq!(data["report"]["kernels"][0]["nodes"][0], MARKUP);
    assert_eq!(data["before"]["frames"].to_string(), r#"[{"start":2,"rows":3,"count":12}]"#);
    assert_eq!(data["before"]["rows"].as_array().unwrap().len(), 6);
}

#[test]
fn a_browser_draws_the_page_and_answers_a_click() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("page.html");
    let click = r##"<script>
      const first = byId("details").textContent;
      document.querySelector("#after .row:last-of-type").click();
      const seen = [first, byId("details").textContent, document.querySelector("#after .frame").textContent];
      document.title = JSON.stringify([...seen, document.images.length]).replaceAll("<", "(").replaceAll(">", ")");
    </script>"##;
    std::fs::write(&path, page_of_layers() + click).unwrap();
    // Containers often cannot give the browser its sandbox. The page is ours, and needs no network.
    let browser = std::process::Command::new("chromium")
        .args(["--headless", "--no-sandbox", "--disable-background-networking", "--disable-component-update"])
        .arg(format!("--user-data-dir={}", folder.path().display()))
        .args(["--dump-dom".as_ref(), path.as_os_str()])
        .output();
    let Ok(browser) = browser else {
        return skip("chromium", "chromium is not on the PATH");
    };
    let drawn = String::from_utf8(browser.stdout).unwrap();
    let seen = drawn.split_once("<title>").unwrap().1.split_once("</title>").unwrap().0;
    let (first, clicked, repeats, images): (String, String, String, u32) =
        serde_json::from_str(seen).unwrap();
    assert!(first.contains("(/script)(img src=x)") && first.contains("tanh(") && images == 0, "{seen}");
    assert!(clicked.contains("head") && clicked.contains("reduce_max("), "{clicked}");
    assert!(clicked.contains("Time, estimated≈ ") && clicked.contains("% of a run"), "{clicked}");
    assert_eq!(repeats, "× 12");
}

#[test]
fn verify_finds_the_wrong_rule_among_right_ones() {
    let text = "fn main(x: f32[4, 8]) {
      a = x / 8.0
      b = abs(sin(a))
      c = b / 4.0
      d = softmax(c * 1.0)
      return d
    }";
    let wrong =
        Rules::builtin().with_text("rule sines_are_positive: exact { match abs(sin(x)) rewrite sin(x) }");
    let program = compile(text, &Options::new().rules(wrong.unwrap()));
    assert!(program.explain().unwrap().kept().len() > 1);
    let verification = program.verify(&program.sample_inputs(0).unwrap().as_inputs()).unwrap();
    let blame = (verification.matches(), verification.rule_at_fault(), verification.diverging_node());
    assert_eq!(blame, (false, Some("sines_are_positive"), Some("b")), "{verification}");
}
