//! Seeded valid jobs, with the results that one process computes for them, and single mutations.
//!
//! A job is drawn as one sequence of events, so that running them in that order is a valid schedule.

use std::collections::BTreeMap;

use ringops::{DType, Tensor};

use crate::job::{Job, Rank, Tensors};
use crate::support::{noise, tensor};

/// Every ring's size divides it.
const ROWS: usize = 12;
/// Enough for a plan to put a collective's tensors in the arena.
const ARENA_COLUMNS: usize = 18 << 10;
const REDUCTIONS: [&str; 3] = ["sum", "max", "min"];

pub struct Dice {
    seed: usize,
    throws: usize,
}

impl Dice {
    pub fn new(seed: usize) -> Self {
        Self { seed, throws: 0 }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.throws += 1;
        (noise(self.seed, self.throws) * limit as f64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        (1..count).for_each(|last| order.swap(last, self.below(last + 1)));
        order
    }
}

/// A vector of the reference.
#[derive(Clone)]
struct Value {
    dtype: DType,
    elements: Vec<f64>,
}

impl Value {
    fn new(dtype: DType, elements: impl IntoIterator<Item = f64>) -> Self {
        let round = |element: f64| match dtype {
            DType::F32 => f64::from(element as f32),
            DType::I32 => element.floor(),
            _ => element,
        };
        Self { dtype, elements: elements.into_iter().map(round).collect() }
    }

    fn combine(&self, other: &Self, reduction: &str) -> Self {
        let pairs = self.elements.iter().zip(&other.elements);
        let apply = |(&a, &b): (&f64, &f64)| match reduction {
            "sum" => a + b,
            "max" => a.max(b),
            _ => a.min(b),
        };
        Self::new(self.dtype, pairs.map(apply))
    }

    fn block(&self, index: usize, blocks: usize) -> Vec<f64> {
        self.elements.chunks(self.elements.len() / blocks).nth(index).unwrap().to_vec()
    }

    fn tensor(&self) -> Tensor {
        tensor(self.dtype, &[self.elements.len()], |index| self.elements[index])
    }
}

/// Its variables' names hold its rank, or two ranks might by chance seem to have swapped calls.
#[derive(Default)]
struct Draft {
    declarations: String,
    operators: Vec<String>,
    /// Each variable's first value, so that a mutant finds whatever it reads too early.
    first: BTreeMap<String, Value>,
    current: BTreeMap<String, Value>,
}

pub struct Generated {
    dice: Dice,
    ranks: Vec<Draft>,
    /// Each group of each ring, with the ring's id.
    rings: Vec<(usize, Vec<usize>)>,
}

impl Generated {
    pub fn new(seed: usize) -> Self {
        let mut dice = Dice::new(seed);
        let size = 2 + dice.below(3);
        let (mut rings, mut table) = (vec![(0, Vec::from_iter(0..size))], String::new());
        for id in 1..3 {
            let (order, length) = (dice.shuffled(size), 2 + dice.below(size - 1));
            let groups: Vec<_> = order.chunks(length).take(1 + dice.below(2)).collect();
            table += &format!("ring {id} {}\n", format!("{groups:?}").replace(' ', ""));
            rings.extend(groups.into_iter().map(|group| (id, group.to_vec())));
        }
        let ranks = (0..size).map(|_| Draft { declarations: table.clone(), ..Draft::default() }).collect();
        let mut generated = Self { dice, ranks, rings };
        (0..4 + generated.dice.below(12)).for_each(|_| generated.add_event());
        generated
    }

