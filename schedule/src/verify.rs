//! Checks a schedule against the invariants that the runtime relies on.
//!
//! Sizes are symbolic, so a fault is reported only where it is certain. The soft GPU checks each access
//! again once the sizes are known.

use tensmith_ir::{Answer, DType, Dim, Layer};

use crate::kernel::Address;
use crate::{
    Action, BufferId, Contraction, Encoding, Kernel, Kind, Launch, Load, Operand, Product, Role, Schedule,
    Step,
};

/// A fault of the compiler's own, which was found before anything ran.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the schedule is malformed: {0}\nhelp: this is a bug in tensmith; please report it with the model")]
pub struct Malformed(String);

type Verdict = Result<(), String>;

fn require(holds: bool, cause: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(cause()) }
}

impl Schedule {
    /// Checks this schedule and those inside it.
    pub fn verify(&self) -> Result<(), Malformed> {
        for (position, kernel) in self.kernels.iter().enumerate() {
            kernel.verify().map_err(|cause| Malformed(format!("kernel{position}: {cause}")))?;
        }
        let is_given = |role: &Role| matches!(role, Role::Input(_) | Role::State(_) | Role::Weight(_));
        let mut is_filled: Vec<bool> = self.buffers.iter().map(|buffer| is_given(&buffer.role)).collect();
        for step in self.all_steps() {
            self.verify_step(step, &mut is_filled)
                .map_err(|cause| Malformed(format!("the step for `{}` {cause}", step.origins.first())))?;
        }
        self.nested().try_for_each(Schedule::verify)
    }

    fn verify_step(&self, step: &Step, is_filled: &mut [bool]) -> Verdict {
        for launch in step.action.launches() {
            self.verify_launch(launch)?;
        }
        let touched = self.touches(step);
        require(touched.iter().all(|id| id.0 < self.buffers.len()), || "names a missing buffer".into())?;
        match &step.action {
            Action::Kernel(launch) => {
                require(!self.kernels[launch.kernel.0].is_epilogue(), || "has a tile but no product".into())?
            }
            Action::Contraction(contraction) => self.verify_contraction(contraction)?,
            _ => {}
        }
        for operand in self.strided_accesses(step) {
            self.verify_bounds(&operand)?;
        }

        let written = self.writes(step);
        for id in self.reads(step) {
            // An empty piece of a concat is left out, so nothing need have written an empty buffer.
            let may_be_empty = !self.buffers[id.0].len.at_least(1).is_yes();
            require(is_filled[id.0] || may_be_empty, || format!("reads {id}, which nothing has written"))?;
        }
        for id in written {
            let is_read_only = matches!(self.buffers[id.0].role, Role::Input(_) | Role::Weight(_));
            require(!is_read_only, || format!("writes {id}, which is an input or a weight"))?;
            is_filled[id.0] = true;
        }
        Ok(())
    }

    fn verify_launch(&self, launch: &Launch) -> Verdict {
        let kernel = self.kernels.get(launch.kernel.0).ok_or("names a missing kernel")?;
        let dtypes = launch.buffers.iter().map(|id| self.buffers.get(id.0).map(|buffer| buffer.dtype));
        require(dtypes.eq(kernel.buffers.iter().copied().map(Some)), || {
            format!("gives kernel{} buffers of other dtypes than it takes", launch.kernel.0)
        })
    }

    fn verify_contraction(&self, contraction: &Contraction) -> Verdict {
        let Contraction { product, epilogue, methods, .. } = contraction;
        for load in product.loads() {
            require(self.buffers[load.buffer.0].dtype == load.encoding.stored_dtype(), || {
                format!("reads {} as {}, which it does not hold", load.buffer, load.encoding.name())
            })?;
            self.verify_scaling(load)?;
        }
        verify_shapes(product)?;
        require(methods.last().is_some_and(|last| last.guards.is_empty()), || {
            "has no method for every size".into()
        })?;

        let kernel = &self.kernels[epilogue.kernel.0];
        let shape = product.result_shape();
        let covers = may_be_equal(Dim::product(&kernel.parallel), Dim::product(&shape))
            && may_be_equal(kernel.parallel[kernel.parallel.len() - 1], shape[shape.len() - 1]);
        require(covers, || "has an epilogue of another shape than its result".into())?;
        let read = contraction.product_buffers();
        let overwritten =
            |id: &BufferId| read.contains(id) && self.is_overwritten_whole(kernel, epilogue, *id);
        require(!epilogue.buffers.iter().any(overwritten), || "overwrites an operand of its product".into())?;

        if let Some(attention) = product.attention() {
            let are_counts = attention.stored_bounds().all(|x| self.buffers[x.buffer.0].dtype == DType::I32);
            require(are_counts, || "has bounds on its keys that are not i32".into())?;
        }
        contraction.score().map_or(Ok(()), |score| verify_score(&self.kernels[score.kernel.0], product))
    }

