//! Integer division, powers and pooling, and which node a failed check names.

use tensmith::{DType, Device, ErrorKind, Listing, Model, Options, Tensor};

use crate::harness::compile;

fn devices() -> Vec<Device> {
    let mut devices = vec![Device::cpu(), Device::soft()];
    let probe = Model::parse("fn main(x: f32[1]) { return -x }").unwrap();
    if tensmith::compile(probe, &Options::new().device(Device::cuda(0)).strict_device()).is_ok() {
        devices.push(Device::cuda(0));
    }
    devices
}

fn integers(dtype: DType, values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap().cast(dtype).unwrap()
}

/// The output `y` of `body`, which reads two vectors `a` and `b`.
fn run(body: &str, device: &Device, a: &Tensor, b: &Tensor) -> tensmith::Result<Vec<i128>> {
    let text = format!("fn main(a: {}[n], b: {}[n]) {{ {body}\n return y }}", a.dtype(), b.dtype());
    let program = compile(&text, &Options::new().device(device.clone()).min_batch(0));
    let outputs = program.run(&[("a", a.as_ref()), ("b", b.as_ref())])?;
    Ok(outputs["y"].iter().map(|element| element.as_int().unwrap()).collect())
}

#[test]
fn a_divisor_of_zero_is_an_error_that_names_its_node() {
    let bodies = [
        "q = a / b\n y = q + 1",
        "q = a % b\n y = sum(q)",
        "safe = b / a\n q = safe / b\n y = q % a",
        "q = a / 0\n y = q + b",
        "q = a / slice(b, 0, 36, 1)\n y = q + 1",
        "q = a / b\n y = take(q, [36])",
        "q = cast([6, 6], dtype(a)) / cast([2, 0], dtype(a))\n y = concat(a, b, q, axis = 0)",
    ];
    let mut divisors = [3; 37];
    divisors[36] = 0;
    for device in devices() {
        for (body, dtype) in bodies.iter().zip([DType::I64, DType::U8, DType::I32].iter().cycle()) {
            let text = format!("fn main(a: {dtype}[37], b: {dtype}[37]) {{ {body}\n return y }}");
            let options = Options::new().device(device.clone()).min_batch(0);
            let inputs = [integers(*dtype, &[7; 37]), integers(*dtype, &divisors)];
            // A division of constants fails as the program is compiled.
            let error = tensmith::compile(Model::parse(&text).unwrap(), &options)
                .and_then(|program| program.run(&[("a", inputs[0].as_ref()), ("b", inputs[1].as_ref())]))
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::DivisionByZero, "{body}: {error}");
            assert!(error.to_string().starts_with("an integer is divided by zero, at node `q`\n"), "{error}");
        }
    }
}

#[test]
fn other_divisions_succeed() {
    let a = integers(DType::I32, &[i32::MIN.into(), 7, -7]);
    let b = integers(DType::I32, &[-1, 2, 2]);
    let none = integers(DType::I32, &[]);
    for device in devices() {
        assert_eq!(run("y = a / b", &device, &a, &b).unwrap(), [i32::MIN.into(), 3, -3]);
        assert_eq!(run("y = a % b", &device, &a, &b).unwrap(), [0, 1, -1]);
        assert_eq!(run("y = sum(a / sum(b))", &device, &none, &none).unwrap(), [0]);
    }
}

#[test]
fn a_bad_index_names_the_one_node_at_fault() {
    let bodies = [
        "first = take(a, a)\n second = take(a, b)\n y = first + second",
        "first = take(b, a)\n second = scatter(a, b, first)\n y = second",
        "squares = a * a\n negated = -squares\n second = take(negated, slice(b, 0, 1, 1))\n y = second + 1",
    ];
    let a = integers(DType::I64, &[0, 1, 2]);
    let b = integers(DType::I64, &[0, -4, 2]);
    for device in devices() {
        for body in bodies {
            let error = run(body, &device, &a, &b).unwrap_err().to_string();
            let expected = "index -4 is out of range for an axis of size 3, at node `second`\n";
            assert!(error.starts_with(expected), "{body}: {error}");
        }
    }
}

