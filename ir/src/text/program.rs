//! Reads a function, statement by statement, into a graph.
//!
//! Invariant: every node's origin is the name that its statement gives a value.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Argument, Definitions, Diagnostic, Form, Name, Parser, Scope, SourceSpan, Syntax, Token};
use crate::registry::{AttributeKind, Datum};
use crate::{
    Branches, Builder, DType, Dim, Expr, Graph, LoopSpec, MAX_NESTING, Op, Region, Relation, Symbol, Type,
};

/// Reads any definitions of ops, then `fn name(inputs) { .. }`, and nothing after it.
pub(super) fn read(source: &str) -> Result<Graph, Diagnostic> {
    let mut parser = Parser::new(source)?;
    let mut outer = Outer::default();
    while parser.at("op") {
        outer.definitions.read(&mut parser)?;
    }
    parser.expect("fn").map_err(|error| error.with_help("a program starts like `fn main(x: f32[8]) {`"))?;
    parser.name()?;
    let mut places = Places::default();
    let graph = read_function(&mut parser, &outer, &mut places)?;
    if *parser.token() != Token::End {
        return Err(parser.expected("the end of the text"));
    }
    graph.verify().map_err(|error| {
        places.get(&error.node).copied().unwrap_or(parser.previous_span()).error(error.cause)
    })?;
    Ok(graph)
}

/// Where each name was first given a value, for the verifier's errors.
type Places = FxHashMap<String, SourceSpan>;

/// What a region sees of the functions around it.
#[derive(Default)]
struct Outer {
    sizes: FxHashMap<String, Datum>,
    bound: Vec<Symbol>,
    definitions: Definitions,
    nesting: usize,
}

/// `name`, `name: type`, or for an input `name: type strides [..]`.
struct Declaration {
    name: Name,
    ty: Option<Syntax>,
    strides: Option<Syntax>,
}

struct Reader<'a, 's, 'g> {
    parser: &'a mut Parser<'s>,
    places: &'a mut Places,
    g: &'g Builder,
    scope: Scope<'g>,
    /// The symbols that have values at this point of a run.
    bound: Vec<Symbol>,
    /// How many of the graph's nodes have been searched for symbols that they bind.
    searched: usize,
    nesting: usize,
}

fn read_function(parser: &mut Parser<'_>, outer: &Outer, places: &mut Places) -> Result<Graph, Diagnostic> {
    let g = Builder::new();
    g.set_definitions(outer.definitions.clone());
    let mut scope = Scope::new(&g);
    scope.data.clone_from(&outer.sizes);
    let mut reader = Reader {
        parser,
        places,
        g: &g,
        scope,
        bound: outer.bound.clone(),
        searched: 0,
        nesting: outer.nesting,
    };
    reader.signature()?;
    reader.parser.expect("{")?;
    while !reader.parser.eat("return")? {
        reader.statement()?;
        reader.parser.eat(";")?;
    }
    reader.outputs()?;
    Ok(g.inspect(Graph::compacted))
}

fn declaration(parser: &mut Parser<'_>) -> Result<Declaration, Diagnostic> {
    let name = parser.name()?;
    let ty = if parser.eat(":")? { Some(parser.expression()?) } else { None };
    let strides = if ty.is_some() && parser.eat("strides")? { Some(parser.expression()?) } else { None };
    Ok(Declaration { name, ty, strides })
}

impl<'g> Reader<'_, '_, 'g> {
    fn signature(&mut self) -> Result<(), Diagnostic> {
        self.parser.expect("(")?;
        let inputs = self.parser.separated(")", &mut declaration)?;
        let mut more = self.parser.eat("where")?;
        while more {
            self.range()?;
            more = self.parser.eat(",")?;
        }
        for Declaration { name, ty, strides } in inputs {
            let missing = || {
                name.span
                    .error("an input needs a type")
                    .with_help(format!("write `{}: f32[2, n]`", name.text))
            };
            let ty = ty.ok_or_else(missing)?;
            ty.children().into_iter().skip(1).chain(&strides).for_each(|sizes| self.declare_symbols(sizes));
            let (ty, span) = (self.scope.ty(&ty)?, ty.span);
            self.begin(&name);
            let input = match strides {
                Some(strides) => {
                    let strides = self.scope.attribute(&strides, AttributeKind::Sizes)?;
                    let strides: Vec<Dim> =
                        strides.as_list().into_iter().flatten().filter_map(Datum::as_size).collect();
                    self.g.strided_input(&name.text, ty.dtype, &ty.shape, &strides)
                }
                None => self.g.input(&name.text, ty.dtype, &ty.shape),
            };
            self.bound.extend(ty.shape.iter().filter_map(|dim| dim.as_symbol()));
            let input = self.scope.built(input, name.span.to(span))?;
            self.scope.tensors.insert(name.text, input);
        }
        Ok(())
    }

