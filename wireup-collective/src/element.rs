//! What is reduced, and how.

use std::fmt;

use half::{bf16, f16};

/// The type of a collective's elements, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    /// IEEE 754 half precision.
    F16 = 1,
    /// The upper half of an `f32`.
    Bf16,
    F32,
    F64,
    /// One byte. Any but 0 is true, and a reduction gives 0 or 1.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

impl ElementType {
    /// Every type.
    pub const ALL: &[ElementType] = {
        use ElementType::*;
        &[F16, Bf16, F32, F64, Bool, I8, I16, I32, I64, U8, U16, U32, U64]
    };

    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        use ElementType::*;
        match self {
            Bool | I8 | U8 => 1,
            F16 | Bf16 | I16 | U16 => 2,
            F32 | I32 | U32 => 4,
            F64 | I64 | U64 => 8,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How the ranks' elements are combined.
///
/// Integers wrap. Floats round to nearest even at each step, and any NaN gives the one positive quiet NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// For `bool`, whether any is true.
    Sum = 1,
    /// For `bool`, whether all are true.
    Product,
    /// The least. NaN wins, and -0 is below 0.
    Min,
    /// The greatest. NaN wins, and 0 is above -0.
    Max,
    /// The sum, then divided by the number of ranks. An integer is rounded toward zero. It is not for `bool`.
    Average,
    /// Bitwise, for integers and `bool`.
    And,
    /// Bitwise, for integers and `bool`.
    Or,
    /// Bitwise, for integers and `bool`.
    Xor,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: &[Reduction] = {
        use Reduction::*;
        &[Sum, Product, Min, Max, Average, And, Or, Xor]
    };

    /// Whether it is defined for `element`.
    #[inline]
    pub const fn applies_to(self, element: ElementType) -> bool {
        use ElementType::*;
        match self {
            Reduction::Average => !matches!(element, Bool),
            Reduction::And | Reduction::Or | Reduction::Xor => !matches!(element, F16 | Bf16 | F32 | F64),
            _ => true,
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Reduction::Sum => "sum",
            Reduction::Product => "product",
            Reduction::Min => "minimum",
            Reduction::Max => "maximum",
            Reduction::Average => "average",
            Reduction::And => "bitwise and",
            Reduction::Or => "bitwise or",
            Reduction::Xor => "bitwise xor",
        })
    }
}

/// A Rust type that has an [`ElementType`]. No other crate can add one.
pub trait Element: bytemuck::NoUninit + Send + Sync + sealed::Sealed {
    /// The type as a value.
    const TYPE: ElementType;

    /// The bytes of `elements`, to be written to. `bool` has none, since not every byte is one.
    #[doc(hidden)]
    fn writable_bytes(elements: &mut [Self]) -> Option<&mut [u8]>;

    /// Overwrites `elements` with those in `bytes`, which are as long.
    #[doc(hidden)]
    fn overwrite(elements: &mut [Self], bytes: &[u8]);
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($number:ty: $name:ident),*) => {$(
        impl sealed::Sealed for $number {}

        impl Element for $number {
            const TYPE: ElementType = ElementType::$name;

            #[inline]
            fn writable_bytes(elements: &mut [Self]) -> Option<&mut [u8]> {
                Some(bytemuck::cast_slice_mut(elements))
            }

            fn overwrite(elements: &mut [Self], bytes: &[u8]) {
                bytemuck::cast_slice_mut(elements).copy_from_slice(bytes);
            }
        }
    )*};
}

numbers!(f16: F16, bf16: Bf16, f32: F32, f64: F64);
numbers!(i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64);

impl sealed::Sealed for bool {}

impl Element for bool {
    const TYPE: ElementType = ElementType::Bool;

    fn writable_bytes(_: &mut [bool]) -> Option<&mut [u8]> {
        None
    }

    fn overwrite(elements: &mut [bool], bytes: &[u8]) {
        elements.iter_mut().zip(bytes).for_each(|(element, &byte)| *element = byte != 0);
    }
}
