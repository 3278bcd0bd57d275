//! Every rank greets the next, on a single-threaded tokio runtime. Start it with `wireup run -n 4 -- tokio_ring`.

use std::process::ExitCode;
use std::time::Duration;

use wireup_group::{Builder, Error, Rank, Tag};

const GREETING: Tag = Tag(0);

async fn ring() -> Result<(), Error> {
    let group = Builder::from_env()?.join_async().await?;
    let (me, size) = (group.rank().0, group.size());

    let mut incoming = group.post_recv(Rank((me + size - 1) % size), GREETING, None);
    group.post_send(Rank((me + 1) % size), GREETING, format!("hello from rank {me}").into_bytes()).await?;

    // Awaiting a reference leaves the receive posted whenever the other branch wins.
    let message = loop {
        tokio::select! {
            message = &mut incoming => break message?,
            () = tokio::time::sleep(Duration::from_secs(1)) => println!("rank {me} has time for other work"),
        }
    };
    println!("rank {me} got \"{}\"", String::from_utf8_lossy(message.payload()));

    group.post_barrier().await?;
    group.close_async().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    ring().await.inspect_err(|error| eprintln!("tokio_ring: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