    fn add_event(&mut self) {
        let (ring_id, members) = self.dice.pick(&self.rings);
        let dtype = self.dice.pick(&[DType::F32, DType::F32, DType::F64, DType::I32]);
        let numel = ROWS * self.dice.pick(&[1, 1, 1, 1, 2, 2, 3, ARENA_COLUMNS]);
        let streams: Vec<_> = members.iter().map(|_| self.dice.below(2) == 0).collect();
        let on = |position: usize| format!("ring_id={ring_id} use_calc_stream={}", streams[position]);
        let (size, root) = (members.len(), self.dice.below(members.len()));
        match self.dice.below(8) {
            0 => (0..3).for_each(|_| self.add_local(members[root], dtype, numel)),
            1 | 2 if size > 1 => {
                let to = (root + 1 + self.dice.below(size - 1)) % size;
                let (x, value) = self.operand(members[root], dtype, numel);
                self.ranks[members[root]].operators.push(format!("send_v2 {x} peer={to} {}", on(root)));
                let recv = format!("recv_v2 peer={root} dtype={dtype} out_shape=[{numel}] {}", on(to));
                self.assign(members[to], None, &recv, value);
            }
            3 => {
                let wait =
                    self.dice.pick(&["barrier", "c_sync_comm_stream", "c_wait_compute", "c_wait_comm"]);
                let waiters = if wait == "barrier" { &members[..] } else { &members[root..=root] };
                waiters
                    .iter()
                    .for_each(|&rank| self.ranks[rank].operators.push(format!("{wait} ring_id={ring_id}")));
            }
            4 | 5 => {
                let reduction = self.dice.pick(&REDUCTIONS);
                for _ in 0..2 + self.dice.below(4) {
                    let numel = self.dice.pick(&[ROWS, 5, numel]);
                    self.add_collective(
                        &format!("c_allreduce_{reduction}"),
                        &members,
                        &on,
                        dtype,
                        numel,
                        root,
                    );
                    let rank = self.dice.pick(&members);
                    (0..self.dice.below(2)).for_each(|_| self.add_local(rank, dtype, ROWS));
                }
            }
            _ => {
                let name = self.dice.pick(&[
                    "c_allgather",
                    "alltoall",
                    "c_broadcast",
                    "c_reducescatter",
                    "c_scatter",
                ]);
                self.add_collective(name, &members, &on, dtype, numel, root);
            }
        }
    }

    fn add_local(&mut self, rank: usize, dtype: DType, numel: usize) {
        let (x, value) = self.operand(rank, dtype, numel);
        if self.dice.below(2) == 0 {
            let scaled = Value::new(dtype, value.elements.iter().map(|element| 2.0 * element + 1.0));
            self.assign(rank, Some(&x), &format!("scale {x} scale=2 bias=1"), scaled);
        } else {
            let (y, addend) = self.operand(rank, dtype, numel);
            self.assign(rank, Some(&y), &format!("elementwise_add {x} Y:{y}"), value.combine(&addend, "sum"));
        }
    }

    fn add_collective(
        &mut self,
        name: &str,
        members: &[usize],
        on: &dyn Fn(usize) -> String,
        dtype: DType,
        numel: usize,
        root: usize,
    ) {
        let (names, values): (Vec<_>, Vec<_>) =
            members.iter().map(|&rank| self.operand(rank, dtype, numel)).unzip();
        let reduction = name.strip_prefix("c_allreduce_").unwrap_or("sum");
        let reduced =
            values[1..].iter().fold(values[0].clone(), |so_far, next| so_far.combine(next, reduction));
        for (position, (&rank, x)) in members.iter().zip(&names).enumerate() {
            let own = |value: &Value| value.block(position, members.len());
            let elements = match name {
                "c_allgather" => values.iter().flat_map(|value| value.elements.clone()).collect(),
                "alltoall" => values.iter().flat_map(own).collect(),
                "c_broadcast" => values[root].elements.clone(),
                "c_scatter" => own(&values[root]),
                "c_reducescatter" => own(&reduced),
                _ => reduced.elements.clone(),
            };
            let root = if matches!(name, "c_broadcast" | "c_scatter") {
                format!("root={root}")
            } else {
                String::new()
            };
            self.assign(
                rank,
                Some(x),
                &format!("{name} {x} {root} {}", on(position)),
                Value { dtype, elements },
            );
        }
    }

