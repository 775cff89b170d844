//! Finds a kernel's main loop. Its text need not be contiguous, so this follows the branches.

use std::collections::BTreeMap;

use crate::instructions::{Action, Instruction, Kind};

/// For each instruction, whether it is in an innermost loop among those that both multiply matrices
/// and read global memory.
pub fn main_loop(instructions: &[Instruction]) -> Vec<bool> {
    let successors = Vec::from_iter(instructions.iter().enumerate().map(successors));
    let mut predecessors = vec![Vec::new(); instructions.len()];
    for (from, all) in successors.iter().enumerate() {
        all.iter().for_each(|&to| predecessors[to].push(from));
    }
    let mut loops = Vec::new();
    for (head, mut open) in back_edges(&successors) {
        let mut body = vec![false; instructions.len()];
        body[head] = true;
        while let Some(at) = open.pop() {
            if !std::mem::replace(&mut body[at], true) {
                open.extend(&predecessors[at]);
            }
        }
        let holds =
            |kind| instructions.iter().zip(&body).any(|(it, &is_in)| is_in && it.kind == kind);
        if holds(Kind::Product) && holds(Kind::GlobalLoad) {
            loops.push((head, body));
        }
    }
    let innermost = Vec::from_iter(
        loops
            .iter()
            .filter(|(head, body)| loops.iter().all(|(other, _)| other == head || !body[*other])),
    );
    (0..instructions.len()).map(|at| innermost.iter().any(|(_, body)| body[at])).collect()
}

fn successors((at, instruction): (usize, &Instruction)) -> Vec<usize> {
    let mut all = match &instruction.action {
        Action::Branch { to, .. } => vec![*to],
        Action::Switch { to, .. } => to.clone(),
        Action::Exit => Vec::new(),
        _ => return vec![at + 1],
    };
    all.extend(instruction.guard.is_some().then_some(at + 1));
    all
}

/// The instructions that lead back to the head of each loop, by a search in depth.
fn back_edges(successors: &[Vec<usize>]) -> BTreeMap<usize, Vec<usize>> {
    let (mut is_seen, mut is_open) = (vec![false; successors.len()], vec![false; successors.len()]);
    let (mut path, mut edges) = (vec![(0, successors[0].iter())], BTreeMap::<_, Vec<_>>::new());
    while let Some((from, rest)) = path.last_mut() {
        (is_seen[*from], is_open[*from]) = (true, true);
        match rest.next() {
            Some(&to) if is_open[to] => edges.entry(to).or_default().push(*from),
            Some(&to) if is_seen[to] => {}
            Some(&to) => path.push((to, successors[to].iter())),
            None => {
                is_open[*from] = false;
                path.pop();
            }
        }
    }
    edges
}
