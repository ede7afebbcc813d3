//! The recording itself: three flat arrays, so that appending and comparing are both cheap.
//!
//! `operations` is the shape, which a built graph cannot change. `values` is all that a patch can
//! change. `accesses` decides the edges. A conditional is followed by its bodies, in line.

use std::hash::BuildHasher;
use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::names::Names;
use super::{Access, Captured};
use crate::driver::{Allocation, Arg, Attributes, Form, Kernel, LaunchConfig, Work};

/// A launch's values start with its grid, block and shared memory.
const CONFIG_WORDS: usize = 4;

#[derive(Clone, Default)]
pub(crate) struct Recording {
    operations: Vec<Operation>,
    values: Vec<u64>,
    accesses: Vec<Access>,
    hashes: Hashes,
    kernels: Vec<Kernel>,
    kernel_indices: FxHashMap<usize, u32>,
    captured: Vec<Arc<Captured>>,
    /// The bytes of every upload.
    pub(crate) uploads: Vec<u8>,
    names: Names,
}

#[derive(Clone, Copy, PartialEq)]
struct Operation {
    kind: Kind,
    first_value: u32,
    first_access: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Launch {
        kernel: u32,
        attributes: Attributes,
        waits: bool,
    },
    Copy,
    Fill {
        unit: u8,
    },
    Upload,
    Captured(u32),
    Conditional {
        form: Form,
        end: u32,
    },
    Body {
        end: u32,
    },
    Repeat {
        waits: bool,
    },
}

/// These only find candidates. Equality is always checked.
#[derive(Clone, Copy, Default)]
struct Hashes {
    shape: u64,
    placement: u64,
}

