//! A token goes round all the ranks, and each adds its number. Start it with `wireup run -n 4 -- ring`.

use std::process::ExitCode;

use wireup_group::{Group, Rank, Tag};

const TOKEN: Tag = Tag(0);

fn ring() -> Result<(), Box<dyn std::error::Error>> {
    let group = Group::from_env()?;
    let (me, size) = (group.rank().0, group.size());
    let (next, previous) = (Rank((me + 1) % size), Rank((me + size - 1) % size));

    if me == 0 {
        group.send(next, TOKEN, &0u64.to_le_bytes())?;
    }
    let sum = u64::from_le_bytes(group.recv(previous, TOKEN)?.payload()[..].try_into()?);
    if me == 0 {
        assert_eq!(sum, (0..u64::from(size)).sum());
        println!("the token passed {size} ranks, whose numbers add up to {sum}");
    } else {
        group.send(next, TOKEN, &(sum + u64::from(me)).to_le_bytes())?;
    }

    group.barrier()?;
    Ok(group.close()?)
}

fn main() -> ExitCode {
    ring().inspect_err(|error| eprintln!("ring: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
