//! Hands a NCCL-style unique id from rank 0 to all the others, which programs often link MPI for.
//! Start it with `wireup run -n 4 -- nccl_id`.

use std::io::Read;
use std::process::ExitCode;

use wireup_group::{Group, Rank};

fn share_id() -> Result<(), Box<dyn std::error::Error>> {
    let group = Group::from_env()?;

    let mut id = [0; 128];
    if group.rank() == Rank::ROOT {
        // A real program calls ncclGetUniqueId here.
        std::fs::File::open("/dev/urandom")?.read_exact(&mut id)?;
    }
    let id = group.broadcast(Rank::ROOT, &id)?;

    // And here cudaSetDevice with the local rank, then ncclCommInitRank with the size, the id and the rank.
    println!("rank {} of {} takes GPU {} and id {:02x?}..", group.rank(), group.size(), group.local_rank(), &id[..4]);

    assert!(group.allgather(&id)?.iter().all(|theirs| *theirs == id));
    Ok(group.close()?)
}

fn main() -> ExitCode {
    share_id().inspect_err(|error| eprintln!("nccl_id: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
