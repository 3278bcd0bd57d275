//! The kernels in plain Rust, written so that the compiler turns them into vector instructions.
//!
//! All of it is inlined into its caller, whose instructions it then uses. A processor passes on the bits of one NaN or
//! the other, as the compiler has ordered them, so every NaN is replaced by the same one.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::element::{ElementType, Reduction};

/// How many `f16` are widened at a time.
const BLOCK: usize = 128;

#[inline(always)]
fn zip<const N: usize>(into: &mut [u8], other: &[u8], combine: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    for (a, b) in into.as_chunks_mut().0.iter_mut().zip(other.as_chunks().0) {
        *a = combine(*a, *b);
    }
}

#[inline(always)]
fn map<const N: usize>(elements: &mut [u8], change: impl Fn([u8; N]) -> [u8; N]) {
    elements.as_chunks_mut().0.iter_mut().for_each(|element| *element = change(*element));
}

macro_rules! zip_as {
    ($type:ty, $into:expr, $other:expr, $combine:expr) => {
        zip($into, $other, |a, b| $combine(<$type>::from_ne_bytes(a), <$type>::from_ne_bytes(b)).to_ne_bytes())
    };
}

/// The operations of one width of float.
macro_rules! float {
    ($module:ident, $type:ident, $nan:literal) => {
        mod $module {
            const NAN: $type = $type::from_bits($nan);

            #[inline(always)]
            pub fn settled(x: $type) -> $type {
                if x.is_nan() { NAN } else { x }
            }

            #[inline(always)]
            pub fn sum(a: $type, b: $type) -> $type {
                settled(a + b)
            }

            #[inline(always)]
            pub fn product(a: $type, b: $type) -> $type {
                settled(a * b)
            }

            /// Each of the two choices takes its second operand if they are equal, so together they see both zeros.
            #[inline(always)]
            pub fn min(a: $type, b: $type) -> $type {
                let bits = (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits();
                if a.is_nan() | b.is_nan() { NAN } else { $type::from_bits(bits) }
            }

            #[inline(always)]
            pub fn max(a: $type, b: $type) -> $type {
                let bits = (if a > b { a } else { b }).to_bits() & (if b > a { b } else { a }).to_bits();
                if a.is_nan() | b.is_nan() { NAN } else { $type::from_bits(bits) }
            }
        }
    };
}

float!(single, f32, 0x7fc0_0000);
float!(double, f64, 0x7ff8_0000_0000_0000);

/// Calls `$kernel!` with the function for a reduction of floats.
macro_rules! floats {
    ($module:ident, $reduction:expr, |$combine:ident| $kernel:expr) => {
        match $reduction {
            Reduction::Product => {
                let $combine = $module::product;
                $kernel
            }
            Reduction::Min => {
                let $combine = $module::min;
                $kernel
            }
            Reduction::Max => {
                let $combine = $module::max;
                $kernel
            }
            _ => {
                let $combine = $module::sum;
                $kernel
            }
        }
    };
}

macro_rules! integers {
    ($type:ty, $reduction:expr, $into:expr, $other:expr) => {
        match $reduction {
            Reduction::Product => zip_as!($type, $into, $other, <$type>::wrapping_mul),
            Reduction::Min => zip_as!($type, $into, $other, <$type>::min),
            Reduction::Max => zip_as!($type, $into, $other, <$type>::max),
            _ => zip_as!($type, $into, $other, <$type>::wrapping_add),
        }
    };
}

/// `half` converts whole slices with the processor's instructions where there are any, but not single numbers.
#[inline(always)]
fn widen(bytes: &[u8]) -> [f32; BLOCK] {
    let (mut narrow, mut wide) = ([f16::ZERO; BLOCK], [0.0; BLOCK]);
    bytemuck::cast_slice_mut(&mut narrow)[..bytes.len()].copy_from_slice(bytes);
    narrow.convert_to_f32_slice(&mut wide);
    wide
}

#[inline(always)]
fn narrow(wide: &[f32; BLOCK], bytes: &mut [u8]) {
    let mut narrow = [f16::ZERO; BLOCK];
    narrow.convert_from_f32_slice(wide);
    bytes.copy_from_slice(&bytemuck::cast_slice(&narrow)[..bytes.len()]);
}

#[inline(always)]
fn zip_f16(into: &mut [u8], other: &[u8], combine: impl Fn(f32, f32) -> f32) {
    for (a, b) in into.chunks_mut(2 * BLOCK).zip(other.chunks(2 * BLOCK)) {
        let mut wide = widen(a);
        wide.iter_mut().zip(&widen(b)).for_each(|(a, b)| *a = combine(*a, *b));
        narrow(&wide, a);
    }
}

#[inline(always)]
pub(super) fn combine(element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
    use ElementType::*;
    use Reduction::*;
    match (element, reduction) {
        (Bool, Product | Min | And) => zip(into, other, |[a], [b]| [u8::from((a != 0) & (b != 0))]),
        (Bool, Xor) => zip(into, other, |[a], [b]| [u8::from((a != 0) ^ (b != 0))]),
        (Bool, _) => zip(into, other, |[a], [b]| [u8::from(a | b != 0)]),
        (_, And) => zip(into, other, |[a], [b]| [a & b]),
        (_, Or) => zip(into, other, |[a], [b]| [a | b]),
        (_, Xor) => zip(into, other, |[a], [b]| [a ^ b]),
        (F16, _) => floats!(single, reduction, |combine| zip_f16(into, other, combine)),
        (Bf16, _) => floats!(single, reduction, |combine| {
            zip_as!(bf16, into, other, |a: bf16, b: bf16| bf16::from_f32(combine(a.to_f32(), b.to_f32())))
        }),
        (F32, _) => floats!(single, reduction, |combine| zip_as!(f32, into, other, combine)),
        (F64, _) => floats!(double, reduction, |combine| zip_as!(f64, into, other, combine)),
        (I8, _) => integers!(i8, reduction, into, other),
        (I16, _) => integers!(i16, reduction, into, other),
        (I32, _) => integers!(i32, reduction, into, other),
        (I64, _) => integers!(i64, reduction, into, other),
        (U8, _) => integers!(u8, reduction, into, other),
        (U16, _) => integers!(u16, reduction, into, other),
        (U32, _) => integers!(u32, reduction, into, other),
        (U64, _) => integers!(u64, reduction, into, other),
    }
}

#[inline(never)]
pub(super) fn combine_outlined(element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
    combine(element, reduction, into, other);
}

#[inline(always)]
pub(super) fn divide(element: ElementType, sums: &mut [u8], ranks: u32) {
    macro_rules! map_as {
        ($type:ty, $change:expr) => {
            map(sums, |sum| $change(<$type>::from_ne_bytes(sum)).to_ne_bytes())
        };
    }
    macro_rules! integers {
        ($type:ty, $wide:ty) => {
            map_as!($type, |sum| (<$wide>::from(sum) / <$wide>::from(ranks)) as $type)
        };
    }
    let average = |sum: f32| single::settled(sum / ranks as f32);
    match element {
        ElementType::F16 => sums.chunks_mut(2 * BLOCK).for_each(|block| narrow(&widen(block).map(average), block)),
        ElementType::Bf16 => map_as!(bf16, |sum: bf16| bf16::from_f32(average(sum.to_f32()))),
        ElementType::F32 => map_as!(f32, average),
        ElementType::F64 => map_as!(f64, |sum: f64| double::settled(sum / f64::from(ranks))),
        ElementType::I8 => integers!(i8, i64),
        ElementType::I16 => integers!(i16, i64),
        ElementType::I32 => integers!(i32, i64),
        ElementType::I64 => integers!(i64, i64),
        ElementType::U8 | ElementType::Bool => integers!(u8, u32),
        ElementType::U16 => integers!(u16, u32),
        ElementType::U32 => integers!(u32, u32),
        ElementType::U64 => integers!(u64, u64),
    }
}
