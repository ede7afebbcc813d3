//! Runs a program on a queue.

use cuda_replay::{Buffer, Condition, Queue, Result, Stream, View, ViewMut, carried};

use super::program::{BUFFERS, DEPTH, Operation, Span, Stirrer};
use crate::support::{Gpu, LEN, host, seeded};

carried! {
    pub struct State {
        buffers: Vec<Buffer<u32>>,
        selector: Buffer<u32>,
        conditions: Vec<Condition>,
    }
}

impl State {
    pub fn new(stream: &mut Stream) -> Result<Self> {
        Ok(Self {
            buffers: (0..BUFFERS as u32)
                .map(|seed| seeded(stream, seed))
                .collect::<Result<_>>()?,
            selector: stream.zeros(1)?,
            conditions: (0..DEPTH)
                .map(|_| Condition::new(stream, 0))
                .collect::<Result<_>>()?,
        })
    }

    pub fn reset(&mut self, stream: &mut Stream) -> Result<()> {
        (0..)
            .zip(&mut self.buffers)
            .try_for_each(|(seed, buffer)| stream.write(buffer, &host::seeded(seed)))
    }

    pub fn read(&self, stream: &mut Stream) -> Result<Vec<Vec<u32>>> {
        self.buffers
            .iter()
            .map(|buffer| stream.read(buffer))
            .collect()
    }

    fn view_mut(&mut self, span: &Span) -> ViewMut<'_, u32> {
        self.buffers[span.buffer].slice_mut(span.range.clone())
    }

    /// Calls `work` with both spans, which may be parts of one buffer.
    fn with_pair(
        &mut self,
        from: &Span,
        to: &Span,
        work: impl FnOnce(View<u32>, ViewMut<u32>) -> Result<()>,
    ) -> Result<()> {
        let (read, written) = (from.range.clone(), to.range.clone());
        if let Ok([x, y]) = self.buffers.get_disjoint_mut([from.buffer, to.buffer]) {
            return work(x.slice(read), y.slice_mut(written));
        }
        let (front, back) = self.buffers[to.buffer]
            .view_mut()
            .split_at(read.start.max(written.start));
        if read.start < written.start {
            work(front.as_view().slice(read), back.slice(..written.len()))
        } else {
            work(back.as_view().slice(..read.len()), front.slice(written))
        }
    }
}

fn view<'a>(buffers: &'a [Buffer<u32>], span: &Span) -> View<'a, u32> {
    buffers[span.buffer].slice(span.range.clone())
}

pub struct Interpreter<'a> {
    pub gpu: &'a Gpu,
    pub step: u32,
}

impl Interpreter<'_> {
    pub fn run(&self, q: &mut Queue, state: &mut State, operations: &[Operation]) -> Result<()> {
        operations
            .iter()
            .try_for_each(|operation| self.apply(q, state, operation))
    }

    fn apply(&self, q: &mut Queue, state: &mut State, operation: &Operation) -> Result<()> {
        let Self { gpu, step } = *self;
        let select = |q: &mut Queue, state: &mut State, on, choices| {
            gpu.pick(
                q,
                view(&state.buffers, on),
                state.selector.view_mut(),
                choices,
            )
        };
        match operation {
            Operation::Stir {
                kernel,
                from,
                to,
                salt,
            } => state.with_pair(from, to, |x, y| match *kernel {
                Stirrer::Waits { delay_us } => gpu.stir_after(delay_us, q, x, y, salt.at(step)),
                Stirrer::ReadsEarly => gpu.stir_early(q, x, y, salt.at(step)),
                Stirrer::NeverWaits => gpu.stir_plain(q, x, y, salt.at(step)),
            }),
            Operation::Copy { from, to } => state.with_pair(from, to, |x, y| q.copy(y, x)),
            Operation::Fill { to, salt } => q.fill(state.view_mut(to), salt.at(step)),
            Operation::Upload { to, salt } => q.write(
                state.view_mut(to),
                &host::mixed(&[], to.range.len(), salt.at(step)),
            ),
            Operation::Swap(a, b) => {
                state.buffers.swap(*a, *b);
                Ok(())
            }
            Operation::Reseat(index) => {
                let mut successor = q.alloc(LEN)?;
                gpu.mix(q, &state.buffers[*index], &mut successor, 0)?;
                state.buffers[*index] = successor;
                Ok(())
            }
            Operation::Temporary {
                from,
                len,
                body,
                to,
                delay_us,
            } => {
                let mut temporary = q.alloc(*len)?;
                gpu.mix(q, view(&state.buffers, from), &mut temporary, 0)?;
                self.run(q, state, body)?;
                gpu.stir_after(*delay_us, q, &temporary, state.view_mut(to), 0)
            }
            Operation::ReadBack { from, to } => {
                let salt = q.read(view(&state.buffers, from))?[0];
                gpu.advance(q, state.view_mut(to), salt)
            }
            Operation::Eagerly(body) => q.eagerly(|q| self.run(q, state, body)),
            Operation::If { on, then } => {
                select(q, state, on, 2)?;
                q.run_if(|c| c.selector.view(), state, |q, c| self.run(q, c, then))
            }
            Operation::IfElse {
                on,
                then,
                otherwise,
            } => {
                select(q, state, on, 2)?;
                q.run_if_else(
                    |c| c.selector.view(),
                    state,
                    |q, c| self.run(q, c, then),
                    |q, c| self.run(q, c, otherwise),
                )
            }
            Operation::Switch { on, cases } => {
                select(q, state, on, cases.len() as u32 + 1)?;
                q.switch(
                    |c| c.selector.view(),
                    state,
                    cases.len(),
                    |q, c, case| self.run(q, c, &cases[case]),
                )
            }
            Operation::While {
                on,
                depth,
                bound,
                body,
            } => {
                let test = |q: &mut Queue, c: &mut State| {
                    gpu.pick(q, view(&c.buffers, on), c.conditions[*depth].flag_mut(), 4)
                };
                test(q, state)?;
                q.repeat_while(
                    *bound,
                    state,
                    |c| &mut c.conditions[*depth],
                    |q, c| {
                        self.run(q, c, body)?;
                        test(q, c)
                    },
                )
            }
        }
    }
}
