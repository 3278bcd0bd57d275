//! Data-parallel descent: each rank fits a line to samples of its own, and all average their gradients.
//! Start it with `wireup run -n 4 -- gradients`.

use wireup_group::{Error, Group, Reduction};

fn main() -> Result<(), Error> {
    let group = Group::from_env()?;
    let x = group.rank().0 as f32 / group.size() as f32;
    let samples = [x, x - 1.0].map(|x| (x, 3.0 * x + 2.0));

    let [mut slope, mut offset] = [0.0; 2];
    for _ in 0..200 {
        let mut gradient = [0.0; 2];
        for (x, y) in samples {
            let error = slope * x + offset - y;
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        group.allreduce_in_place(&mut gradient, Reduction::Average)?;
        [slope, offset] = [slope - 0.5 * gradient[0], offset - 0.5 * gradient[1]];
    }

    assert!((slope - 3.0).abs() + (offset - 2.0).abs() < 1e-3);
    println!("rank {} has y = {slope:.3} x + {offset:.3}", group.rank());
    group.close()
}
