//! The production [`Agreement`](wireup_job::Agreement) alone, through one generation or two, with a detector that may
//! be wrong.

mod member;
mod model;

use wireup_job::Rules;

use self::member::Cast;
pub use self::model::Agreements;
use self::model::Wall;

const fn of(size: u8) -> Agreements {
    let cast = Cast { size, rules: Rules { fanout: 32, quorum: None }, answer: None, joiner: false };
    Agreements { cast, deaths: 0, proofs: false, partition: None, suspicions: 0, detours: None }
}

/// With two of four members for a quorum, both sides of a partition go on.
pub const WEAKENED: Agreements = {
    let mut model = Agreements { partition: Some(Wall::Drops), detours: Some(0), ..of(4) };
    model.cast.rules.quorum = Some(2);
    model
};

pub fn models() -> Vec<(&'static str, Agreements)> {
    let near = |size, detours| Agreements { detours: Some(detours), ..of(size) };
    let deep =
        |fanout, it: Agreements| Agreements { cast: Cast { rules: Rules { fanout, quorum: None }, ..it.cast }, ..it };
    let asking = |refuser, it: Agreements| Agreements { cast: Cast { answer: Some(refuser), ..it.cast }, ..it };
    let growing = |it: Agreements| Agreements { cast: Cast { joiner: true, ..it.cast }, ..it };
    let (drops, rejects) = (Some(Wall::Drops), Some(Wall::Rejects));
    vec![
        ("agreement/deaths-of-3", Agreements { deaths: 2, proofs: true, ..of(3) }),
        ("agreement/deaths-of-4", Agreements { deaths: 2, proofs: true, ..near(4, 2) }),
        ("agreement/deaths-of-5", Agreements { deaths: 2, proofs: true, ..near(5, 1) }),
        ("agreement/tree-of-5", Agreements { deaths: 2, ..deep(2, near(5, 1)) }),
        ("agreement/chain", Agreements { deaths: 2, ..deep(1, near(4, 2)) }),
        ("agreement/answer", Agreements { deaths: 2, proofs: true, ..asking(3, of(3)) }),
        ("agreement/answer-of-5", Agreements { deaths: 2, ..asking(5, near(5, 1)) }),
        ("agreement/refusal", Agreements { deaths: 1, ..asking(3, near(4, 2)) }),
        ("agreement/dropping-of-3", Agreements { partition: drops, deaths: 1, proofs: true, ..of(3) }),
        ("agreement/dropping-of-4", Agreements { partition: drops, ..near(4, 2) }),
        ("agreement/dropping-of-5", Agreements { partition: drops, deaths: 1, ..near(5, 0) }),
        ("agreement/rejecting-of-4", Agreements { partition: rejects, deaths: 1, proofs: true, ..near(4, 1) }),
        ("agreement/rejecting-of-5", Agreements { partition: rejects, ..near(5, 1) }),
        ("agreement/suspicion-of-3", Agreements { suspicions: 2, ..of(3) }),
        ("agreement/suspicion-of-5", Agreements { suspicions: 1, deaths: 1, ..near(5, 0) }),
        ("agreement/doubted-answer", Agreements { suspicions: 1, ..asking(3, of(3)) }),
        ("agreement/joiner", Agreements { deaths: 1, proofs: true, ..growing(near(3, 2)) }),
        ("agreement/joiner-of-4", Agreements { deaths: 2, ..growing(near(4, 1)) }),
    ]
}