#[test]
fn integer_powers_are_exact_and_wrap() {
    let bases = [0, 1, -1, 2, -2, 3, 46341, 94906267, 1000000007];
    let exponents = [0, 1, 2, 3, 39, 64, 101, -1, -2];
    let pairs = bases.iter().flat_map(|&base| exponents.map(|exponent| (base, exponent)));
    let (a, b): (Vec<i64>, Vec<i64>) = pairs.unzip();
    for dtype in [DType::I8, DType::I64] {
        let (a, b) = (integers(dtype, &a), integers(dtype, &b));
        let expected = |exponent_at: &dyn Fn(usize) -> i128| -> Vec<i128> {
            let power = |at: usize| match (a.at(at).as_int().unwrap() as i64, exponent_at(at)) {
                (base, exponent) if exponent < 0 && base.abs() != 1 => 0,
                (base, exponent) => base.wrapping_pow(exponent.unsigned_abs() as u32),
            };
            let powers: Vec<i64> = (0..a.len()).map(power).collect();
            integers(dtype, &powers).iter().map(|power| power.as_int().unwrap()).collect()
        };
        let powers = run("y = pow(a, b)", &Device::cpu(), &a, &b).unwrap();
        assert_eq!(powers, expected(&|at| b.at(at).as_int().unwrap()), "{dtype}");
        for exponent in [0, 2, 39, -1, -2] {
            let powers = run(&format!("y = pow(a, {exponent})"), &Device::cpu(), &a, &b).unwrap();
            assert_eq!(powers, expected(&|_| exponent), "{dtype} to the power of {exponent}");
        }
    }
}

#[test]
fn a_size_beside_a_narrow_integer_must_fit_it() {
    let bytes = |len: usize| integers(DType::U8, &vec![0; len]);
    assert_eq!(run("y = max(a + n)", &Device::cpu(), &bytes(255), &bytes(255)).unwrap(), [255]);
    let error = run("y = max(a + n)", &Device::cpu(), &bytes(256), &bytes(256)).unwrap_err();
    assert_eq!(error.to_string(), "node `y` needs n <= 255, but n = 256");
}

#[test]
fn max_pooling_moves_ahead_of_dequantizing_unless_the_integers_wrap() {
    let cases = [
        ("u8", "cast(x, f32) * 0.5", true),
        ("i8", "cast(x, f32)", true),
        ("i8", "cast(cast(x, i32) - 100, f32) * 0.5", true),
        ("u8", "cast(-3 + cast(x, i16), f32)", true),
        ("u8", "cast(x - 100, f32) * 0.5", false),
        ("i8", "cast(100 + x, f32) * 0.5", false),
        ("i8", "cast(cast(x, u16), f32) * 0.5", false),
        ("u8", "cast(cast(x, i8), f32) * 0.5", false),
    ];
    for (dtype, dequantized, pools_x) in cases {
        let text = format!(
            "fn main(x: {dtype}[1, 32, 32, 16]) {{
               padded = pad({dequantized}, -inf, before = [0, 1, 1, 0], after = [0, 1, 1, 0])
               windows = view(padded, [1, 16, 3, 16, 3, 16], strides = [0, 1088, 544, 32, 16, 1])
               return y = max(windows, axes = [2, 4])
             }}"
        );
        let program = compile(&text, &Options::new());
        let bytes: Vec<u8> = (0..32 * 32 * 16u32).map(|index| (index * index % 257) as u8).collect();
        let x = Tensor::from_bytes(DType::from_name(dtype).unwrap(), &[1, 32, 32, 16], &bytes).unwrap();
        assert!(program.verify(&[("x", x.as_ref())]).unwrap().matches(), "{text}");
        let graph = program.explain().unwrap().listing(Listing::Optimized).unwrap();
        assert_eq!(graph.contains("pad(x, "), pools_x, "{graph}");
    }
}