    fn verify_scaling(&self, load: &Load) -> Verdict {
        let is_scaled = matches!(load.encoding, Encoding::Codes { .. } | Encoding::ScaledBytes);
        require(is_scaled == load.scaling.is_some(), || {
            format!("has no use for the scaling of {}", load.buffer)
        })?;
        let Some(scaling) = &load.scaling else { return Ok(()) };
        let values = load.size_from_end(2) * load.size_from_end(1);
        let fits = |Operand { buffer, layout }: &Operand| {
            let is_float = self.buffers[buffer.0].dtype.widened() == DType::F32;
            is_float && may_be_equal(Dim::product(&layout.shape) * scaling.group, values)
        };
        require(scaling.parameters().all(fits), || format!("lacks a float for each group of {}", load.buffer))
    }

    /// A step may read one part of a concat and write another, so only a store to all of a buffer counts.
    fn is_overwritten_whole(&self, kernel: &Kernel, launch: &Launch, id: BufferId) -> bool {
        let is_stored = kernel.stores.iter().any(|store| launch.buffers[store.address.buffer] == id);
        is_stored && self.buffers[id.0].len == Dim::product(&kernel.parallel)
    }

    fn verify_bounds(&self, Operand { buffer, layout }: &Operand) -> Verdict {
        let all = layout.shape.iter().chain(&layout.strides).chain([&layout.offset]);
        let len = self.buffers[buffer.0].len;
        // With symbols, the schedule's checks decide this when a run binds them.
        if all.chain([&len]).any(|dim| dim.as_const().is_none()) || layout.shape.contains(&Dim::ZERO) {
            return Ok(());
        }
        let (first, last) = layout.reach();
        let is_inside = first.at_least(0).is_yes() && last.at_most(len - 1).is_yes();
        require(is_inside, || format!("reaches elements {first} to {last} of {buffer}, which has {len}"))
    }

    /// The accesses of `step` that do not go through an index which a kernel computes.
    pub fn strided_accesses(&self, step: &Step) -> Vec<Operand> {
        let mut operands = match &step.action {
            Action::Contraction(contraction) => contraction.product.operands(),
            Action::ArgSort { keys, indices, .. } => vec![keys.clone(), indices.clone()],
            Action::Suppress(call) => call.operands(),
            _ => Vec::new(),
        };
        for launch in step.action.launches() {
            let kernel = &self.kernels[launch.kernel.0];
            let addresses = kernel.loads().chain(kernel.stores.iter().map(|store| &store.address));
            for Address { buffer, affine, .. } in addresses.filter(|address| address.indirect.is_none()) {
                let shape = kernel.extents().collect();
                let layout = Layer { shape, strides: affine.strides.clone(), offset: affine.offset };
                operands.push(Operand { buffer: launch.buffers[*buffer], layout });
            }
        }
        operands
    }
}

fn may_be_equal(a: Dim, b: Dim) -> bool {
    a.equals(b) != Answer::No
}

fn verify_shapes(product: &Product) -> Verdict {
    let rank = product.left.layout.shape.len();
    let ranks_agree = rank >= 2 && product.loads().all(|load| load.layout.shape.len() == rank);
    require(ranks_agree, || "has operands of different ranks".into())?;

    let batch = &product.left.layout.shape[..rank - 2];
    let share_batch =
        || product.loads().all(|load| load.layout.shape.iter().zip(batch).all(|(&a, &b)| may_be_equal(a, b)));
    let left_depth = product.left.size_from_end(1);
    let right_depth = product.right.size_from_end(1);
    let agree = match &product.kind {
        Kind::Matmul => share_batch() && may_be_equal(left_depth, right_depth),
        Kind::Convolution(windows) => {
            windows.slides.len() + 2 == rank && may_be_equal(left_depth, right_depth * windows.groups)
        }
        Kind::Attention(attention) => {
            share_batch()
                && may_be_equal(left_depth, right_depth)
                && may_be_equal(product.right.size_from_end(2), attention.values.size_from_end(2))
        }
    };
    require(agree, || "has operands whose shapes do not pair up".into())
}

fn verify_score(kernel: &Kernel, product: &Product) -> Verdict {
    let rows = &product.left.layout.shape[..product.left.layout.shape.len() - 1];
    let scores = rows.iter().copied().chain([product.right.size_from_end(2)]);
    let has_loops = kernel.parallel.len() == rows.len() + 1
        && kernel.parallel.iter().zip(scores).all(|(&extent, size)| may_be_equal(extent, size));
    let gives_score = kernel.body.last().is_some_and(|last| last.dtype == DType::F32);
    require(has_loops && gives_score && kernel.stores.is_empty() && !kernel.can_fault(), || {
        "has a score kernel that is not a plain function of each score".into()
    })
}
