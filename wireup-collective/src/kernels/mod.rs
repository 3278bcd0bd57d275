//! The arithmetic. One portable source is compiled for each set of vector instructions, so all give the same bits.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::element::{ElementType, Reduction};

/// The kernels for one set of instructions. All sets give the same bits.
///
/// Elements are in this processor's byte order, and need not be aligned.
///
/// ```
/// use wireup_collective::{ElementType, Kernels, Reduction};
///
/// let mut most = [1, 9];
/// Kernels::best().combine(ElementType::U8, Reduction::Max, &mut most, &[5, 5]);
/// assert_eq!(most, [5, 9]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(Instructions);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {
    /// Those of every processor of the target, such as SSE2 or NEON.
    Portable,
    #[cfg(target_arch = "x86_64")]
    X86(x86::Proven),
}

impl Kernels {
    /// Those that need no optional instruction.
    pub const PORTABLE: Kernels = Kernels(Instructions::Portable);

    /// All that this processor can run, the best first.
    #[inline]
    pub fn available() -> impl Iterator<Item = Kernels> {
        #[cfg(target_arch = "x86_64")]
        let optional = x86::Proven::all().map(|proven| Kernels(Instructions::X86(proven)));
        #[cfg(not(target_arch = "x86_64"))]
        let optional = std::iter::empty();
        optional.chain([Kernels::PORTABLE])
    }

    /// The fastest that this processor can run.
    #[inline]
    pub fn best() -> Kernels {
        Kernels::available().next().unwrap_or(Kernels::PORTABLE)
    }

    /// The name of the instructions, such as `avx2`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::X86(proven) => proven.name(),
        }
    }

    /// Combines each element of `into` with that of `other`. Swapping the two gives the same bits. An average only adds
    /// here, and ends with [`divide`](Kernels::divide).
    ///
    /// # Panics
    /// If the lengths differ or are not of whole elements, or `reduction` does not [apply](Reduction::applies_to).
    #[inline]
    pub fn combine(self, element: ElementType, reduction: Reduction, into: &mut [u8], other: &[u8]) {
        assert!(into.len() == other.len() && into.len() & (element.bytes() - 1) == 0, "the lengths do not fit");
        assert!(reduction.applies_to(element), "there is no {reduction} of {element}");
        match self.0 {
            Instructions::Portable => portable::combine_outlined(element, reduction, into, other),
            #[cfg(target_arch = "x86_64")]
            Instructions::X86(proven) => proven.combine(element, reduction, into, other),
        }
    }

    /// Turns the sums over `ranks` into averages.
    ///
    /// # Panics
    /// If `ranks` is 0, or the type is `bool`.
    pub fn divide(self, element: ElementType, sums: &mut [u8], ranks: u32) {
        assert!(ranks > 0 && Reduction::Average.applies_to(element), "there is no average of {ranks} {element}");
        match self.0 {
            Instructions::Portable => portable::divide(element, sums, ranks),
            #[cfg(target_arch = "x86_64")]
            Instructions::X86(proven) => proven.divide(element, sums, ranks),
        }
    }
}
