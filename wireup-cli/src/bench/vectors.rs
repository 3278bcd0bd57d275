//! The workloads `allreduce` and `alltoall`, on ordinary heap memory.
//!
//! Under `--verify` the inputs change with each step and place, and making and checking them is part of the time.

use wireup_group::{Error, ErrorKind, Group, Phase, Reduction};

use super::seconds_per_step;
use crate::args::Bench;

/// The values repeat with this period. It is prime, so that no piece matches one that belongs elsewhere, and small, so
/// that sums of up to 65,536 ranks are exact in any order.
const PERIOD: usize = 251;

/// `len` copies of `value`, whose pages are all there.
pub fn filled<T: Copy>(value: T, len: usize) -> Result<Vec<T>, Error> {
    let mut vector = Vec::new();
    let no_memory = |_| Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot allocate {len} elements"));
    vector.try_reserve_exact(len).map_err(no_memory)?;
    // By doubling, which is quick without optimisation too.
    vector.extend(std::iter::repeat_n(value, len.min(1)));
    while vector.len() < len {
        vector.extend_from_within(..vector.len().min(len - vector.len()));
    }
    Ok(vector)
}

/// What `rank` gives in `step`, from index 0 on.
fn values(rank: usize, step: usize) -> impl Iterator<Item = u8> {
    (0..PERIOD as u8).cycle().skip((rank * 7 + step) % PERIOD)
}

fn check<T: PartialEq + ToString>(got: &[T], wanted: impl Iterator<Item = T>) -> Result<(), Error> {
    let Some((at, (got, wanted))) = got.iter().zip(wanted).enumerate().find(|(_, (got, wanted))| *got != wanted) else {
        return Ok(());
    };
    let problem = format!("element {at} of the result is {}, not {}", got.to_string(), wanted.to_string());
    Err(Error::new(ErrorKind::Protocol, Phase::Collective, problem))
}

/// The seconds for one sum of `f32`, from one buffer into another.
pub fn allreduce(group: &Group, args: &Bench) -> Result<f64, Error> {
    let (me, size, len) = (group.rank().index(), group.size() as usize, args.bytes / size_of::<f32>());
    let (mut input, mut sums, mut step) = (filled(1f32, len)?, filled(0f32, len)?, 0);
    let seconds = seconds_per_step(args, || {
        if !args.verify {
            return group.allreduce(&input, &mut sums, Reduction::Sum);
        }
        step += 1;
        input.iter_mut().zip(values(me, step)).for_each(|(element, value)| *element = value.into());
        group.allreduce(&input, &mut sums, Reduction::Sum)?;
        let mut period = [0.0; PERIOD];
        for rank in 0..size {
            period.iter_mut().zip(values(rank, step)).for_each(|(sum, value)| *sum += f32::from(value));
        }
        check(&sums, period.into_iter().cycle())
    })?;
    let wanted = [size as f32; 1024];
    if !args.verify && sums.chunks(wanted.len()).any(|chunk| *chunk != wanted[..chunk.len()]) {
        check(&sums, std::iter::repeat(size as f32))?;
    }
    Ok(seconds)
}

/// The seconds for one alltoall, in which each rank's bytes are dealt evenly to all.
pub fn alltoall(group: &Group, args: &Bench) -> Result<f64, Error> {
    let (me, size) = (group.rank().index(), group.size() as usize);
    let block = args.bytes / size;
    let (mut input, mut output, mut step) = (filled(1u8, block * size)?, filled(0u8, block * size)?, 0);
    seconds_per_step(args, || {
        if !args.verify {
            return group.alltoall(&input, &mut output);
        }
        step += 1;
        input.iter_mut().zip(values(me, step)).for_each(|(byte, value)| *byte = value);
        group.alltoall(&input, &mut output)?;
        check(&output, (0..size).flat_map(|rank| values(rank, step + me * block).take(block)))
    })
}

#[test]
fn one_wrong_element_is_named() {
    assert!(check(&[1.0, 2.0], [1.0, 2.0].into_iter()).is_ok());
    let error = check(&[1.0, 2.0], [1.0, 3.0].into_iter()).unwrap_err();
    assert!(error.to_string().contains("element 1 of the result is 2, not 3"), "{error}");
}
