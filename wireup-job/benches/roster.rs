//! Sealing and reading the roster of a very large job.

use std::hint::black_box;

use criterion::Criterion;
use wireup_core::Rank;
use wireup_core::internal::{Advert, Identity, Incarnation};
use wireup_core::transport::Nic;
use wireup_job::{Entry, Roster};

fn roster(c: &mut Criterion) {
    let advert =
        Advert { network: 1, revision: 0, nics: vec![Nic::new("eth0", Some(([10, 0, 0, 1].into(), 8)), vec![0; 7])] };
    let entry = Entry {
        identity: Identity { incarnation: Incarnation(1), host: "node000001".into(), pid: 1, advert },
        data: None,
    };
    let seal = || Roster::seal(wireup_core::internal::epoch(1), (0..100_000).map(|_| Some(&entry))).unwrap();
    c.bench_function("roster/seal 100,000 ranks", |b| b.iter(seal));
    let roster = seal();
    c.bench_function("roster/read one entry", |b| b.iter(|| roster.entry(black_box(Rank(77_777))).unwrap()));
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    roster(&mut criterion);
    criterion.final_summary();
}