    /// `n in 1..=512`, or `n in 1..` with no upper limit.
    fn range(&mut self) -> Result<(), Diagnostic> {
        let name = self.parser.name()?;
        self.parser.expect("in")?;
        let least = self.limit()?;
        let greatest = if self.parser.eat("..=")? {
            self.limit()?
        } else {
            self.parser.expect("..").map(|_| Symbol::LARGEST)?
        };
        if least > greatest {
            return Err(name.span.to(self.parser.previous_span()).error("this range is empty"));
        }
        self.scope
            .data
            .insert(name.text.clone(), Datum::Size(Symbol::ranged(&name.text, least, greatest).into()));
        Ok(())
    }

    fn limit(&mut self) -> Result<i64, Diagnostic> {
        if matches!(self.parser.token(), Token::Word(_)) {
            return Err(self.parser.expected("an integer"));
        }
        let limit = self.parser.expression()?;
        self.scope.size(&limit)?.as_const().ok_or_else(|| limit.span.error("a range has fixed limits"))
    }

    /// Makes each new name in `sizes` a symbol.
    fn declare_symbols(&mut self, sizes: &Syntax) {
        if let Some(name) = sizes.as_name() {
            self.scope.data.entry(name.into()).or_insert_with(|| Datum::Size(Dim::named(name)));
        }
        sizes.children().into_iter().for_each(|child| self.declare_symbols(child));
    }

    /// Attributes what is built next to `name`.
    fn begin(&mut self, name: &Name) {
        self.g.set_origin(&name.text);
        self.scope.label.clone_from(&name.text);
        self.places.entry(name.text.clone()).or_insert(name.span);
    }

    fn statement(&mut self) -> Result<(), Diagnostic> {
        if self.parser.eat("require")? {
            return self.requirement();
        }
        if self.parser.at("}") {
            return Err(self.parser.expected("`return`"));
        }
        if self.parser.eat("next")? {
            return self.next_state();
        }
        let mut targets = vec![declaration(self.parser)?];
        while self.parser.eat(",")? {
            targets.push(declaration(self.parser)?);
        }
        if let Some(strides) = targets.iter().find_map(|target| target.strides.as_ref()) {
            return Err(strides.span.error("only an input has strides"));
        }
        self.parser.expect("=")?;
        self.begin(&targets[0].name);
        let value = self.parser.expression()?;
        let values = match (&value.form, &targets[..]) {
            (Form::Call(name, arguments), _) if matches!(name.text.as_str(), "if" | "loop") => {
                self.control_flow(name, arguments, &targets)?
            }
            (_, [target]) => vec![self.typed(&value, target.ty.as_ref())?],
            _ => return Err(value.span.error("only `if` and `loop` have several results")),
        };
        self.scope.tensors.extend(targets.into_iter().map(|target| target.name.text).zip(values));
        Ok(())
    }

