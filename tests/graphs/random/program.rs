//! Programs as data, and their generator.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::LEN;

pub const BUFFERS: usize = 4;
/// How deeply bodies nest.
pub const DEPTH: usize = 3;

/// Some elements of one buffer.
#[derive(Clone, Debug)]
pub struct Span {
    pub buffer: usize,
    pub range: Range<usize>,
}

/// A scalar argument, which may change with the step.
#[derive(Clone, Copy, Debug)]
pub struct Salt {
    base: u32,
    stride: u32,
}

impl Salt {
    pub fn at(self, step: u32) -> u32 {
        self.base + self.stride * step
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Stirrer {
    Waits { delay_us: u32 },
    ReadsEarly,
    NeverWaits,
}

/// `from` and `to` never overlap within one operation.
#[derive(Debug)]
pub enum Operation {
    Stir {
        kernel: Stirrer,
        from: Span,
        to: Span,
        salt: Salt,
    },
    Copy {
        from: Span,
        to: Span,
    },
    Fill {
        to: Span,
        salt: Salt,
    },
    Upload {
        to: Span,
        salt: Salt,
    },
    Swap(usize, usize),
    /// Replaces a buffer with a new allocation, mixed from the old one.
    Reseat(usize),
    /// Mixes `from` into a temporary, runs the body, and stirs the temporary into `to`.
    Temporary {
        from: Span,
        len: usize,
        body: Vec<Operation>,
        to: Span,
        delay_us: u32,
    },
    /// Reads the first element of `from` to the host, and advances `to` with it.
    ReadBack {
        from: Span,
        to: Span,
    },
    Eagerly(Vec<Operation>),
    /// The first element of `on` chooses: whether it is odd, or its remainder by one more than the cases.
    If {
        on: Span,
        then: Vec<Operation>,
    },
    IfElse {
        on: Span,
        then: Vec<Operation>,
        otherwise: Vec<Operation>,
    },
    Switch {
        on: Span,
        cases: Vec<Vec<Operation>>,
    },
    /// Repeats until the first element of `on` is a multiple of 4, with the condition of its depth.
    While {
        on: Span,
        depth: usize,
        bound: u32,
        body: Vec<Operation>,
    },
}

/// One step: lists of operations, each for one of two streams.
#[derive(Debug)]
pub struct Program {
    pub phases: Vec<(usize, Vec<Operation>)>,
}

/// What a program is made of.
#[derive(Clone, Copy, PartialEq)]
pub enum Blend {
    Everything,
    /// No host work.
    Freezable,
    /// Half of the operations are loops and branches.
    ControlFlow,
}

impl Program {
    pub fn generate(seed: u64, blend: Blend) -> Self {
        let mut generator = Generator {
            rng: SmallRng::seed_from_u64(seed),
            blend,
        };
        let count = generator.rng.random_range(1..=2);
        let phases =
            (0..count).map(|_| (generator.rng.random_range(0..2), generator.operations(0)));
        Self {
            phases: phases.collect(),
        }
    }

    /// This hangs driver 580 if its empty bodies stay empty and its conditionals may overlap.
    pub fn empty_branch_beside_a_loop() -> Self {
        let span = |buffer, range| Span { buffer, range };
        let stir = |from, to, base, delay_us| Operation::Stir {
            kernel: Stirrer::Waits { delay_us },
            from,
            to,
            salt: Salt { base, stride: 0 },
        };
        let repeat = |buffer, depth, body| Operation::While {
            on: span(buffer, 0..256),
            depth,
            bound: 3,
            body,
        };
        let unless = |on, otherwise| Operation::IfElse {
            on,
            then: vec![],
            otherwise,
        };
        let inner = vec![
            stir(span(2, 0..128), span(2, 128..129), 469, 0),
            stir(span(2, 129..256), span(0, 64..65), 222, 0),
        ];
        let outer = vec![
            unless(span(1, 0..129), vec![]),
            repeat(0, 1, inner),
            Operation::Swap(3, 0),
        ];
        let (from, to) = (span(1, 65..256), span(3, 0..191));
        let operations = vec![
            Operation::Swap(2, 1),
            repeat(1, 0, outer),
            stir(span(0, 129..256), span(2, 1..64), 421, 0),
            unless(span(2, 65..128), vec![Operation::Copy { from, to }]),
            stir(span(0, 1..193), span(2, 1..193), 238, 15),
        ];
        Self {
            phases: vec![(1, operations)],
        }
    }
}

struct Generator {
    rng: SmallRng,
    blend: Blend,
}

impl Generator {
    fn operations(&mut self, depth: usize) -> Vec<Operation> {
        let count = if depth == 0 {
            self.rng.random_range(2..=7)
        } else {
            self.rng.random_range(0..=3)
        };
        (0..count).map(|_| self.operation(depth)).collect()
    }

    fn operation(&mut self, depth: usize) -> Operation {
        let (from, to) = self.disjoint_spans();
        let salt = Salt {
            base: self.rng.random_range(0..1000),
            stride: self.rng.random_bool(0.1).into(),
        };
        let delay_us = if self.rng.random_bool(0.25) { 15 } else { 0 };
        let inner = depth + 1;
        let host_work = self.blend != Blend::Freezable;
        let kinds = match self.blend {
            _ if depth >= DEPTH => 0..78,
            Blend::ControlFlow if self.rng.random_bool(0.5) => 92..100,
            _ => 0..100,
        };
        match self.rng.random_range(kinds) {
            ..10 => Operation::Stir {
                kernel: Stirrer::ReadsEarly,
                from,
                to,
                salt,
            },
            10..18 => Operation::Stir {
                kernel: Stirrer::NeverWaits,
                from,
                to,
                salt,
            },
            18..23 => {
                let len = from.range.len().min(to.range.len());
                let [from, to] = [from, to].map(|span| Span {
                    range: span.range.start..span.range.start + len,
                    ..span
                });
                Operation::Copy { from, to }
            }
            23..26 => Operation::Fill { to, salt },
            26..29 => Operation::Upload { to, salt },
            29..36 => Operation::Swap(from.buffer, to.buffer),
            36..38 => Operation::Reseat(to.buffer),
            38..41 if host_work => Operation::ReadBack { from, to },
            78..79 if host_work => Operation::Eagerly(self.operations(inner)),
            79..92 => Operation::Temporary {
                from,
                len: self.rng.random_range(1..=2 * LEN),
                body: self.operations(inner),
                to,
                delay_us,
            },
            92..94 => Operation::If {
                on: from,
                then: self.operations(inner),
            },
            94..96 => Operation::IfElse {
                on: from,
                then: self.operations(inner),
                otherwise: self.operations(inner),
            },
            96..97 => {
                let count = self.rng.random_range(1..=3);
                Operation::Switch {
                    on: from,
                    cases: (0..count).map(|_| self.operations(inner)).collect(),
                }
            }
            97.. => Operation::While {
                on: from,
                depth,
                bound: self.rng.random_range(1..=3),
                body: self.operations(inner),
            },
            _ => Operation::Stir {
                kernel: Stirrer::Waits { delay_us },
                from,
                to,
                salt,
            },
        }
    }

    fn disjoint_spans(&mut self) -> (Span, Span) {
        loop {
            let (a, b) = (self.span(), self.span());
            if a.buffer != b.buffer || a.range.end <= b.range.start || b.range.end <= a.range.start
            {
                return (a, b);
            }
        }
    }

    /// Ends fall on and beside a few boundaries, so that spans often touch or share one element.
    fn span(&mut self) -> Span {
        let mut end =
            || (self.rng.random_range(0..=4) * LEN / 4 + self.rng.random_range(0..2)).min(LEN);
        let (a, b) = (end(), end());
        let range = if a == b { 0..LEN } else { a.min(b)..a.max(b) };
        Span {
            buffer: self.rng.random_range(0..BUFFERS),
            range,
        }
    }
}
