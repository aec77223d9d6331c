//! The discrete Fourier transform, as matrix products: one for a short period, and one for each factor of a
//! long one (Cooley and Tukey). Any other becomes a convolution whose length has short factors (Bluestein).
//!
//! A complex tensor has an axis of size 2 for its parts, and a real one an axis of size 1.

use crate::{Builder, DType, Dim, Expr};

/// Up to this period one product is as fast as several, with the passes between them.
const LONGEST_DIRECT: i64 = 512;
/// A long period is cut into as few factors as keep each about this short.
const USUAL_RADIX: i64 = 64;

impl<'g> Expr<'g> {
    /// `Σₙ x[n] · exp(direction · 2πi · k·n / period)` along the second last axis, for `k` in `0..bins`.
    /// The parts are last. Neither that axis nor `bins` is longer than the period.
    #[track_caller]
    pub fn fourier_sum(self, period: Dim, bins: Dim, direction: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        let shape = self.shape();
        let [batch @ .., len, parts] = &shape[..] else {
            return self.fail(format!("{} needs an axis to transform, and one for its parts", self.ty()));
        };
        let turn = Turn { g: self.builder, period, direction };
        self.widely(|x| {
            if period.at_most(LONGEST_DIRECT).is_yes() {
                let matrix = turn.matrix(*len, *parts, bins, x.dtype()).reshape([*len * *parts, bins * 2]);
                return x.flatten_from(batch.len()).matmul(matrix).unflatten(-1, &[bins, 2.into()]);
            }
            let planes = x.reshape([Dim::product(batch), *len, *parts]).transpose(1, 2);
            let sums = match period.as_const().and_then(radices) {
                Some(radices) => by_factors(planes, &radices, direction),
                None => by_convolution(planes, turn),
            };
            sums.slice(2, 0, bins).transpose(1, 2).reshape([batch, &[bins, 2.into()]].concat())
        })
    }
}

/// The powers of `exp(direction · 2πi / period)`.
#[derive(Clone, Copy)]
struct Turn<'g> {
    g: &'g Builder,
    period: Dim,
    direction: f64,
}

impl<'g> Turn<'g> {
    /// The real and the imaginary part of each power. Those that are 0 are exactly so, or the phase of a real
    /// signal's last bin would take its sign from a rounding error.
    fn powers(self, exponents: Expr<'g>, dtype: DType) -> [Expr<'g>; 2] {
        let period = self.period.maximum(1);
        let steps = exponents % period;
        let angle = steps.cast(DType::F64) / period * (self.direction * std::f64::consts::TAU);
        let quarters = steps * 4;
        let cos = (quarters.ne(period) & quarters.ne(period * 3)).select(angle.cos(), 0);
        let sin = quarters.ne(period * 2).select(angle.sin(), 0);
        [cos.cast(dtype), sin.cast(dtype)]
    }

    /// The power for the product of each two indices.
    fn table(self, rows: Dim, columns: Dim, dtype: DType) -> [Expr<'g>; 2] {
        self.powers(self.g.iota(rows).unsqueeze(1) * self.g.iota(columns), dtype)
    }

    /// What each part of each element adds to each part of each bin: `[len, parts, bins, 2]`.
    fn matrix(self, len: Dim, parts: Dim, bins: Dim, dtype: DType) -> Expr<'g> {
        let [cos, sin] =
            self.table(len, bins, dtype).map(|part| part.reshape([len, Dim::ONE, bins, Dim::ONE]));
        let of_parts = [self.g.concat(3, &[cos, sin]), self.g.concat(3, &[-sin, cos])];
        self.g.concat(1, &of_parts).slice(1, 0, parts)
    }
}

/// Factors of `period` of about equal size, unless one of its primes is too large.
fn radices(period: i64) -> Option<Vec<Dim>> {
    let mut rest = period;
    let mut primes = Vec::new();
    for prime in 2..=LONGEST_DIRECT {
        while rest > 1 && rest % prime == 0 {
            primes.push(prime);
            rest /= prime;
        }
    }
    if rest != 1 {
        return None;
    }
    let mut radices = vec![1; (period - 1).max(1).ilog(USUAL_RADIX) as usize + 1];
    for prime in primes.into_iter().rev() {
        *radices.iter_mut().min()? *= prime;
    }
    Some(radices.into_iter().filter(|&radix| radix > 1).map(Dim::from).collect())
}

