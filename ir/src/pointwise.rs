//! The operations on single elements, which graphs and kernels share.
//!
//! Only an integer division or remainder can fail. Integer arithmetic wraps, float arithmetic is
//! IEEE 754, and two operations are never contracted into a fused multiply-add.

use crate::{DType, Scalar};

/// Which dtypes an operation takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Domain {
    Float,
    Integer,
    /// Floats and integers.
    Number,
    /// Integers and `bool`.
    Bits,
    Any,
}

impl Domain {
    /// Whether `dtype` is in the domain.
    pub fn contains(self, dtype: DType) -> bool {
        match self {
            Domain::Float => dtype.is_float(),
            Domain::Integer => dtype.is_integer(),
            Domain::Number => dtype != DType::Bool,
            Domain::Bits => !dtype.is_float(),
            Domain::Any => true,
        }
    }

    /// The domain in words, for errors.
    pub fn description(self) -> &'static str {
        ["floats", "integers", "numbers", "integers or bool", "any dtype"][self as usize]
    }
}

macro_rules! operations {
    ($(#[$doc:meta])* $kind:ident { $($(#[$about:meta])* $variant:ident $name:literal $domain:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(missing_docs)]
        pub enum $kind { $($(#[$about])* $variant,)* }

        impl $kind {
            /// Every operation of this kind.
            pub const ALL: &[$kind] = &[$($kind::$variant),*];

            /// The name in the text form.
            pub fn name(self) -> &'static str {
                match self { $($kind::$variant => $name,)* }
            }

            /// The operation with this name.
            pub fn from_name(name: &str) -> Option<$kind> {
                Self::ALL.iter().copied().find(|op| op.name() == name)
            }

            /// The dtypes that it takes.
            pub fn domain(self) -> Domain {
                match self { $($kind::$variant => Domain::$domain,)* }
            }
        }
    };
}

operations! {
    /// A function of one element, whose result has the same dtype.
    UnaryOp {
        Neg "neg" Number,
        Abs "abs" Number,
        /// Bitwise on integers, logical on `bool`.
        Not "not" Bits,
        Floor "floor" Float,
        Ceil "ceil" Float,
        Trunc "trunc" Float,
        /// To nearest, ties to even.
        Round "round" Float,
        Sqrt "sqrt" Float,
        /// `1 / sqrt(x)`.
        Rsqrt "rsqrt" Float,
        Exp "exp" Float,
        Expm1 "expm1" Float,
        Log "log" Float,
        Log1p "log1p" Float,
        Sin "sin" Float,
        Cos "cos" Float,
        Tan "tan" Float,
        Asin "asin" Float,
        Acos "acos" Float,
        Atan "atan" Float,
        Sinh "sinh" Float,
        Cosh "cosh" Float,
        Tanh "tanh" Float,
        Asinh "asinh" Float,
        Acosh "acosh" Float,
        Atanh "atanh" Float,
        Erf "erf" Float,
        /// `if x < 0 { 0 } else { x }`, which keeps NaN and -0.0.
        Relu "relu" Number,
        /// `1 / (1 + exp(-x))`.
        Sigmoid "sigmoid" Float,
        /// `x · sigmoid(x)`: NaN at minus infinity, as the product is.
        Silu "silu" Float,
        /// `x · (1 + erf(x / √2)) / 2`: NaN at minus infinity, as the product is.
        Gelu "gelu" Float,
        /// `x · (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2`: NaN at minus infinity.
        GeluTanh "gelu_tanh" Float,
    }
}

operations! {
    /// A function of two elements of one dtype, whose result has that dtype.
    BinaryOp {
        Add "add" Number,
        Sub "sub" Number,
        Mul "mul" Number,
        /// Integers round toward zero. An integer divisor of 0 fails the run, and `MIN / -1` wraps.
        Div "div" Number,
        /// C's `fmod` and `%`: the sign is the dividend's. An integer divisor of 0 fails the run.
        Rem "rem" Number,
        /// C's `pow`.
        Pow "pow" Float,
        Atan2 "atan2" Float,
        /// IEEE 754-2019 `maximum`: NaN if either is, and 0.0 is above -0.0.
        Max "maximum" Any,
        /// IEEE 754-2019 `minimum`.
        Min "minimum" Any,
        And "and" Bits,
        Or "or" Bits,
        Xor "xor" Bits,
        /// The count is read as unsigned; shifting by the width or more gives 0.
        Shl "shl" Integer,
        /// Arithmetic if signed. Shifting by the width or more leaves only the sign.
        Shr "shr" Integer,
    }
}

operations! {
    /// A comparison of two elements of one dtype. Only `ne` holds for NaN.
    CompareOp {
        Eq "eq" Any,
        Ne "ne" Any,
        Lt "lt" Any,
        Le "le" Any,
    }
}

operations! {
    /// A way to combine many elements, in an unspecified order. Half floats accumulate wide.
    /// `max` and `min` give NaN if any element is, and either zero if both are the extreme.
    ReduceOp {
        Sum "sum" Number,
        Prod "prod" Number,
        Max "max" Any,
        Min "min" Any,
    }
}

impl BinaryOp {
    /// Whether swapping the operands keeps the result.
    pub fn is_commutative(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Max | Self::Min | Self::And | Self::Or | Self::Xor)
    }

    /// Whether a second operand of 0 is an error, on operands of `dtype`.
    pub fn refuses_zero(self, dtype: DType) -> bool {
        matches!(self, Self::Div | Self::Rem) && dtype.is_integer()
    }
}

impl ReduceOp {
    /// The result over no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::from_int(dtype, 0),
            Self::Prod => Scalar::from_int(dtype, 1),
            Self::Max => Scalar::least(dtype),
            Self::Min => Scalar::greatest(dtype),
        }
    }

    /// The operation that combines two elements.
    pub fn binary(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Prod => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }
}
