//! What a program means, on the CPU.

use super::program::{BUFFERS, Operation, Program, Span};
use crate::support::{LEN, host};

/// The buffers' contents after the program has run once for each of `steps`.
pub fn run(program: &Program, steps: impl IntoIterator<Item = u32>) -> Vec<Vec<u32>> {
    let mut model = Model {
        buffers: (0..BUFFERS as u32).map(host::seeded).collect(),
        step: 0,
    };
    for step in steps {
        model.step = step;
        program
            .phases
            .iter()
            .for_each(|(_, operations)| model.run(operations));
    }
    model.buffers
}

struct Model {
    buffers: Vec<Vec<u32>>,
    step: u32,
}

impl Model {
    fn at(&mut self, span: &Span) -> &mut [u32] {
        &mut self.buffers[span.buffer][span.range.clone()]
    }

    fn run(&mut self, operations: &[Operation]) {
        operations
            .iter()
            .for_each(|operation| self.apply(operation));
    }

    fn apply(&mut self, operation: &Operation) {
        let step = self.step;
        match operation {
            Operation::Stir { from, to, salt, .. } => {
                let x = self.at(from).to_vec();
                host::stir(&x, self.at(to), salt.at(step));
            }
            Operation::Copy { from, to } => {
                let x = self.at(from).to_vec();
                self.at(to).copy_from_slice(&x);
            }
            Operation::Fill { to, salt } => self.at(to).fill(salt.at(step)),
            Operation::Upload { to, salt } => {
                self.at(to)
                    .copy_from_slice(&host::mixed(&[], to.range.len(), salt.at(step)))
            }
            Operation::Swap(a, b) => self.buffers.swap(*a, *b),
            Operation::Reseat(index) => {
                self.buffers[*index] = host::mixed(&self.buffers[*index], LEN, 0)
            }
            Operation::Temporary {
                from,
                len,
                body,
                to,
                ..
            } => {
                let temporary = host::mixed(self.at(from), *len, 0);
                self.run(body);
                host::stir(&temporary, self.at(to), 0);
            }
            Operation::ReadBack { from, to } => {
                let salt = self.at(from)[0];
                host::stir(&[], self.at(to), salt);
            }
            Operation::Eagerly(body) => self.run(body),
            Operation::If { on, then } => {
                if self.at(on)[0] % 2 == 1 {
                    self.run(then);
                }
            }
            Operation::IfElse {
                on,
                then,
                otherwise,
            } => {
                let is_odd = self.at(on)[0] % 2 == 1;
                self.run(if is_odd { then } else { otherwise });
            }
            Operation::Switch { on, cases } => {
                if let Some(case) = cases.get(self.at(on)[0] as usize % (cases.len() + 1)) {
                    self.run(case);
                }
            }
            Operation::While {
                on, bound, body, ..
            } => {
                for _ in 0..*bound {
                    if self.at(on)[0].is_multiple_of(4) {
                        break;
                    }
                    self.run(body);
                }
            }
        }
    }
}