/// The transform `[batch, 2, period]` of `x[batch, parts, len]`, where the period is the product of `radices`.
fn by_factors<'g>(x: Expr<'g>, radices: &[Dim], direction: f64) -> Expr<'g> {
    let (&radix, others) = radices.split_first().expect("a period has a factor");
    let [batch, parts, len] = [0, 1, 2].map(|axis| x.dim(axis));
    let rest = Dim::product(others);
    let whole = Turn { g: x.builder, period: radix * rest, direction };
    let none = (Dim::ZERO, Dim::ZERO);
    let x = x.pad(&[none, none, (Dim::ZERO, whole.period - len)], 0.0);
    let matrix = Turn { period: radix, ..whole }.matrix(radix, parts, radix, x.dtype()).transpose(0, 1);
    if others.is_empty() {
        let matrix = matrix.transpose(2, 3).reshape([parts * radix, radix * 2]);
        return x.flatten_from(1).matmul(matrix).unflatten(1, &[2.into(), radix]);
    }

    // Element `j · rest + i` is row `j` of column `i`. The columns are transformed, and then the rows.
    let matrix = matrix.reshape([parts * radix, radix * 2]).transpose(0, 1);
    let columns = matrix.matmul(x.reshape([batch, parts * radix, rest])).unflatten(1, &[radix, 2.into()]);
    let twiddles = whole.table(radix, rest, x.dtype()).map(|part| part.unsqueeze(1));
    let rows = rotated(columns, twiddles).reshape([batch * radix, 2.into(), rest]);
    let sums = by_factors(rows, others, direction).unflatten(0, &[batch, radix]);
    sums.move_axis(1, 3).flatten_from(2)
}

/// The same for any period. `2·k·n = k² + n² - (k - n)²` makes the sum a convolution between two rotations.
fn by_convolution<'g>(x: Expr<'g>, Turn { g, period, direction }: Turn<'g>) -> Expr<'g> {
    let long_enough = period.as_const().and_then(|period| (period as u64 * 2).checked_next_power_of_two());
    let radices = long_enough.and_then(|len| radices(len.try_into().ok()?)).unwrap_or_else(|| {
        let root = (g.size(period * 2).cast(DType::F64).log() / 3).exp().floor() + 1;
        vec![g.bind_dim("radix", root, 1..=LARGEST_ROOT); 3]
    });
    let len = Dim::product(&radices);
    let chirp = |positions: Expr<'g>, direction: f64| {
        Turn { g, period: period * 2, direction }.powers(positions * positions, x.dtype())
    };
    let distances = g.iota(len).minimum(g.size(len) - g.iota(len));
    let filter = g.concat(0, &chirp(distances, -direction)).reshape([Dim::ONE, 2.into(), len]);
    let filter = by_factors(filter, &radices, -1.0) / len;

    let spectrum = by_factors(rotated(x, chirp(g.iota(x.dim(2)), direction)), &radices, -1.0);
    let convolved = by_factors(rotated(spectrum, filter.chunks(1)), &radices, 1.0);
    rotated(convolved.slice(2, 0, period), chirp(g.iota(period), direction))
}

/// The cube of a radix that a run works out, and the square of that, must fit in an `i64`.
const LARGEST_ROOT: i64 = 1 << 10;

/// The complex product of `x[.., parts, len]` and `cos + i·sin`, as `[.., 2, len]`.
fn rotated<'g>(x: Expr<'g>, [cos, sin]: [Expr<'g>; 2]) -> Expr<'g> {
    let is_real_part = x.builder.iota(2).unsqueeze(1).eq(0);
    if x.dim(-2) == Dim::ONE {
        return x * is_real_part.select(cos, sin);
    }
    x * cos + x.flip(-2) * is_real_part.select(-sin, sin)
}
