//! The rule language, through its text: what loads, what each mistake says, and what matches.

use tensmith_ir::text;

use crate::RuleSet;
use crate::guards::{Parameter, Setting};

fn loaded(text: &str) -> Result<RuleSet, String> {
    let mut set = RuleSet::empty();
    set.add_text("mine.rules", text).map_err(|error| error.to_string())?;
    Ok(set)
}

fn rule(body: &str) -> String {
    format!("rule mine: exact {{ {body} }}")
}

/// The programs that a rule makes of `fn main(inputs) { return result }`.
fn applied(body: &str, inputs: &str, result: &str, setting: Setting<'_>) -> Result<Vec<String>, String> {
    let graph = text::parse(&format!("fn main({inputs}) {{ return {result} }}")).unwrap();
    let rewritten = loaded(&rule(body))?.rules()[0].apply(&graph, setting, &[]);
    Ok(rewritten.map_err(|error| error.to_string())?.iter().map(ToString::to_string).collect())
}

/// Asserts that an error has the caret under `marked`, and says each of `phrases`.
#[track_caller]
fn assert_points_at(error: &str, marked: &str, phrases: &[&str]) {
    let [_, line, carets, ..] = error.lines().collect::<Vec<_>>()[..] else { panic!("no caret in: {error}") };
    let under: String =
        line.chars().zip(carets.chars()).filter(|&(_, mark)| mark == '^').map(|x| x.0).collect();
    assert_eq!(under, marked, "{error}");
    assert!(error.starts_with("mine.rules:") && phrases.iter().all(|x| error.contains(x)), "{error}");
}

#[test]
fn a_mistake_shows_the_line_with_a_caret() {
    let error = loaded("rule mine: exact {\n  match   rleu(x)\n  rewrite x\n}").unwrap_err();
    let expected = "\
mine.rules:2:11: unknown function `rleu`
 2 |   match   rleu(x)
   |           ^^^^
help: did you mean `relu`?";
    assert_eq!(error, expected);
}

#[test]
fn each_mistake_in_a_heading_has_its_message() {
    #[rustfmt::skip]
    let cases: &[(&str, &str, &[&str])] = &[
        ("rules a: exact {}", "rules", &["expected `rule`"]),
        ("rule a {", "{", &["expected `:`", "say what the rule does to numbers"]),
        ("rule a: fast {", "fast", &["unknown class of numerics `fast`", "`reassociate`"]),
        ("rule a: approximate {", "{", &["expected `within`", "state the error"]),
        ("rule a: approximate within some {", "some", &["expected a number"]),
        ("rule a: exact { rewrite x }", "rewrite", &["expected `match`"]),
        ("rule fold_constants: exact {", "fold_constants", &["already a rule named"]),
        ("rule a: exact { match -x rewrite x } rule a: exact {", "a", &["already a rule named `a`", "--disable"]),
        ("rule größe: exact {", "ö", &["unexpected character"]),
    ];
    for (text, marked, phrases) in cases {
        assert_points_at(&loaded(text).unwrap_err(), marked, phrases);
    }
}

