//! Fits a line by data-parallel descent. It trains on through a kill, takes the replacement back and hands it the weights.
//!
//! ```sh
//! cargo build --example elastic && wireup run -n 4 --restart 1 -- target/debug/examples/elastic --crash
//! ```

use std::time::Duration;

use wireup_group::{Builder, Error, FailurePolicy, Group, Rank, Reduction};

const STEPS: f64 = 300.0;

/// The weights after one more step, and the number of that step.
fn train(group: &Group, [slope, offset, step]: [f64; 3]) -> Result<[f64; 3], Error> {
    let x = f64::from(group.rank().0 % 2) * 2.0 - 1.0;
    let error = slope * x + offset - (3.0 * x + 2.0);
    let mut gradient = [error * x, error];
    std::thread::sleep(Duration::from_millis(10));
    group.allreduce_in_place(&mut gradient, Reduction::Average)?;
    Ok([slope - 0.1 * gradient[0], offset - 0.1 * gradient[1], step + 1.0])
}

fn main() -> Result<(), Error> {
    let mut group = Builder::from_env()?.policy(FailurePolicy::Recover).join()?;
    let crashes = std::env::args().any(|argument| argument == "--crash");
    let (mut state, mut is_new) = ([0.0; 3], true);
    while state[2] < STEPS {
        if crashes && group.generation() == 0 && group.rank() == Rank(1) && state[2] == 20.0 {
            std::process::exit(9);
        }
        // Newcomers get the highest ranks, so rank 0 has the weights.
        let mut next = state;
        let shared = if is_new { group.broadcast_in_place(Rank::ROOT, &mut next) } else { Ok(()) };
        let next = shared.and_then(|()| train(&group, next));
        // A step counts only if it has succeeded everywhere, so all survivors keep the same weights.
        is_new = !group.agree(next.is_ok() && group.waiting() == 0)?;
        if is_new {
            group = group.grow()?;
        } else {
            state = next?;
        }
    }
    let [slope, offset, _] = state;
    println!(
        "rank {} of {} in generation {}: y = {slope:.2} x + {offset:.2}",
        group.rank(),
        group.size(),
        group.generation()
    );
    group.close()
}
