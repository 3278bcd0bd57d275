//! A program with queue pairs of its own, on the plain `ibverbs` crate, which uses wireup only to introduce them.
//!
//! Every rank connects to the next in a ring and sends it a number: `wireup run -n 4 -- own_queue_pairs [DEVICE]`.

use std::error::Error;
use std::time::{Duration, Instant};

use ibverbs::{Gid, QueuePairEndpoint, ibv_qp_type::IBV_QPT_RC};
use ibverbs_sys::{IBV_GID_TYPE_ROCE_V1, ibv_gid};
use wireup_group::Group;

const ENDPOINT_BYTES: usize = 22;

fn encode(endpoint: QueuePairEndpoint) -> Vec<u8> {
    let gid = endpoint.gid.unwrap_or_default();
    let gid = [gid.subnet_prefix().to_be_bytes(), gid.interface_id().to_be_bytes()].concat();
    [&endpoint.num.to_be_bytes()[..], &endpoint.lid.to_be_bytes(), &gid].concat()
}

fn decode(bytes: &[u8]) -> Result<QueuePairEndpoint, Box<dyn Error>> {
    let [n0, n1, n2, n3, l0, l1, raw @ ..] = <[u8; ENDPOINT_BYTES]>::try_from(bytes)?;
    let (num, lid) = (u32::from_be_bytes([n0, n1, n2, n3]), u16::from_be_bytes([l0, l1]));
    Ok(QueuePairEndpoint { num, lid, gid: Some(Gid::from(ibv_gid { raw })) })
}

#[allow(unsafe_code)]
fn main() -> Result<(), Box<dyn Error>> {
    let group = Group::from_env()?;
    let (me, size) = (group.rank().0 as usize, group.size() as usize);
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);

    let (devices, wanted) = (ibverbs::devices()?, std::env::args().nth(1));
    let named = |name: &std::ffi::CStr| wanted.as_ref().is_none_or(|wanted| name.to_bytes() == wanted.as_bytes());
    let context = devices.iter().find(|device| device.name().is_some_and(named)).ok_or("no RDMA device")?.open()?;
    // An IPv4 GID has no subnet prefix, and is the likeliest to be routed.
    let usable =
        context.gid_table().iter().filter(|entry| entry.port_num == 1 && entry.gid_type != IBV_GID_TYPE_ROCE_V1);
    let gid_index = usable.min_by_key(|entry| entry.gid.subnet_prefix()).ok_or("no GID")?.gid_index;
    let (completions, domain) = (context.create_cq(16, 0)?, context.alloc_pd()?);
    let mut numbers = domain.allocate::<u64>(2)?;
    let prepare = || domain.create_qp(&completions, &completions, IBV_QPT_RC).set_gid_index(gid_index).build();
    let (to_next, from_previous) = (prepare()?, prepare()?);

    // One allgather tells every rank the endpoints of all.
    let all = group.allgather(&[encode(to_next.endpoint()), encode(from_previous.endpoint())].concat())?;
    let mut to_next = to_next.handshake(decode(&all[next][ENDPOINT_BYTES..])?)?;
    let mut from_previous = from_previous.handshake(decode(&all[previous][..ENDPOINT_BYTES])?)?;

    numbers[1] = 1000 + me as u64;
    // SAFETY: `numbers` outlives the queue pairs, and is not touched again until both requests have completed.
    unsafe { from_previous.post_receive(&mut numbers, ..1, 0) }?;
    // Nobody sends until everybody can receive.
    group.barrier()?;
    // SAFETY: as above.
    unsafe { to_next.post_send(&mut numbers, 1.., 1) }?;

    let (deadline, mut outstanding) = (Instant::now() + Duration::from_secs(60), 2);
    while outstanding > 0 {
        for completion in completions.poll(&mut [ibverbs::ibv_wc::default(); 2])? {
            completion.error().map_or(Ok(()), |(status, _)| Err(format!("a request failed with status {status}")))?;
            outstanding -= 1;
        }
        if Instant::now() > deadline {
            return Err("timed out".into());
        }
        std::thread::yield_now();
    }
    assert_eq!(numbers[0], 1000 + previous as u64);
    println!("rank {me} heard from rank {previous} over its own queue pair");

    // Nobody destroys a queue pair that still owes an acknowledgement.
    group.barrier()?;
    Ok(group.close()?)
}