    fn typed(&self, value: &Syntax, marked: Option<&Syntax>) -> Result<Expr<'g>, Diagnostic> {
        let Some(marked) = marked else { return self.scope.tensor(value, None) };
        let ty = self.scope.ty(marked)?;
        let tensor = self.scope.tensor(value, Some(ty.dtype))?;
        let coerced = tensor.coerce(&ty.shape);
        if self.g.take_error().is_some() || tensor.dtype() != ty.dtype {
            return Err(marked.span.error(format!("the value is {}, not {ty}", tensor.ty())));
        }
        Ok(coerced)
    }

    fn requirement(&mut self) -> Result<(), Diagnostic> {
        let condition = self.parser.expression()?;
        let malformed =
            || condition.span.error("`require` compares two sizes with `==`, `<=`, `<`, `>=` or `>`");
        let Form::Call(name, arguments) = &condition.form else { return Err(malformed()) };
        let [a, b] = &arguments[..] else { return Err(malformed()) };
        let (a, b) = (self.scope.size(&a.value)?, self.scope.size(&b.value)?);
        let (left, relation, right) = match name.text.as_str() {
            "eq" => (a, Relation::Equal, b),
            "le" => (a, Relation::AtMost, b),
            "lt" => (a + 1, Relation::AtMost, b),
            "ge" => (b, Relation::AtMost, a),
            "gt" => (b + 1, Relation::AtMost, a),
            _ => return Err(malformed()),
        };
        self.begin(&Name { text: "require".into(), span: condition.span });
        if self.g.require(left, relation, right) {
            Ok(())
        } else {
            Err(condition.span.error("this holds for no sizes"))
        }
    }

    fn next_state(&mut self) -> Result<(), Diagnostic> {
        let name = self.parser.name()?;
        self.parser.expect("=")?;
        self.begin(&name);
        let state = self.scope.built(self.g.find_input(&name.text), name.span)?;
        let value = self.parser.expression()?;
        let next = self.scope.tensor(&value, Some(state.dtype()))?;
        if next.ty() != state.ty() {
            return Err(value.span.error(format!("the state is {}, but this is {}", state.ty(), next.ty())));
        }
        self.g.update_state(state, next);
        Ok(())
    }

    fn outputs(&mut self) -> Result<(), Diagnostic> {
        let outputs = self.parser.separated("}", &mut |parser| {
            let output = parser.argument()?;
            parser.eat(";").map(|_| output)
        })?;
        for (position, Argument { name, value }) in outputs.iter().enumerate() {
            let text = match (name, value.as_name(), outputs.len()) {
                (Some(name), ..) => name.text.clone(),
                (None, Some(name), _) => name.into(),
                (None, None, 1) => "output".into(),
                (None, None, _) => format!("output{position}"),
            };
            self.begin(&Name { text: text.clone(), span: value.span });
            self.g.output(&text, self.scope.tensor(value, None)?);
        }
        Ok(())
    }

    /// `if(condition, captured..) region else region`, or
    /// `loop(trips, condition, carried.., captured.., carried = N) region`.
    fn control_flow(
        &mut self,
        name: &Name,
        arguments: &[Argument],
        targets: &[Declaration],
    ) -> Result<Vec<Expr<'g>>, Diagnostic> {
        let is_loop = name.text == "loop";
        let leading: &[DType] = if is_loop { &[DType::I64, DType::Bool] } else { &[DType::Bool] };
        let (mut operands, mut carried) = (Vec::new(), 0);
        for Argument { name, value } in arguments {
            match name {
                None => operands.push(self.scope.tensor(value, leading.get(operands.len()).copied())?),
                Some(name) if is_loop && name.text == "carried" => {
                    let count =
                        self.scope.size(value)?.as_const().and_then(|count| usize::try_from(count).ok());
                    let count = count.filter(|&count| count <= targets.len());
                    carried = count
                        .ok_or_else(|| value.span.error("the carried values are the first of the results"))?;
                }
                Some(name) => {
                    return Err(name.span.unknown("attribute", &name.text, is_loop.then_some("carried")));
                }
            }
        }
        let first = self.region(&targets[0].name)?;
        let mut results = Vec::with_capacity(targets.len());
        for (index, target) in targets.iter().enumerate() {
            let implied = match is_loop {
                true => operands.get(2 + index).filter(|_| index < carried).map(|operand| operand.ty()),
                false => first.outputs.get(index).map(|output| first[output.value].ty.clone()),
            };
            results.push(self.result_type(target, implied)?);
        }
        let binds = self.newly_bound(&results);
        let op = if is_loop {
            Op::Loop(Arc::new(LoopSpec { body: first, carried, results: results.clone(), binds }))
        } else {
            self.parser.expect("else")?;
            let otherwise = self.region(&targets[0].name)?;
            Op::If(Arc::new(Branches { then: first, otherwise, results: results.clone(), binds }))
        };
        let (node, mut values) = (self.g.apply(op, &operands), Vec::new());
        for ((index, ty), target) in results.into_iter().enumerate().zip(targets) {
            self.begin(&target.name);
            values.push(self.g.apply(Op::Result { index, ty }, &[node]));
        }
        self.scope.built(values, name.span)
    }

    fn result_type(&mut self, target: &Declaration, implied: Option<Type>) -> Result<Type, Diagnostic> {
        let Some(ty) = &target.ty else {
            return implied.ok_or_else(|| target.name.span.error("this result needs a type"));
        };
        ty.children().into_iter().skip(1).for_each(|size| self.declare_symbols(size));
        self.scope.ty(ty)
    }

    /// The symbols that are whole axes of `results` and have no value yet.
    fn newly_bound(&self, results: &[Type]) -> Vec<Symbol> {
        let mut binds = Vec::new();
        for symbol in results.iter().flat_map(|ty| &ty.shape).filter_map(|dim| dim.as_symbol()) {
            if !self.bound.contains(&symbol) && !binds.contains(&symbol) {
                binds.push(symbol);
            }
        }
        binds
    }

    fn region(&mut self, owner: &Name) -> Result<Region, Diagnostic> {
        if self.nesting >= MAX_NESTING {
            return Err(owner
                .span
                .error(format!("control flow nests deeper than the limit of {MAX_NESTING}")));
        }
        self.g.inspect(|graph| {
            self.bound.extend(graph.nodes().skip(self.searched).flat_map(|(_, node)| node.op.binds()));
            self.searched = graph.len();
        });
        let outer = Outer {
            sizes: self.scope.data.clone(),
            bound: self.bound.clone(),
            definitions: self.g.definitions(),
            nesting: self.nesting + 1,
        };
        let graph = read_function(self.parser, &outer, self.places)?;
        Ok(Region::new(&self.g.unique_name(&format!("{}.region", owner.text)), graph))
    }
}
