use tensmith_ir::{Builder, DType, Dim, Expr, GpuKind, ReducedDim, Tensor, dims};
use tensmith_schedule::Role;

use super::*;

/// On the CPU, the ops after `div` keep subnormal numbers out of the last multiply.
const SOFTMAX: &str = "max sub exp sum div mul add lt bitcast cast select mul add bitcast sub bitcast select";

type Program = for<'g> fn(&'g Builder) -> Vec<Expr<'g>>;

fn schedule(program: Program, target: Target, fusion: Fusion) -> Schedule {
    let g = Builder::new();
    program(&g)
        .into_iter()
        .enumerate()
        .for_each(|(position, value)| g.output(&format!("y{position}"), value));
    let graph = g.finish().unwrap();
    let options = LowerOptions { fusion, ..LowerOptions::new(vec![target]) };
    lower(&graph, &vec![DeviceId::HOST; graph.len()], &options).unwrap()
}

/// Asserts the ops of each step, and that no kernel divides to find an address.
#[track_caller]
fn check(expected: &[&str], program: Program) -> Schedule {
    let schedule = schedule(program, tensmith_codegen::backends::cpu(), Fusion::On);
    assert_eq!(schedule.steps.iter().map(|step| step.ops.join(" ")).collect::<Vec<_>>(), expected);
    for instr in
        schedule.kernels.iter().flat_map(|kernel| &kernel.body).filter(|instr| instr.dtype == DType::I64)
    {
        assert!(!matches!(
            instr.kind,
            tensmith_schedule::kernel::InstrKind::Binary(tensmith_ir::BinaryOp::Div, ..)
        ));
    }
    schedule
}

fn input<'g>(g: &'g Builder, shape: &[Dim]) -> Expr<'g> {
    g.input(&g.unique_name("x"), DType::F32, shape)
}

fn weight<'g>(g: &'g Builder, shape: &[usize]) -> Expr<'g> {
    g.weight("w", Tensor::zeros(DType::F32, shape).unwrap())
}

#[test]
fn rows_and_their_neighbours_make_one_kernel() {
    check(&[&format!("mul add {SOFTMAX}")], |g| {
        vec![(input(g, &dims![12, "n", "n"]) * 0.125 + input(g, &dims!["n"])).softmax(-1)]
    });
    check(&["add sum div sub mul sum div add rsqrt mul mul"], |g| {
        let sum = input(g, &dims!["b", "n", 64]) + input(g, &dims!["b", "n", 64]);
        vec![sum, sum.layer_norm(-1, 1e-5) * weight(g, &[64])]
    });
}

#[test]
fn division_for_an_address_stays_out_of_a_contiguous_loop() {
    let program: Program = |g| {
        let image = input(g, &dims![8, 8, 7, 7, 96]).permute(&[0, 2, 1, 3, 4]).reshape([56, 56, 96]);
        vec![image.slice(0, 3, 53).exp()]
    };
    let kernel = &schedule(program, tensmith_codegen::backends::cpu(), Fusion::On).kernels[0];
    let load = kernel.body.iter().find_map(|instr| match &instr.kind {
        tensmith_schedule::kernel::InstrKind::Load(address) => Some(address),
        _ => None,
    });
    assert_eq!(kernel.parallel, dims![53 * 8, 7 * 96]);
    assert_eq!(load.unwrap().affine.strides, dims![0, 1]);
}

#[test]
fn siblings_share_one_pass_over_their_input() {
    check(&["exp tanh max"], |g| {
        let x = input(g, &dims![8, 64]);
        vec![x.exp(), x.tanh(), x.max(&[1], ReducedDim::Drop)]
    });
}

#[test]
fn a_value_is_not_fused_into_a_group_that_its_other_operand_needs() {
    check(&["exp", "matmul add"], |g| {
        let x = input(g, &dims![8, 8]).exp();
        vec![x + x.matmul(weight(g, &[8, 8]))]
    });
    check(&["exp", "add"], |g| {
        let x = input(g, &dims![8, 8]).exp();
        vec![x + x.transpose(0, 1)]
    });
}

#[test]
fn consumers_become_the_epilogue_through_a_reshape() {
    let schedule = check(&["matmul add gelu mul"], |g| {
        let rows = input(g, &dims!["b", "n", 32]).reshape([-1, 32]);
        let y = weight(g, &[48]).addmm(rows, weight(g, &[32, 48]), 1.0, 1.0).reshape(dims!["b", "n", 48]);
        vec![y.gelu() * input(g, &dims!["b", 1, 1])]
    });
    assert!(schedule.steps[0].action.contraction().is_some());
}

#[test]
fn attention_reads_and_writes_heads_in_place() {
    check(&["matmul", "attention", "matmul"], |g| {
        let packed = input(g, &dims!["b", "n", 32]).matmul(weight(g, &[32, 96]));
        let [q, k, v] = [0, 32, 64]
            .map(|start| packed.slice(-1, start, 32).reshape(dims!["b", "n", 4, 8]).transpose(1, 2));
        let spec = tensmith_ir::AttentionSpec::new(0.5);
        vec![
            q.attention(k, v, None, spec)
                .transpose(1, 2)
                .reshape(dims!["b", "n", 32])
                .matmul(weight(g, &[32, 32])),
        ]
    });
}

