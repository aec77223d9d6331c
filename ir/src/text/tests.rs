use super::*;

/// Programs that are already as the printer writes them.
const PRINTED: &[&str] = &[
    "fn main(bias: f32[4, 1, 8], a: f32[4, m, 2], b: f32[4, 2, 8]) where m in 1..=512 {
  t0: f32[4, m, 8] = broadcast(bias, [4, m, 8])
  y: f32[4, m, 8] = baddbmm(t0, a, b, alpha = 0.8, beta = 0.2)
  half: f32[4, m, 8] = 0.5 * y
  return half
}
",
    r#"fn main("a/b": f16["inf", 6] strides [0, 1], cache: u64[2]) {
  require "inf" <= 7
  t0: f16[6, "inf"] = permute("a/b", [1, 0])
  t1: f16["inf", 2] = slice("a/b", axis = 1, start = 5, len = 2, step = -2)
  t2: f16[6*"inf"] = view(view("a/b", [6, "inf"], strides = [1, 6]), [6*"inf"], strides = [1])
  t3: u64[2] = cache + 18446744073709551615
  k = f32([[1.0, nan], [-inf, -0.0]])
  next cache = t3
  return t0, t1, t2, k, ones = broadcast(i8(1), [2]), "é\n" = k
}
"#,
    "fn main(x: f32[n], c: bool[], count: i64[]) where k in 0..=9, trips in 0.. {
  y: f32[n] = if(c, x) (x: f32[n]) {
    y: f32[n] = -x
    return y
  } else (x: f32[n]) {
    return x
  }
  last: f32[n], all: f32[trips, n] = loop(count, bool(true), y, carried = 1) (i: i64[], y: f32[n]) {
    twice: f32[n] = y + y
    return again = bool(true), twice, y
  }
  bound: i64[] = bind_dim(count, k)
  steps: i64[k] = iota(k)
  return last, all, steps
}
",
    "fn main(x: u8[17]) {
  w = weight(u8[17], data = \"000102030405060708090a0b0c0d0e0fff\")
  y: u8[17] = x & w
  return y
}
",
];

#[test]
fn printed_programs_read_back() {
    for &source in PRINTED {
        assert_eq!(print(&parse(source).unwrap(), Detail::Weights), source);
    }
}

#[test]
fn other_encodings_of_space_and_comments_load() {
    let plain = parse("fn main(x: f32[2]) { y = x * (1 / 4); return y }").unwrap().to_string();
    assert!(plain.contains("x * 0.25"));
    let source =
        "\u{feff}# größe\r\nfn main(\r\n\tx: f32[2],\r\n) {\r\n\ty = x * 2.5e-1 # ¼\r\n\treturn y\r\n}\r\n";
    assert_eq!(parse(source).unwrap().to_string(), plain);
}

#[test]
fn an_error_shows_its_line_and_the_nearest_name() {
    let error = parse_file("a.tir", "fn main(x: f32[2]) {\r\n  y = gelo(x)\r\n  return y\r\n}").unwrap_err();
    let expected =
        "a.tir:2:7: unknown function `gelo`\n 2 |   y = gelo(x)\n   |       ^^^^\nhelp: did you mean `gelu`?";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn each_mistake_is_named() {
    let deep = format!("return {}x", "-".repeat(100_000));
    let long = format!("return x{}", " + x".repeat(100_000));
    let cases = [
        ("return z", "unknown name `z`"),
        ("return x +", "expected an expression, but found `}`"),
        ("y = x", "expected `return`, but found `}`"),
        ("return x $ 1", "unexpected character '$'"),
        ("return \"x", "this quote is not closed on its line"),
        ("return 1x", "this is not a number"),
        ("return x + i", "add(f32[2, 3], i32[2, 3]): f32 and i32 differ; add a cast"),
        ("return i * 0.5", "0.5 is not a value of i32"),
        ("return max(x, 0)", "expected a list of axes, but found `0`"),
        ("return softmax(x, axs = 1)", "unknown attribute `axs`"),
        ("return softmax(x, 0, axis = 1)", "`axis` is given twice"),
        ("return softmax(x, 2)", "f32[2, 3] has no axis 2"),
        ("return reshape(x)", "`reshape` needs `shape`"),
        ("return matmul(x)", "`matmul` needs its operand `b`"),
        ("return relu(x, x)", "`relu` has no place for this argument"),
        ("return cast(x, float)", "unknown dtype `float`"),
        ("return slice(x, 1, 2, 2)", "axis 1 of f32[2, 3] has no 2 elements from 2, 1 apart"),
        ("return view(x, [7], [1])", "this view reads positions 0 to 6, which are not all in f32[2, 3]"),
        ("return f32([[1], [2, 3]])", "the rows of this literal differ in length"),
        ("return weight(f32[99])", "a weight needs its elements, from one source"),
        ("return weight(f32[99999, 99999], seed = 1)", "a seeded weight has at most 268435456 elements"),
        ("return x * (1 / n)", "a division of sizes is ambiguous here"),
        ("return iota(n / 0)", "this size overflows, or divides by 0"),
        ("y: f32[3] = x return y", "the value is f32[2, 3], not f32[3]"),
        ("require n < 0 return x", "this holds for no sizes"),
        ("next x = i return", "the state is f32[2, 3], but this is i32[2, 3]"),
        ("return x, x", "two outputs have this name"),
        (&deep, "this expression nests deeper than the limit of 128"),
        (&long, "this expression nests deeper than the limit of 128"),
    ];
    for (body, message) in cases {
        let error =
            parse(&format!("fn main(x: f32[2, 3], i: i32[2, 3], v: f32[n]) {{ {body} }}")).unwrap_err();
        assert_eq!(error.message(), message);
    }
}

#[test]
fn the_deepest_expression_fits_the_stack() {
    let depth = MAX_DEPTH - 1;
    let source = format!("fn main(x: f32[2]) {{ return {}x{} }}", "exp(".repeat(depth), ")".repeat(depth));
    assert_eq!(parse(&source).unwrap().len(), MAX_DEPTH);
}