#[test]
fn each_mistake_in_a_body_has_its_message() {
    #[rustfmt::skip]
    let cases: &[(&str, &str, &[&str])] = &[
        ("match relu(x rewrite x", "rewrite", &["expected `,` or `)`"]),
        ("match relu(x) then x", "then", &["expected `,`, `when`, `let` or `rewrite`"]),
        ("match -x let y = x when on_gpu rewrite y", "when", &["expected `let` or `rewrite`"]),
        ("match x rewrite x", "x", &["must call a function"]),
        ("match -x, x = exp(y) rewrite x", "x", &["`x` is bound already", "name a part before"]),
        ("match -pi, exp(x) rewrite x", "-pi", &["must call a function"]),
        ("match f32 = exp(x) rewrite x", "f32", &["cannot name a variable"]),
        ("match softmax(x, x) rewrite x", "x", &["both a tensor and a number", "const(x)"]),
        ("match x + [1, 2] rewrite x", "[1, 2]", &["must be one number"]),
        ("match x + [y] rewrite x", "[y]", &["expected a name, a number or a call"]),
        ("match x - optional(y) rewrite x", "optional", &["only the mask of `attention`"]),
        ("match take(x, i) rewrite x", "take", &["cannot stand in a pattern", "--emit ir"]),
        ("match sum(x, keep = false) rewrite x", "false", &["keeps its axes", "`reshape`"]),
        ("match is_nan(exp(x)) rewrite x", "exp(x)", &["takes a name here"]),
        ("match repeat(x, 0, n) rewrite x", "x", &["write `_`"]),
        ("match x * const(2) rewrite x", "const", &["takes one name"]),
        ("match either(-x) rewrite x", "either", &["two or more"]),
        ("match either(x + y, -x) rewrite x", "-x", &["does not bind `y`"]),
        ("match softmax(x, a + 1) rewrite x", "a + 1", &["cannot compute with its names", "`when`"]),
        ("match softmax(x, axes = a) rewrite x", "axes", &["unknown attribute `axes`", "did you mean `axis`?"]),
        ("match softmax(x, 0.5) rewrite x", "0.5", &["expected an axis"]),
        ("match relu(x, y) rewrite x", "y", &["no place for this argument", "`relu(x)`"]),
        ("match maximum(x) rewrite x", "maximum", &["needs its operand"]),
        ("match -x, exp(y) rewrite x, y", "exp(y)", &["shares no tensor"]),
        ("match -x, exp(x) rewrite x", "rewrite", &["replacements is 1", "roots is 2"]),
        ("match -x when is_flaot(x) rewrite x", "is_flaot", &["unknown guard", "did you mean `is_float`?"]),
        ("match -x when is_float rewrite x", "is_float", &["wrong number of arguments", "`is_float(tensor)`"]),
        ("match -x when is_float(-x) rewrite x", "-x", &["the name of a tensor"]),
        ("match -x when is_float(y) rewrite x", "y", &["`y` is not bound"]),
        ("match -x when x > 0 rewrite x", "x", &["value is not known", "const(c)"]),
        ("match -x when 1 rewrite x", "1", &["expected a guard or a comparison"]),
        ("match -x let x = -x rewrite x", "x", &["`x` is bound already"]),
        ("match -input rewrite imput", "imput", &["`imput` is not bound", "did you mean `input`?"]),
        ("match a + b rewrite total", "total", &["the names here are: a, b"]),
        ("match -x rewrite gleu(x)", "gleu", &["unknown function", "did you mean `gelu`?"]),
        ("match -x rewrite cast(x)", "cast", &["`cast` needs `dtype`", "`cast(x, dtype)`"]),
    ];
    for (body, marked, phrases) in cases {
        assert_points_at(&loaded(&rule(body)).unwrap_err(), marked, phrases);
    }
}

#[test]
fn an_ill_typed_replacement_is_shown_at_its_place() {
    let error = |body| applied(body, "x: f32[2, 3]", "-x", Setting::CPU).unwrap_err();
    assert_points_at(&error("match -x rewrite f16(x)"), "f16(x)", &["is f16[2, 3]", "replaces is f32[2, 3]"]);
    assert_points_at(&error("match -x rewrite matmul(x, x)"), "matmul", &[]);
}

#[test]
fn patterns_past_the_limits_are_refused() {
    let doubling: String = (0..40).map(|level| format!("p{} = p{level} + p{level}, ", level + 1)).collect();
    let wide = loaded(&rule(&format!("match {doubling} -p40 rewrite p0"))).unwrap_err();
    assert!(wide.contains("more parts than the limit of 256"), "{wide}");
    let deep = loaded(&rule(&format!("match {}x rewrite x", "exp(".repeat(100_000)))).unwrap_err();
    assert!(deep.contains("128"), "{deep}");
}

#[test]
fn a_file_with_a_mistake_adds_none_of_its_rules() {
    let mut set = RuleSet::empty();
    set.add_text("mine.rules", "rule a: exact { match -x rewrite -x } rule b").unwrap_err();
    assert!(set.rules().is_empty());
}

#[test]
fn a_guard_hides_a_built_in_one_but_cannot_be_defined_twice() {
    let mut set = RuleSet::empty();
    set.add_guard("is_float", &[], |_| Ok(())).unwrap();
    set.add_text("mine.rules", "rule a: exact { match -x  when is_float  rewrite -x }").unwrap();
    let error = set.add_guard("is_float", &[Parameter::Value], |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("already a guard named `is_float`"), "{error}");
}

#[test]
fn a_rule_takes_the_place_of_a_built_in_one_of_its_name() {
    let mut set = RuleSet::builtin();
    set.add_text("mine.rules", "rule mul_one: exact { match 1 * x  rewrite x }").unwrap();
    assert_eq!(Vec::from_iter(set.find("mul_one").unwrap().iter().map(|rule| &*rule.family)), ["mine"]);
}

#[test]
fn crlf_a_bom_tabs_and_non_ascii_comments_load() {
    let text = "\u{feff}# Zwei Vorzeichen: −(−x) = x,\r\n#\t二重否定 🙂\r\nrule\ttwice:\texact {\r\n\
                \tmatch\t-(-x)\t# α\r\n\trewrite\tx\r\n}\r\n# без конца";
    let set = loaded(text).unwrap();
    assert_eq!(set.rules()[0].reason, "Zwei Vorzeichen: −(−x) = x, 二重否定 🙂");
    let error = loaded(&text.replace("rewrite\tx", "rewrite\ty")).unwrap_err();
    assert_points_at(&error, "y", &["mine.rules:5:10:"]);
    assert_eq!(loaded(&text.replace('\n', "")).unwrap().rules()[0].name.to_string(), "twice");
}

