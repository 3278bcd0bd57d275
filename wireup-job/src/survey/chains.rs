//! Following waits from rank to rank: to those that wait for nobody, or round a cycle.

use wireup_core::{Rank, RankSet, Wait};

use super::answers::Answers;

/// The ranks that are waited for, and do not wait themselves.
pub fn ends(answers: &Answers) -> RankSet {
    let mut awaited = RankSet::new();
    answers.waits.iter().for_each(|wait| _ = awaited.merge(&wait.awaited));
    awaited.iter().filter(|&rank| !answers.waiting.contains(rank)).collect()
}

/// Ranks of which each waits for the next and the last for the first, from the lowest. It is empty if there are none.
///
/// The search is over kinds of wait and not over ranks, so a job of any size costs little.
pub fn cycle(waits: &[Wait]) -> Vec<Rank> {
    let mut is_explored = vec![false; waits.len()];
    for start in 0..waits.len() {
        // Each step is a wait, the next wait to look at from it, and the rank through which it was reached.
        let mut path = vec![(start, 0, Rank::ROOT)];
        while let Some((at, next, _)) = path.last_mut() {
            let (at, to) = (*at, *next);
            if is_explored[at] || to == waits.len() {
                is_explored[at] = true;
                path.pop();
                continue;
            }
            *next += 1;
            let Some(rank) = first_common(&waits[at].awaited, &waits[to].ranks) else { continue };
            if let Some(place) = path.iter().position(|step| step.0 == to) {
                let mut ranks: Vec<Rank> = [rank].into_iter().chain(path[place + 1..].iter().map(|it| it.2)).collect();
                let lowest = (0..ranks.len()).min_by_key(|&index| ranks[index]).unwrap_or(0);
                ranks.rotate_left(lowest);
                return ranks;
            }
            path.push((to, 0, rank));
        }
    }
    Vec::new()
}

fn first_common(a: &RankSet, b: &RankSet) -> Option<Rank> {
    let (mut a, mut b) = (a.runs(), b.runs());
    while let ([x, after_x @ ..], [y, after_y @ ..]) = (a, b) {
        match x.start.max(y.start) {
            first if first < x.end.min(y.end) => return Some(Rank(first)),
            _ if x.end <= y.end => a = after_x,
            _ => b = after_y,
        }
    }
    None
}