#[test]
fn producers_write_straight_into_a_concat() {
    check(&["matmul relu", "exp"], |g| {
        let left = input(g, &dims![8, 8]).matmul(weight(g, &[8, 8])).relu();
        vec![g.concat(1, &[left, input(g, &dims![8, 3]).exp()])]
    });
}

#[test]
fn nested_concats_and_the_parts_of_a_split_are_not_copied() {
    check(&["exp", "matmul", "matmul"], |g| {
        let first = input(g, &dims!["n", 4]).exp();
        let second = g.concat(1, &[first, first.matmul(weight(g, &[4, 4]))]);
        vec![g.concat(1, &[second, second.matmul(weight(g, &[8, 4]))])]
    });
    check(&["matmul", "matmul mul", "max"], |g| {
        let whole = input(g, &dims!["n", 8]).matmul(weight(g, &[8, 12]));
        let [a, b, c] = [0, 4, 8].map(|start| whole.slice(1, start, 4));
        vec![a.matmul(weight(g, &[4, 4])) * b, c.max(&[1], ReducedDim::Drop)]
    });
}

#[test]
fn a_step_writes_over_what_it_is_the_last_to_read() {
    let workspace =
        |schedule: Schedule| schedule.buffers.iter().filter(|buffer| buffer.role == Role::Workspace).count();
    let residual = check(&["exp", "matmul", "matmul add", "matmul"], |g| {
        let x = input(g, &dims!["n", 8]).exp();
        vec![(x.matmul(weight(g, &[8, 4])).matmul(weight(g, &[4, 8])) + x).matmul(weight(g, &[8, 2]))]
    });
    assert_eq!(workspace(residual), 2);
    // A factor is read by every column of the product.
    let own_factor = check(&["exp", "matmul add", "matmul"], |g| {
        let x = input(g, &dims!["n", 8]).exp();
        vec![(x.matmul(weight(g, &[8, 8])) + x).matmul(weight(g, &[8, 2]))]
    });
    assert_eq!(workspace(own_factor), 2);
    let normalised = check(&["matmul", SOFTMAX, "matmul"], |g| {
        vec![input(g, &dims!["n", 8]).matmul(weight(g, &[8, 8])).softmax(-1).matmul(weight(g, &[8, 2]))]
    });
    assert_eq!(workspace(normalised), 1);
}

#[test]
fn work_on_weights_alone_is_prepared() {
    let schedule = check(&["matmul"], |g| {
        vec![input(g, &dims![4, 8]).matmul(g.concat(1, &[weight(g, &[8, 8]) * 2.0, weight(g, &[8, 8])]))]
    });
    assert_eq!(schedule.prepare.len(), 2);
}

#[test]
fn a_gpu_without_epilogues_and_unfused_code_keep_ops_apart() {
    let program: Program =
        |g| vec![(input(g, &dims![4, 8]).matmul(weight(g, &[8, 8])) + input(g, &dims![8]) * 0.2).relu()];
    assert_eq!(schedule(program, tensmith_codegen::backends::soft(GpuKind::Cuda), Fusion::On).steps.len(), 2);
    assert_eq!(schedule(program, tensmith_codegen::backends::cpu(), Fusion::Off).steps.len(), 4);
}

#[test]
fn a_long_chain_is_cut_into_kernels_of_bounded_size() {
    let program: Program = |g| vec![(0..3000).fold(input(g, &dims![16]), |x, _| x.sin() + x)];
    let schedule = schedule(program, tensmith_codegen::backends::cpu(), Fusion::On);
    assert!(schedule.steps.len() < 20 && schedule.kernels.iter().all(|kernel| kernel.body.len() < 400));
}

#[test]
fn the_verifier_names_each_kind_of_damage() {
    fn product(schedule: &mut Schedule) -> &mut tensmith_schedule::Contraction {
        let Action::Contraction(contraction) = &mut schedule.steps[1].action else { panic!("no product") };
        contraction
    }
    let program: Program = |g| vec![input(g, &dims![4, 8]).exp().matmul(input(g, &dims![8, 16])).tanh()];
    let sound = schedule(program, tensmith_codegen::backends::cpu(), Fusion::On);
    assert_eq!(sound.verify(), Ok(()));

    type Damage = fn(&mut Schedule);
    let damages: [(&str, Damage); 7] = [
        ("nothing has written", |s| s.steps.swap(0, 1)),
        ("reaches elements", |s| product(s).product.right.layout.offset = Dim::ONE),
        ("do not pair up", |s| product(s).product.left.layout.shape[1] = 7.into()),
        ("no method", |s| product(s).methods.clear()),
        ("which it does not hold", |s| {
            product(s).product.right.encoding = tensmith_schedule::Encoding::Plain(DType::F16)
        }),
        ("an input or a weight", |s| s.buffers[s.outputs[0].buffer.0].role = Role::Input(2)),
        ("not before it", |s| s.kernels[0].body.reverse()),
    ];
    for (cause, damage) in damages {
        let mut damaged = sound.clone();
        damage(&mut damaged);
        let error = damaged.verify().expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}