    /// A variable of this dtype and size: mostly one that exists, or else a new input.
    fn operand(&mut self, rank: usize, dtype: DType, numel: usize) -> (String, Value) {
        let draft = &mut self.ranks[rank];
        let suits = |(_, value): &(&String, &Value)| (value.dtype, value.elements.len()) == (dtype, numel);
        let choices: Vec<_> = draft.current.iter().filter(suits).collect();
        if let Some(&(name, value)) = choices.get(self.dice.below(choices.len() + 2)) {
            return (name.clone(), value.clone());
        }
        let (name, stream) = (format!("v{rank}_{}", draft.first.len()), self.dice.below(1 << 30));
        let value = Value::new(dtype, (0..numel).map(|index| 1.0 + 99.0 * noise(stream, index)));
        let declared = if self.dice.below(8) == 0 { -1 } else { numel as i64 };
        draft.declarations += &format!("input {name} {dtype} [{declared}]\n");
        draft.first.insert(name.clone(), value.clone());
        draft.current.insert(name.clone(), value.clone());
        (name, value)
    }

    /// Adds an operator whose output is one of its operands, some other variable, or a new one.
    fn assign(&mut self, rank: usize, operand: Option<&str>, operator: &str, value: Value) {
        let draft = &mut self.ranks[rank];
        let name = match (self.dice.below(6), operand) {
            (0 | 1, Some(operand)) => operand.to_owned(),
            (2, _) => format!("v{rank}_{}", self.dice.below(draft.first.len())),
            _ => format!("v{rank}_{}", draft.first.len()),
        };
        draft.operators.push(format!("{name} = {operator}"));
        draft.first.entry(name.clone()).or_insert_with(|| value.clone());
        draft.current.insert(name, value);
    }

    /// What each rank fetches, with its value. The other variables' buffers are free for reuse.
    pub fn expected(&self) -> Vec<Tensors> {
        let fetched = |draft: &Draft| draft.current.iter().step_by(3).map(named_tensor).collect();
        self.ranks.iter().map(fetched).collect()
    }

    pub fn job(&self) -> Job {
        let rank = |(draft, expected): (&Draft, Tensors)| Rank {
            program: draft.program(&draft.operators),
            inputs: draft.first.iter().map(named_tensor).collect(),
            fetch: expected.into_keys().collect(),
        };
        Job(self.ranks.iter().zip(self.expected()).map(rank).collect())
    }

    /// The job with one change to one rank's operators, and nothing to fetch.
    pub fn mutant(&self, dice: &mut Dice) -> Job {
        let mut job = self.job();
        job.0.iter_mut().for_each(|rank| rank.fetch.clear());
        loop {
            let rank = dice.below(self.ranks.len());
            let (draft, mut operators) = (&self.ranks[rank], self.ranks[rank].operators.clone());
            if !operators.is_empty() {
                mutate(&mut operators, draft.first.len(), dice);
            }
            if operators != draft.operators {
                job.0[rank].program = draft.program(&operators);
                return job;
            }
        }
    }
}

impl Draft {
    fn program(&self, operators: &[String]) -> String {
        self.declarations.clone() + &operators.join("\n")
    }
}

fn named_tensor((name, value): (&String, &Value)) -> (String, Tensor) {
    (name.clone(), value.tensor())
}

fn mutate(operators: &mut Vec<String>, variables: usize, dice: &mut Dice) {
    let at = dice.below(operators.len());
    match dice.below(8) {
        0 => drop(operators.remove(at)),
        1 => operators.insert(at, operators[at].clone()),
        2 | 3 => {
            let (moved, to) = (operators.remove(at), (at + dice.below(7)).saturating_sub(3));
            operators.insert(to.min(operators.len()), moved);
        }
        _ => {
            let mut words: Vec<_> = operators[at].split_whitespace().map(str::to_owned).collect();
            let word = dice.below(words.len());
            words[word] = match words[word].split_once('=') {
                Some(("use_calc_stream", flag)) => format!("use_calc_stream={}", flag == "false"),
                Some((name @ ("ring_id" | "peer" | "root"), _)) => format!("{name}={}", dice.below(4)),
                Some(("dtype", _)) => "dtype=int64".to_owned(),
                Some(("out_shape", _)) => "out_shape=[7]".to_owned(),
                None if words[word].starts_with('v') => {
                    format!("{}{}", words[word].trim_end_matches(char::is_numeric), dice.below(variables))
                }
                None if words[word].starts_with("c_all") => dice
                    .pick(&["c_allreduce_sum", "c_allreduce_max", "c_allgather", "c_broadcast"])
                    .to_owned(),
                _ => return,
            };
            operators[at] = words.join(" ");
        }
    }
}
