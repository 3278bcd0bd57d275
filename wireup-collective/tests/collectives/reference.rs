//! What a reduction should give, worked out serially in wider numbers, with none of the crate's kernels.

use wireup_collective::{ElementType, Reduction, bf16, f16};

use crate::world::Dice;

/// Half the distance from 1 to the next number, if it is a float.
fn unit_roundoff(element: ElementType) -> Option<f64> {
    let digits = match element {
        ElementType::F16 => 11,
        ElementType::Bf16 => 8,
        ElementType::F32 => 24,
        ElementType::F64 => 53,
        _ => return None,
    };
    Some(0.5f64.powi(digits))
}

pub fn float_bytes(element: ElementType, value: f64) -> Vec<u8> {
    match element {
        ElementType::F16 => f16::from_f64(value).to_ne_bytes().into(),
        ElementType::Bf16 => bf16::from_f64(value).to_ne_bytes().into(),
        ElementType::F32 => (value as f32).to_ne_bytes().into(),
        _ => value.to_ne_bytes().into(),
    }
}

fn float(element: ElementType, bytes: &[u8]) -> f64 {
    match element {
        ElementType::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).into(),
        ElementType::Bf16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).into(),
        ElementType::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
        _ => f64::from_ne_bytes(bytes.try_into().unwrap()),
    }
}

/// Cuts `value` down to the type's width.
fn wrap(element: ElementType, value: i128) -> i128 {
    let spare = 128 - 8 * element.bytes();
    let is_signed = element.to_string().starts_with('i');
    if is_signed { value << spare >> spare } else { ((value as u128) << spare >> spare) as i128 }
}

fn integer(element: ElementType, bytes: &[u8]) -> i128 {
    wrap(element, bytes.iter().rev().fold(0, |value, &byte| value << 8 | i128::from(byte)))
}

/// Floats are between 0.75 and 1.25 in size, so that no product of 17 overflows.
pub fn draw(element: ElementType, count: usize, dice: &mut Dice) -> Vec<u8> {
    let one = |_| match element {
        ElementType::Bool => vec![u8::from(dice.below(4) > 0)],
        _ if unit_roundoff(element).is_none() => (0..element.bytes()).map(|_| dice.below(256) as u8).collect(),
        _ => float_bytes(element, (0.75 + dice.roll() as f64 / 2f64.powi(57)) * [1.0, -1.0][dice.below(2)]),
    };
    (0..count).flat_map(one).collect()
}

/// Holds `result` to the reduction of `inputs`: integers exactly, and floats within the documented bound.
pub fn check(element: ElementType, reduction: Reduction, inputs: &[&[u8]], result: &[u8]) {
    assert_eq!(result.len(), inputs[0].len());
    for (index, got) in result.chunks(element.bytes()).enumerate() {
        let column = inputs.iter().map(|input| &input[index * got.len()..][..got.len()]);
        let ranks = inputs.len() as f64;
        if let Some(unit) = unit_roundoff(element) {
            let values = column.map(|bytes| float(element, bytes));
            let (sum, size) = (values.clone().sum::<f64>(), values.clone().map(f64::abs).sum::<f64>());
            let (exact, scale) = match reduction {
                Reduction::Sum => (sum, size),
                Reduction::Average => (sum / ranks, size / ranks),
                Reduction::Product => (values.clone().product(), values.product::<f64>().abs()),
                Reduction::Min => (values.reduce(f64::min).unwrap(), 0.0),
                _ => (values.reduce(f64::max).unwrap(), 0.0),
            };
            // The second term is the reference's own error.
            let bound = (ranks * unit / (1.0 - ranks * unit) + ranks * f64::EPSILON / 2.0) * scale;
            let got = float(element, got);
            assert!((got - exact).abs() <= bound, "{reduction} of {element} at {index}: {got} for {exact}");
        } else {
            let combine = |a: i128, b: i128| match reduction {
                Reduction::Sum if element == ElementType::Bool => a | b,
                Reduction::Sum | Reduction::Average => a + b,
                Reduction::Product => a.wrapping_mul(b),
                Reduction::Min => a.min(b),
                Reduction::Max => a.max(b),
                Reduction::And => a & b,
                Reduction::Or => a | b,
                _ => a ^ b,
            };
            let all = wrap(element, column.map(|bytes| integer(element, bytes)).reduce(combine).unwrap());
            let exact = if reduction == Reduction::Average { all / inputs.len() as i128 } else { all };
            assert_eq!(integer(element, got), exact, "{reduction} of {element} at {index}");
        }
    }
}
