//! Two endpoints with no root, ranks or hidden thread. All that passes between them beforehand is one small address.

use std::error::Error;
use std::thread;

use wireup_core::{Address, Completion, Config, Endpoint, Message, OpId, Tag};
use wireup_tcp::TcpTransport;

type Tcp = Endpoint<TcpTransport>;
type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const GREETING: Tag = Tag(1);

fn main() -> Result<()> {
    // `TcpTransport::builder().build()` would listen on every NIC, for peers on other hosts.
    let mut server = Endpoint::new(TcpTransport::loopback()?, Config::default())?;
    let (listener, address) = server.listen()?;

    // At most 128 bytes, to be carried by whatever the application has: a file, a store, a NCCL handle.
    let handle = address.as_bytes().to_vec();
    let client = thread::spawn(move || client(&handle));

    let connection = loop {
        match server.accept(listener)? {
            Some(connection) => break connection,
            None => server.wait(None),
        }
    };
    let request = server.post_recv(connection, GREETING, None);
    let name = received(&mut server, request)?;
    server.post_send(connection, GREETING, [b"hello, ", &name.payload()[..]].concat());
    close(server);

    client.join().expect("the client panicked")
}

fn client(handle: &[u8]) -> Result<()> {
    let mut client = Endpoint::new(TcpTransport::loopback()?, Config::default())?;
    let connection = client.connect(&Address::from_bytes(handle)?)?;

    // There is no need to wait for the connection: the send does.
    client.post_send(connection, GREETING, &b"client"[..]);
    let reply = client.post_recv(connection, GREETING, None);
    let reply = received(&mut client, reply)?;
    assert_eq!(&reply.payload()[..], b"hello, client");
    println!("{}", String::from_utf8_lossy(reply.payload()));
    close(client);
    Ok(())
}

/// An endpoint moves only while it is polled, which `wait` does after sleeping.
fn received(endpoint: &mut Tcp, receive: OpId) -> Result<Message> {
    loop {
        match endpoint.take(receive) {
            Some(Completion::Received(message)) => return Ok(message),
            Some(Completion::RecvFailed(error, _)) => return Err(error.into()),
            _ => endpoint.wait(None),
        }
    }
}

/// Delivers what was sent, and tells the peer that this is no failure.
fn close(mut endpoint: Tcp) {
    endpoint.close();
    while !endpoint.is_closed() {
        endpoint.wait(None);
    }
}