/// One operation, decoded.
#[derive(Clone, Copy)]
pub(crate) enum Command<'a> {
    Work(Work<'a>),
    /// `offset` is into [`Recording::uploads`].
    Upload {
        to: u64,
        offset: usize,
        bytes: usize,
    },
    Captured(&'a Captured),
    /// A branch's `state` is its selector.
    Conditional(Form, Loop),
    Body,
    /// Counts a trip of the enclosing loop, and decides whether there is another.
    Repeat(Loop),
}

#[derive(Clone, Copy)]
pub(crate) struct Loop {
    pub(crate) state: u64,
    pub(crate) max_trips: u32,
}

/// A length that a recording can go back to.
pub(crate) struct Checkpoint {
    lengths: [usize; 5],
    hashes: Hashes,
}

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Appending. An operation's accesses are declared after it.
impl Recording {
    #[inline]
    fn begin(&mut self, kind: Kind, identity: u64) {
        self.hashes.shape = mix(
            self.hashes.shape,
            identity ^ (self.accesses.len() as u64) << 48,
        );
        self.operations.push(Operation {
            kind,
            first_value: self.values.len() as u32,
            first_access: self.accesses.len() as u32,
        });
    }

    #[inline]
    pub(crate) fn declare(&mut self, access: Access) {
        self.hashes.placement = mix(self.hashes.placement, access.start ^ access.end << 24);
        self.accesses.push(access);
    }

    #[inline(always)]
    pub(crate) fn launch(
        &mut self,
        kernel: &Kernel,
        config: &LaunchConfig,
        args: &[Arg],
        waits: bool,
    ) {
        let identity = kernel.raw() as usize;
        let guess = kernel.last_index().load(Relaxed);
        let index = match self.kernels.get(guess as usize) {
            Some(known) if known.raw() == kernel.raw() => guess,
            _ => self.find_or_add_kernel(kernel),
        };
        let kind = Kind::Launch {
            kernel: index,
            attributes: config.attributes,
            waits,
        };
        self.begin(kind, identity as u64);
        let ([gx, gy, gz], [bx, by, bz]) = (config.grid, config.block);
        let words: [u64; CONFIG_WORDS] =
            bytemuck::cast([gx, gy, gz, bx, by, bz, config.shared_memory, 0]);
        self.values.extend_from_slice(&words);
        kernel.pack(args, &mut self.values);
    }

    #[cold]
    fn find_or_add_kernel(&mut self, kernel: &Kernel) -> u32 {
        let index = *(self.kernel_indices.entry(kernel.raw() as usize)).or_insert_with(|| {
            self.kernels.push(kernel.clone());
            self.kernels.len() as u32 - 1
        });
        kernel.last_index().store(index, Relaxed);
        index
    }

    pub(crate) fn copy(&mut self, to: u64, from: u64, bytes: usize) {
        self.begin(Kind::Copy, 1);
        self.values.extend([to, from, bytes as u64]);
    }

    pub(crate) fn fill(&mut self, to: u64, value: u32, unit: u8, count: usize) {
        self.begin(Kind::Fill { unit }, 2);
        self.values.extend([to, value.into(), count as u64]);
    }

    pub(crate) fn upload(&mut self, to: u64, bytes: &[u8]) {
        self.begin(Kind::Upload, 3);
        (self.values).extend([to, self.uploads.len() as u64, bytes.len() as u64]);
        self.uploads.extend_from_slice(bytes);
        self.uploads
            .resize(self.uploads.len().next_multiple_of(16), 0);
    }

    #[inline]
    pub(crate) fn captured(&mut self, captured: Arc<Captured>) {
        let identity = Arc::as_ptr(&captured) as u64;
        self.begin(Kind::Captured(self.captured.len() as u32), identity);
        self.captured.push(captured);
    }

    /// Returns the index to [`close`](Self::close) after its bodies.
    pub(crate) fn open_conditional(&mut self, form: Form, control: Loop) -> usize {
        self.begin(Kind::Conditional { form, end: 0 }, 8 + form as u64);
        self.values
            .extend([control.state, control.max_trips.into()]);
        self.declare(Access::CONDITIONAL_ORDER);
        self.len() - 1
    }

    /// Returns the index to [`close`](Self::close) after its operations.
    pub(crate) fn open_body(&mut self) -> usize {
        self.begin(Kind::Body { end: 0 }, 4);
        self.len() - 1
    }

    pub(crate) fn close(&mut self, index: usize) {
        let len = self.len() as u32;
        self.hashes.shape = mix(self.hashes.shape, 5);
        if let Kind::Conditional { end, .. } | Kind::Body { end } = &mut self.operations[index].kind
        {
            *end = len;
        }
    }

    pub(crate) fn repeat(&mut self, control: Loop, waits: bool) {
        self.begin(Kind::Repeat { waits }, 6);
        self.values
            .extend([control.state, control.max_trips.into()]);
    }

    #[inline]
    pub(crate) fn name(&mut self, allocation: &Allocation, name: Option<&Arc<str>>) {
        self.names.note(self.operations.len(), allocation, name);
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let (operations, values, accesses) = (self.len(), self.values.len(), self.accesses.len());
        Checkpoint {
            lengths: [
                operations,
                values,
                accesses,
                self.captured.len(),
                self.uploads.len(),
            ],
            hashes: self.hashes,
        }
    }

    pub(crate) fn rewind(&mut self, checkpoint: &Checkpoint) {
        let [operations, values, accesses, captured, uploads] = checkpoint.lengths;
        self.operations.truncate(operations);
        self.values.truncate(values);
        self.accesses.truncate(accesses);
        self.captured.truncate(captured);
        self.uploads.truncate(uploads);
        self.names.rewind(operations);
        self.hashes = checkpoint.hashes;
    }

    /// A hash of all that was recorded since `checkpoint`. Captured work has none: no two captures
    /// are equal.
    pub(crate) fn digest_since(&self, checkpoint: &Checkpoint) -> Option<u64> {
        let [_, values, _, captured, uploads] = checkpoint.lengths;
        let recorded = (
            self.placement_hash(),
            &self.values[values..],
            &self.uploads[uploads..],
        );
        (self.captured.len() == captured).then(|| FxBuildHasher.hash_one(recorded))
    }

    /// Empties it, and keeps its capacity.
    pub(crate) fn clear(&mut self) {
        self.names.clear();
        self.rewind(&Self::default().checkpoint());
        self.kernels.clear();
        self.kernel_indices.clear();
    }
}

/// Reading.
impl Recording {
    /// The number of operations, those in bodies too.
    pub(crate) fn len(&self) -> usize {
        self.operations.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    pub(crate) fn command(&self, index: usize) -> Command<'_> {
        let values = &self.values[self.value_range(index)];
        let control = || Loop {
            state: values[0],
            max_trips: values[1] as u32,
        };
        match self.operations[index].kind {
            Kind::Launch {
                kernel, attributes, ..
            } => {
                let (config, arguments) = values.split_at(CONFIG_WORDS);
                let config: &[u32] = bytemuck::cast_slice(config);
                let (grid, block) = ([0, 1, 2].map(|i| config[i]), [3, 4, 5].map(|i| config[i]));
                Command::Work(Work::Launch {
                    kernel: &self.kernels[kernel as usize],
                    config: LaunchConfig {
                        grid,
                        block,
                        shared_memory: config[6],
                        attributes,
                    },
                    arguments,
                })
            }
            Kind::Copy => Command::Work(Work::Copy {
                to: values[0],
                from: values[1],
                bytes: values[2] as usize,
            }),
            Kind::Fill { unit } => Command::Work(Work::Fill {
                to: values[0],
                value: values[1] as u32,
                unit,
                count: values[2] as usize,
            }),
            Kind::Upload => Command::Upload {
                to: values[0],
                offset: values[1] as usize,
                bytes: values[2] as usize,
            },
            Kind::Captured(index) => Command::Captured(&self.captured[index as usize]),
            Kind::Conditional { form, .. } => Command::Conditional(form, control()),
            Kind::Body { .. } => Command::Body,
            Kind::Repeat { .. } => Command::Repeat(control()),
        }
    }

    /// `None` unless a programmatic edge may leave the operation. Then, whether one may enter it.
    pub(crate) fn waits(&self, index: usize) -> Option<bool> {
        match self.operations[index].kind {
            Kind::Launch {
                attributes, waits, ..
            } if !attributes.cooperative => Some(waits),
            Kind::Repeat { waits } => Some(waits),
            _ => None,
        }
    }

    /// The index after an operation and all that it holds.
    fn end_of(&self, index: usize) -> usize {
        match self.operations[index].kind {
            Kind::Conditional { end, .. } | Kind::Body { end } => end as usize,
            _ => index + 1,
        }
    }

    /// The operations in `range`, without what they hold.
    pub(crate) fn siblings(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let within = move |index: &usize| *index < range.end;
        iter::successors(Some(range.start).filter(within), move |&index| {
            Some(self.end_of(index)).filter(within)
        })
    }

    /// The operations of each body of a conditional.
    pub(crate) fn bodies(&self, index: usize) -> impl Iterator<Item = Range<usize>> {
        (self.siblings(index + 1..self.end_of(index))).map(|body| body + 1..self.end_of(body))
    }

    /// What an operation touches, its bodies included.
    pub(crate) fn accesses_of(&self, index: usize) -> &[Access] {
        let next = self.operations.get(self.end_of(index));
        let end = next.map_or(self.accesses.len(), |next| next.first_access as usize);
        &self.accesses[self.operations[index].first_access as usize..end]
    }

    pub(crate) fn accesses(&self) -> &[Access] {
        &self.accesses
    }

    fn value_range(&self, index: usize) -> Range<usize> {
        let next = self.operations.get(index + 1);
        let end = next.map_or(self.values.len(), |next| next.first_value as usize);
        self.operations[index].first_value as usize..end
    }

    /// A launch's packed arguments.
    pub(crate) fn arguments_mut(&mut self, index: usize) -> &mut [u64] {
        let range = self.value_range(index);
        &mut self.values[range][CONFIG_WORDS..]
    }

    pub(crate) fn has_loop(&self) -> bool {
        (self.operations.iter()).any(|operation| matches!(operation.kind, Kind::Repeat { .. }))
    }

    /// Whether an operation is in a loop whose body was recorded twice.
    pub(crate) fn is_repeated(&self, index: usize) -> bool {
        let is_loop =
            |outer: &usize| matches!(self.command(*outer), Command::Conditional(Form::While, _));
        let bodies = (0..index)
            .filter(is_loop)
            .flat_map(|outer| self.bodies(outer));
        (bodies
            .filter(|body| body.contains(&index))
            .filter_map(|body| self.siblings(body).last()))
        .any(|last| !matches!(self.command(last), Command::Repeat(_)))
    }

    pub(crate) fn has_captured(&self) -> bool {
        !self.captured.is_empty()
    }

    pub(crate) fn describe_memory(&self, index: usize, address: u64) -> String {
        self.names.describe(self.end_of(index) - 1, address)
    }

    /// What to call an operation.
    pub(crate) fn describe(&self, index: usize) -> String {
        let memory = |address| self.describe_memory(index, address);
        match self.command(index) {
            Command::Work(Work::Launch { kernel, .. }) => kernel.name().into(),
            Command::Work(Work::Copy { to, .. }) => format!("copy to {}", memory(to)),
            Command::Work(Work::Fill { to, .. }) => format!("fill {}", memory(to)),
            Command::Upload { to, .. } => format!("upload to {}", memory(to)),
            Command::Captured(captured) => captured.name.clone(),
            Command::Conditional(Form::While, control) => {
                format!("while, at most {} trips", control.max_trips)
            }
            Command::Conditional(Form::If, on) => format!("if {}", memory(on.state)),
            Command::Conditional(Form::Switch, on) => format!("switch on {}", memory(on.state)),
            Command::Body => "body".into(),
            Command::Repeat(_) => "end of trip".into(),
        }
    }
}

/// Comparing.
impl Recording {
    pub(crate) fn shape_hash(&self) -> u64 {
        self.hashes.shape
    }

    /// A hash of the shape and of every address.
    pub(crate) fn placement_hash(&self) -> u64 {
        mix(self.hashes.shape, self.hashes.placement)
    }

    /// Whether the two differ in values and accesses at most.
    pub(crate) fn has_shape_of(&self, other: &Self) -> bool {
        let captured = |recording| Self::captured_identities(recording);
        (self.values.len(), self.accesses.len()) == (other.values.len(), other.accesses.len())
            && self.operations == other.operations
            && (self.kernels.iter().map(Kernel::raw)).eq(other.kernels.iter().map(Kernel::raw))
            && captured(self).eq(captured(other))
    }

    fn captured_identities(&self) -> impl Iterator<Item = *const Captured> {
        self.captured.iter().map(Arc::as_ptr)
    }

    /// The operations whose values differ from those of `other`, which has the same shape.
    pub(crate) fn changes_from(&self, other: &Self) -> Vec<usize> {
        const STRIDE: usize = 32;
        let mut changed = Vec::new();
        let chunks = self.values.chunks(STRIDE).zip(other.values.chunks(STRIDE));
        let mut index = 0;
        for (chunk, (ours, theirs)) in chunks.enumerate().filter(|(_, (a, b))| a != b) {
            for word in (0..ours.len()).filter(|&word| ours[word] != theirs[word]) {
                let word = (chunk * STRIDE + word) as u32;
                while (self.operations.get(index + 1)).is_some_and(|next| next.first_value <= word)
                {
                    index += 1;
                }
                if changed.last() != Some(&index) {
                    changed.push(index);
                }
            }
        }
        changed
    }

    /// Takes the values of these operations from `other`, which has the same shape.
    pub(crate) fn adopt_values(&mut self, other: &Self, changed: &[usize]) {
        for &index in changed {
            let range = self.value_range(index);
            self.values[range.clone()].copy_from_slice(&other.values[range]);
        }
    }

    pub(crate) fn adopt_accesses(&mut self, other: &Self) {
        self.accesses.clone_from(&other.accesses);
        self.hashes = other.hashes;
    }
}
