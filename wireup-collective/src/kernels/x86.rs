//! The kernels, compiled for instructions that not every x86-64 processor has. This is the crate's only `unsafe`.
#![allow(unsafe_code)]

use super::portable;
use crate::element::{ElementType, Reduction};

/// Instructions that this processor has been found to have. Only [`Proven::all`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Proven {
    has_avx512: bool,
}

impl Proven {
    #[inline]
    pub fn all() -> impl Iterator<Item = Proven> {
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
        let has_avx512 = has_avx2
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let wide = has_avx512.then_some(Proven { has_avx512 });
        wide.into_iter().chain(has_avx2.then_some(Proven { has_avx512: false }))
    }

    pub fn name(self) -> &'static str {
        if self.has_avx512 { "avx512" } else { "avx2" }
    }

    #[inline]
    pub fn combine(self, element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
        let kernel = if self.has_avx512 { combine_avx512 } else { combine_avx2 };
        // SAFETY: `all` has found the instructions that this kernel is compiled for.
        unsafe { kernel(element, reduction, into, other) }
    }

    pub fn divide(self, element: ElementType, sums: &mut [u8], ranks: u32) {
        // SAFETY: `all` makes no value unless it has found AVX2 and F16C.
        unsafe { divide_avx2(element, sums, ranks) }
    }
}

#[target_feature(enable = "avx2,f16c")]
fn combine_avx2(element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
    portable::combine(element, reduction, into, other);
}

#[target_feature(enable = "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl")]
fn combine_avx512(element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
    portable::combine(element, reduction, into, other);
}

#[target_feature(enable = "avx2,f16c")]
fn divide_avx2(element: ElementType, sums: &mut [u8], ranks: u32) {
    portable::divide(element, sums, ranks);
}
