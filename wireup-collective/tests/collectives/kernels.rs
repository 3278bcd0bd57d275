//! The arithmetic, on any bits at all.

use wireup_collective::{ElementType, Kernels, Reduction, bf16, f16};

use crate::reference::float_bytes;
use crate::world::Dice;

const FLOATS: [ElementType; 4] = [ElementType::F16, ElementType::Bf16, ElementType::F32, ElementType::F64];

#[test]
fn every_set_of_instructions_gives_the_portable_bits_in_either_order_at_any_alignment() {
    let mut dice = Dice(7);
    for (&element, &reduction) in ElementType::ALL.iter().flat_map(|it| Reduction::ALL.iter().map(move |how| (it, how)))
    {
        for count in [0, 1, 7, 33, 129, 5003].into_iter().filter(|_| reduction.applies_to(element)) {
            // Bytes of all zeros and all ones make NaNs, infinities, zeros and subnormals common.
            let mut byte = || [0, 0x7f, 0x80, 0xf0, 0xff].get(dice.below(8)).copied().unwrap_or(dice.roll() as u8);
            let [a, b] = [(); 2].map(|()| (0..=count * element.bytes()).map(|_| byte()).collect::<Vec<_>>());
            let reduce = |kernels: Kernels, a: &[u8], b: &[u8]| {
                let mut result = a.to_vec();
                kernels.combine(element, reduction, &mut result[1..], &b[1..]);
                if reduction == Reduction::Average {
                    kernels.divide(element, &mut result[1..], 3);
                }
                result.split_off(1)
            };
            let expected = reduce(Kernels::PORTABLE, &a, &b);
            for kernels in Kernels::available() {
                let is_same = reduce(kernels, &a, &b) == expected && reduce(kernels, &b, &a) == expected;
                assert!(is_same, "{reduction} of {count} {element} with {}", kernels.name());
            }
        }
    }
}

#[test]
fn nans_infinities_and_zeros_behave_as_documented() {
    let (nan, infinity) = (f64::from_bits(0x7ff8 << 48), f64::INFINITY);
    for (reduction, a, b, expected) in [
        (Reduction::Sum, infinity, -infinity, nan),
        (Reduction::Sum, -nan, 1.0, nan),
        (Reduction::Product, infinity, 0.0, nan),
        (Reduction::Min, -nan, -infinity, nan),
        (Reduction::Max, nan, infinity, nan),
        (Reduction::Min, 0.0, -0.0, -0.0),
        (Reduction::Max, 0.0, -0.0, 0.0),
    ] {
        for (element, kernels) in FLOATS.into_iter().flat_map(|it| Kernels::available().map(move |set| (it, set))) {
            let [mut a, b, expected] = [a, b, expected].map(|value| float_bytes(element, value).repeat(100));
            kernels.combine(element, reduction, &mut a, &b);
            assert!(a == expected, "{reduction} of {element} with {}", kernels.name());
        }
    }
}

/// `half`'s conversions in software are the reference, since its others use the processor too.
#[test]
fn every_half_precision_sum_is_rounded_once_to_nearest_even() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    let add_f16 = |a, b| f16::from_f32_const(f16::from_bits(a).to_f32_const() + f16::from_bits(b).to_f32_const());
    let add_bf16 = |a, b| bf16::from_f32_const(bf16::from_bits(a).to_f32_const() + bf16::from_bits(b).to_f32_const());
    for (other, kernels) in
        [1u16, 0x3c00, 0x7bff, 0xbf81].into_iter().flat_map(|it| Kernels::available().map(move |set| (it, set)))
    {
        let [halves, brains] = [ElementType::F16, ElementType::Bf16].map(|element| {
            let mut sums = all.clone();
            kernels.combine(element, Reduction::Sum, &mut sums, &other.to_ne_bytes().repeat(1 << 16));
            sums.as_chunks().0.iter().map(|&bytes| u16::from_ne_bytes(bytes)).collect::<Vec<_>>()
        });
        for bits in 0..=u16::MAX {
            let (half, brain) = (add_f16(bits, other), add_bf16(bits, other));
            assert_eq!(halves[usize::from(bits)], if half.is_nan() { 0x7e00 } else { half.to_bits() });
            assert_eq!(brains[usize::from(bits)], if brain.is_nan() { 0x7fc0 } else { brain.to_bits() });
        }
    }
}