#[test]
fn patterns_and_guards_admit_just_what_they_say() {
    let inputs = "x: f32[2, 3], y: f32[2, 3], row: f32[3], s: f32[n, 4], h: f16[3], i: i32[3]";
    #[rustfmt::skip]
    let cases = [
        // The pattern and its guards, a result where it fires, and one where it does not.
        ("exp(a) + b", "y + exp(x)", "y - exp(x)"),
        ("exp(a) - b", "exp(x) - y", "y - exp(x)"),
        ("a * a", "x * x", "x * y"),
        ("exp(a) + b", "x + exp(row)", "x + log(row)"),
        ("a * 0.1", "h * 0.1", "h * 0.11"),
        ("a + -0.0", "x + -0.0", "x + 0.0"),
        ("a * const(c) when c > 1", "x * 2.0", "x * 0.5"),
        ("softmax(a)", "softmax(x, 1)", "softmax(x, 0)"),
        ("softmax(a, -2)", "softmax(x, 0)", "softmax(x, 1)"),
        ("softmax(sum(a, [axis]), axis)", "softmax(sum(x, [0]), 0)", "softmax(sum(x, [1]), 0)"),
        ("e = exp(a), e / (e + b)", "exp(x) / (y + exp(x))", "exp(x) / (y + exp(y))"),
        ("either(sin(a), cos(a))", "cos(x)", "tan(x)"),
        ("transpose(a)", "permute(x, [1, 0])", "reshape(x, [3, 2])"),
        ("a > b", "y < x", "y <= x"),
        ("-a when is_half(a) or is_integer(a)", "-i", "-x"),
        ("-a when is_float(a) and not is_half(a)", "-x", "-h"),
        ("-a when dtype(a) == f16", "-h", "-x"),
        ("-a when rank(a) == 1", "-row", "-x"),
        ("-a when is_contiguous(a)", "-x", "-transpose(x)"),
        ("a + b when is_broadcast(b)", "x + row", "x + y"),
        ("a + b when is_constant(b)", "row + exp(f32([1, 2, 3]))", "x + y"),
        ("e = exp(a) when used_once(e)", "-exp(x)", "-exp(x), abs(exp(x))"),
        ("e = exp(a) when users_pointwise(e)", "-transpose(exp(x))", "sum(exp(x))"),
        // What is not known refuses, and so does its negation.
        ("-a when dim(a, 0) > 1", "-x", "-s"),
        ("-a when not dim(a, 0) > 2", "-x", "-s"),
    ];
    for (pattern, fires, spares) in cases {
        let mut set = RuleSet::empty();
        let rule = &set.add_text("", &rule(&format!("match {pattern} rewrite 0"))).unwrap()[0];
        let fires_on = |result: &str| {
            let graph = text::parse(&format!("fn main({inputs}) {{ return {result} }}")).unwrap();
            !rule.apply(&graph, Setting::CPU, &[]).unwrap().is_empty()
        };
        assert!(fires_on(fires), "`{pattern}` should fire on `{fires}`");
        assert!(!fires_on(spares), "`{pattern}` should not fire on `{spares}`");
    }
}

#[test]
fn guards_see_the_device() {
    let count = |setting| applied("match -x when on_gpu rewrite x", "x: f32[]", "-x", setting).unwrap().len();
    assert_eq!((count(Setting::CPU), count(Setting::SOFT)), (0, 1));
}

#[test]
fn a_replacement_computes_attributes_and_shapes() {
    let body = "match mean(x, [a]) let n = dim(x, a) rewrite sum(x, [a - rank(x)]) * (1 / n)";
    let rewritten = applied(body, "x: f32[4, 3]", "mean(x, [0])", Setting::CPU).unwrap();
    assert!(rewritten[0].contains("sum(x, axes = [0])") && rewritten[0].contains("* 0.25"), "{rewritten:?}");
}

#[test]
fn every_built_in_rule_gives_its_reason() {
    for rule in RuleSet::builtin().rules() {
        assert!(rule.reason.ends_with('.'), "{}", rule.name);
    }
}

#[test]
fn every_file_of_the_library_is_built_in() {
    let library = RuleSet::builtin();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/rules")).unwrap() {
        let path = entry.unwrap().path();
        let family = path.file_stem().unwrap().to_str().unwrap();
        assert!(library.find(family).is_ok(), "add `{family}` to `LIBRARY` in patterns/src/set.rs");
    }
}

#[test]
fn the_manual_lists_the_rules_and_guards_as_they_are() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/rules.md");
    let page = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let fresh = format!("{}{}", &page[..page.find("### `").unwrap()], RuleSet::builtin().reference());
    if std::env::var_os("TENSMITH_UPDATE_DOCS").is_some() {
        return std::fs::write(path, fresh).unwrap();
    }
    assert!(page == fresh, "docs/rules.md is stale: run this test with TENSMITH_UPDATE_DOCS=1");
}
