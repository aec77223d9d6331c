//! An ONNX model with its inputs and expected outputs, as statements that end at `;` or with their line.
//!
//! | Statement | Meaning |
//! | --- | --- |
//! | `opset 11` | The default is 20 |
//! | `in x f32[n=2,2] 1 2 3 4` | An input and its value. A short list of numbers repeats |
//! | `weight w i64[] 7` | An initializer |
//! | `out y f32[2] 3 7` | An output and its expected value |
//! | `y z = Op a _ c int=1 float=1.0 ints=0,1 text=same graph=@g outer=$name` | A node; `_` is left out |
//! | `graph g INPUTS -> OUTPUTS` … `end` | A subgraph, written before its use |
//! | `function Name INPUTS -> OUTPUTS` … `end` | A function in the domain `local` |

use std::collections::HashMap;

use tensmith::{DType, Scalar, Tensor, Tensors};

use crate::onnx_files::{bytes, float, input, number, output};

#[derive(Default)]
pub struct Written {
    pub inputs: Tensors,
    pub expected: Tensors,
    /// The fields of the main graph, and the other fields of the model.
    pub graph: Vec<u8>,
    pub model: Vec<u8>,
}

impl Written {
    pub fn new(text: &str) -> Written {
        let (mut written, mut opset) = (Written::default(), 20);
        let (mut graphs, mut open) = (HashMap::new(), Vec::new());
        for statement in text.split(['\n', ';']) {
            let words: Vec<&str> = statement.split_whitespace().collect();
            match words[..] {
                [] => {}
                ["opset", version] => opset = version.parse().unwrap(),
                [role @ ("in" | "weight" | "out"), name, ty, ref values @ ..] => {
                    written.declare(role, name, ty, values);
                }
                ["graph" | "function", ..] => open.push((words, std::mem::take(&mut written.graph))),
                ["end"] => {
                    let (header, outer) = open.pop().unwrap();
                    let body = std::mem::replace(&mut written.graph, outer);
                    let (inputs, outputs) = split_at_word(&header[2..], "->");
                    if header[0] == "graph" {
                        let inputs = inputs.iter().flat_map(|name| bytes(11, bytes(1, name)));
                        let ports = inputs.chain(outputs.iter().flat_map(|name| output(name)));
                        graphs.insert(header[1], ports.chain(body).collect());
                    } else {
                        let ports = [names(4, inputs), names(5, outputs), bytes(10, "local")].concat();
                        written.model.extend(bytes(25, [bytes(1, header[1]), ports, body].concat()));
                    }
                }
                _ => {
                    let is_in_function = open.last().is_some_and(|(header, _)| header[0] == "function");
                    written.graph.extend(bytes(if is_in_function { 7 } else { 1 }, node(&words, &graphs)));
                }
            }
        }
        written.model.extend(bytes(8, number(2, opset)));
        written
    }

    pub fn file(&self) -> Vec<u8> {
        [number(1, 9), bytes(7, &self.graph), self.model.clone()].concat()
    }

    fn declare(&mut self, role: &str, name: &str, ty: &str, values: &[&str]) {
        let (dtype, axes) = ty.trim_end_matches(']').split_once('[').unwrap();
        let axes = axes.split_terminator(',').map(|axis| axis.split_once('=').unwrap_or((axis, axis)));
        let (declared, shape): (Vec<&str>, Vec<usize>) =
            axes.map(|(name, size)| (name, size.parse::<usize>().unwrap())).unzip();
        let dtype = DType::from_name(dtype).unwrap();
        assert!(shape.iter().product::<usize>().is_multiple_of(values.len()), "{name} has too many values");
        let value = |at: usize| Scalar::from_f64(dtype, values[at % values.len()].parse().unwrap());
        let tensor = Tensor::from_fn(dtype, &shape, value).unwrap();
        let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        self.graph.extend(match role {
            "in" => input(name, element_code(dtype), &declared),
            "out" => output(name),
            _ => stored(name, dtype, &sizes, &bytes(9, tensor.bytes())),
        });
        match role {
            "in" => self.inputs.insert(name, tensor),
            "out" => self.expected.insert(name, tensor),
            _ => None,
        };
    }
}

/// An initializer, with the fields that say where its data is.
pub fn stored(name: &str, dtype: DType, shape: &[i64], data: &[u8]) -> Vec<u8> {
    let shape = shape.iter().flat_map(|&size| number(1, size as u64)).collect();
    bytes(5, [shape, number(2, element_code(dtype)), bytes(8, name), data.to_vec()].concat())
}

fn element_code(dtype: DType) -> u64 {
    let names = "- f32 u8 i8 u16 i16 i32 i64 - bool f16 f64 u32 u64 - - bf16";
    names.split(' ').position(|name| name == dtype.name()).unwrap() as u64
}

fn split_at_word<'a>(words: &'a [&'a str], word: &str) -> (&'a [&'a str], &'a [&'a str]) {
    let at =
        words.iter().position(|other| *other == word).unwrap_or_else(|| panic!("no {word} in {words:?}"));
    (&words[..at], &words[at + 1..])
}

fn names(field: u64, names: &[&str]) -> Vec<u8> {
    names.iter().flat_map(|&name| bytes(field, if name == "_" { "" } else { name })).collect()
}

fn node(words: &[&str], graphs: &HashMap<&str, Vec<u8>>) -> Vec<u8> {
    let (outputs, call) = split_at_word(words, "=");
    let (domain, op) = call[0].rsplit_once('.').unwrap_or(("", call[0]));
    let operands = call[1..].iter().flat_map(|&word| match word.split_once('=') {
        Some((name, value)) => bytes(5, [bytes(1, name), attribute(value, graphs)].concat()),
        None => names(1, &[word]),
    });
    [names(2, outputs), bytes(4, op), bytes(7, domain), operands.collect()].concat()
}

fn attribute(value: &str, graphs: &HashMap<&str, Vec<u8>>) -> Vec<u8> {
    let (data, kind) = if let Some(name) = value.strip_prefix('@') {
        (bytes(6, &graphs[name]), 5)
    } else if let Some(name) = value.strip_prefix('$') {
        (bytes(21, name), 0)
    } else if value.contains(',') {
        (value.split_terminator(',').flat_map(|x| number(8, x.parse::<i64>().unwrap() as u64)).collect(), 7)
    } else if let Ok(integer) = value.parse::<i64>() {
        (number(3, integer as u64), 2)
    } else if let Ok(real) = value.parse::<f32>() {
        (float(2, real), 1)
    } else {
        (bytes(4, value), 3)
    };
    [data, number(20, kind)].concat()
}
